"""A whole model, streamed from the software controller, gives the bits that a resident one does."""

import json
import logging
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.devices.cuda import executor
from ntransformer.devices.cuda.nvme import NvmeKernel
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware import gpu_nvme
from ntransformer.models import trace
from ntransformer.planning.plan import make_plan
from ntransformer.planning.rates import Rates
from ntransformer.runtime.runner import Runner
from ntransformer.storage.cufile import CufileReader
from ntransformer.storage.files import FileReader
from ntransformer.storage.nvme.address import ADDRESS
from ntransformer.storage.nvme.queue import Queue
from tests.nvme.drive import NEVER, SoftBar1, SoftDrive, open_reader
from tests.planning.models import by_hand
from tests.runtime.test_exactness import CAPACITY, assert_same_bits, step
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.timeout(120)

on_gpus = pytest.mark.parametrize("kind", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
CHUNKS = (3, 1, 1)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_model(write_tiny(tmp_path_factory.mktemp("raw") / "m.gguf"))


@pytest.fixture(scope="module")
def resident(file, open_gpu):
    known = {}

    def find(kind):
        if kind not in known:
            device, mix = (CpuDevice(1), "R") if kind == "cpu" else (open_gpu(kind), "V")
            with closing(start(file, device, FileReader(file.paths, direct=False), mix)) as runner:
                known[kind] = logits(runner)
        return known[kind]

    return find


def start(file, device, reader, mix):
    program = trace(file.metadata, file.tensors)[1]
    placement = by_hand(program, CAPACITY, mix, on_gpu=device.link is not None)
    return Runner(make_plan(placement, Rates(*[1e9] * 6), "off"), device, reader)


def logits(runner):
    return np.concatenate([step(runner, sum(CHUNKS[:i]), n) for i, n in enumerate(CHUNKS)])


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or real(*given))
    return calls


def test_the_cpu_streams_from_the_drive(file, resident):
    with SoftDrive(file.paths, lba=77) as drive:
        with closing(start(file, CpuDevice(1), open_reader(drive), "DDR")) as runner:
            assert_same_bits(logits(runner), resident("cpu"))
        assert drive.state.reads


@on_gpus
def test_the_kernel_feeds_the_model_with_no_cpu_call_per_command(
    file, resident, open_gpu, kind, monkeypatch
):
    expected, gpu = resident(kind), open_gpu(kind)
    with SoftDrive(file.paths, lba=2049, mdts=1) as drive:
        with closing(start(file, gpu, open_reader(drive, gpu), "D")) as runner:
            by_cpu = [count_calls(monkeypatch, Queue, name) for name in ("put", "ring", "reap")]
            launches = count_calls(monkeypatch, NvmeKernel, "start")
            passes = 40 if kind == "gpu" else 1
            for _ in range(passes):
                assert_same_bits(logits(runner), expected)
            assert by_cpu == [[], [], []]
            streamed_ops = len(runner.plan.placement.tiers)
        state = drive.state
        print(f"{state.reads} commands from {len(launches)} launches, {state.reordered} overtook")
        assert len(launches) <= (passes * len(CHUNKS) + 2) * streamed_ops < state.reads / 8
        assert state.reads * 8192 >= runner.streamed_bytes and state.reordered and state.wraps


@on_gpus
def test_graphs_are_recorded_and_replayed_beside_the_kernel(
    file, resident, open_gpu, kind, monkeypatch
):
    monkeypatch.setattr(executor, "FEWEST_FOR_GRAPH", 1)
    expected, gpu = resident(kind), open_gpu(kind)
    recorded = count_calls(monkeypatch, gpu._gpu, "record")
    with (
        SoftDrive(file.paths, mdts=1) as drive,
        closing(start(file, gpu, open_reader(drive, gpu), "DVVD")) as runner,
    ):
        for _ in range(20 if kind == "gpu" else 1):
            assert_same_bits(logits(runner), expected)
    assert recorded


@on_gpus
def test_an_error_and_then_silence_end_steps_without_a_hang(
    file, resident, open_gpu, kind, monkeypatch
):
    monkeypatch.setattr(gpu_nvme, "SILENT_SECONDS", 0.5)
    expected, gpu = resident(kind), open_gpu(kind)
    with (
        SoftDrive(file.paths) as drive,
        closing(start(file, gpu, open_reader(drive, gpu), "DRDDV")) as runner,
    ):
        drive.state.bad_block = file.tensors["blk.0.ffn_gate.weight"].offset // 512 + 20
        with pytest.raises(StorageError, match="unrecovered read error"):
            logits(runner)
        drive.state.bad_block = NEVER
        assert_same_bits(logits(runner), expected)
        drive.state.silent_after = drive.state.reads
        for _ in range(2):
            with pytest.raises(StorageError, match="silent"):
                logits(runner)
        assert drive.is_stopped


@on_gpus
def test_reads_land_in_the_ring_that_kernels_compute_from(
    file, resident, open_gpu, kind, monkeypatch
):
    """A thread cannot write to a real card's VRAM, so there the ring is mapped host memory."""
    expected, gpu = resident(kind), open_gpu(kind)
    monkeypatch.setattr(gpu, "allocate", lambda nbytes: gpu.allocate_mapped(nbytes + 256))
    with SoftDrive(file.paths, block=4096, lba=5) as drive:
        reader = open_reader(drive, gpu, SoftBar1(drive, gpu.upload))
        with closing(start(file, gpu, reader, "DRDDV")) as runner:
            assert runner.weights.landing
            assert_same_bits(logits(runner), expected)
        assert drive.state.reads


@pytest.mark.gpu
def test_cufile_is_peer_to_peer_or_says_why_not(file, open_gpu, tmp_path):
    """In a process of its own, since a library that we cannot watch may hang or crash."""
    open_gpu("gpu").close()
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    command = [sys.executable, "-m", __name__, file.paths[0], open_gpu.cache]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=25,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": paths},
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    same, landed, refusal, address = json.loads(result.stdout.splitlines()[-1])
    assert ADDRESS.fullmatch(address)
    assert same and landed == (refusal is None)
    assert (refusal or "peer to peer") in result.stderr


def stream_through_cufile(path, cache):
    from ntransformer.devices.cuda.device import CudaDevice
    from ntransformer.devices.cuda.driver import Driver

    file, gpu = open_model(path), CudaDevice(Driver(0, cache))
    with closing(start(file, gpu, FileReader(file.paths, direct=False), "V")) as runner:
        expected = logits(runner)
    gpu = CudaDevice(Driver(0, cache))
    reader = CufileReader(file.paths, gpu.enter)
    with closing(start(file, gpu, reader, "D")) as runner:
        same = bool((logits(runner) == expected).all())
        return same, bool(runner.weights.landing), reader.refusal, gpu.pci_address


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    print(json.dumps(stream_through_cufile(*map(Path, sys.argv[1:]))))
