"""Where a weight is stored never changes a bit of the result."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import ntransformer
from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.devices.cuda.device import CudaDevice
from ntransformer.errors import StorageError
from ntransformer.formats.gguf import writer
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.models import trace
from ntransformer.planning.cost import offloadable
from ntransformer.planning.plan import make_plan
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import Batch, Capacity, SamplingParams, Span
from ntransformer.runtime.runner import Runner
from ntransformer.storage.files import FileReader
from tests.engine.conftest import cache_home  # noqa: F401 - a fixture
from tests.planning.models import by_hand
from tests.runtime.test_streaming import movers
from tests.support.devices import REAL_GPU, Target, slow_if_emulated
from tests.support.tiny import write_tiny

CAPACITY = Capacity(rows=32, outputs=32, sequences=1, context=48, pages=3)
TOKENS = tuple(np.random.default_rng(0).integers(0, 297, 40).tolist())
CHUNKS = (20, 1, 1, 1, 3, 1)
CPU = Target("cpu")
cuda_targets = pytest.mark.parametrize(
    "target", [pytest.param(Target("emulated"), id="emulated"), REAL_GPU]
)


def open_device(target, cache):
    """A real card keeps its kernels in `cache`, or each of a dozen runners would compile them."""
    device = target.open()
    if target.kind != "gpu":
        return device
    from ntransformer.devices.cuda.driver import Driver

    with closing(device):
        return CudaDevice(Driver(0, cache))


def start(path, target, mix, *, direct=True, depth=2, offload=False):
    file = open_model(path)
    program = trace(file.metadata, file.tensors)[1]
    placement = by_hand(program, CAPACITY, mix, on_gpu=target.is_cuda, depth=depth)
    plan = make_plan(placement, Rates(1e9, 1e9, 1e9, 1e9, 1e9, 1e9), "off")
    if offload:
        groups = tuple(offloadable(placement))
        plan = replace(plan, offloaded={1: groups, 4: groups[:1]})
    device = open_device(target, path.parents[1] / "kernels")
    return Runner(
        plan, device, FileReader(file.paths, direct=direct), CpuDevice(2) if offload else None
    )


def step(runner, start, rows):
    span = Span(TOKENS[start : start + rows], start, (2, 0, 1))
    runner.step(Batch((span,), tuple(range(rows)), (SamplingParams(),) * rows))
    return runner.logits(range(rows))


def logits(path, target, mix, **how):
    with closing(start(path, target, mix, **how)) as runner:
        return np.concatenate([step(runner, sum(CHUNKS[:i]), n) for i, n in enumerate(CHUNKS)])


def assert_same_bits(found, expected):
    assert expected.std() > 1
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


def split(path, shards=3):
    """Deals the tensors out in turn, so that one op's matrices lie in different files."""
    whole, data = open_model(path), path.read_bytes()
    for number in range(shards):
        metadata = {"split.no": number, "split.count": shards}
        metadata |= {"general.alignment": whole.metadata["general.alignment"]}
        metadata |= {} if number else whole.metadata
        tensors = writer.lay_out(metadata, list(whole.tensors.values())[number::shards])
        shard = path.with_name(f"m-{number + 1:05}-of-{shards:05}.gguf")
        with writer.create(shard, metadata, tensors) as descriptor:
            for name, tensor in tensors.items():
                offset = whole.tensors[name].offset
                os.pwrite(descriptor, data[offset : offset + tensor.nbytes], tensor.offset)
    return shard


@pytest.mark.parametrize(("alignment", "shards"), [(32, False), (16, False), (16, True)])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_on_the_cpu(tmp_path, tied, alignment, shards):
    path = write_tiny(tmp_path / "m.gguf", tied=tied, alignment=alignment, rope_factors=True)
    expected = logits(path, CPU, "R")
    path = split(path) if shards else path
    for direct in (True, False):
        for mix, depth in (("R", 1), ("RD", 2), ("DRR", 3), ("D", 1), ("D", 3)):
            assert_same_bits(logits(path, CPU, mix, direct=direct, depth=depth), expected)


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "buffered"])
def test_a_file_cut_short_in_mid_run(tmp_path, direct):
    path, before = write_tiny(tmp_path / "m.gguf"), movers()
    with closing(start(path, CPU, "D", direct=direct)) as runner:
        step(runner, 0, 4)
        os.truncate(path, path.stat().st_size // 2)
        for _ in range(2):
            with pytest.raises(StorageError, match="cut short"):
                step(runner, 4, 1)
    assert movers() == before


@pytest.mark.timeout(120)
def test_ctrl_c_as_any_call_returns_leaves_the_runner_usable(tmp_path):
    """Signals are handled at such points, inside the standard library's locks too."""

    def interrupt_at(calls):
        remaining = iter(range(calls, -1, -1))

        def profile(frame, event, _):
            if event == "c_return" and not next(remaining):
                raise KeyboardInterrupt

        return profile

    with closing(start(write_tiny(tmp_path / "m.gguf", layers=1), CPU, "RRRRD")) as runner:
        expected = step(runner, 0, 1)
        for calls in count():
            try:
                sys.setprofile(interrupt_at(calls))
                step(runner, 0, 1)
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                assert_same_bits(step(runner, 0, 1), expected)
    assert calls > 20


@cuda_targets
@pytest.mark.parametrize("tied", [*slow_if_emulated(False), True], ids=["untied", "tied"])
def test_on_a_gpu(tmp_path, target, tied):
    path = write_tiny(tmp_path / "m.gguf", tied=tied, alignment=16)
    expected = logits(path, target, "V")
    for mix, depth in (("R", 3), ("D", 1), ("VRD", 2), ("VVRD", 3)):
        assert_same_bits(logits(path, target, mix, depth=depth), expected)


@cuda_targets
@pytest.mark.parametrize(
    ("family", "mix"),
    [("llama", "VDRR"), ("muse-glimmer", "R"), *slow_if_emulated(("gemma4", "R"))],
)
def test_with_cpu_offload(tmp_path, target, family, mix):
    """The last two norm an FFN's result, in an op that has no matrix and so no tier."""
    path = write_tiny(tmp_path / "m.gguf", family=family)
    expected, found = logits(path, target, "V"), logits(path, target, mix, offload=True)
    assert_same_bits(found[: CHUNKS[0]], expected[: CHUNKS[0]])
    assert not np.array_equal(found, expected), "the CPU took no part"
    p, q = (x[CHUNKS[0] :].astype(np.float64) for x in (expected, found))
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (p, q))
    assert (np.exp(p) * (p - q)).sum(axis=1).mean() < 0.005
    assert (p.argmax(axis=1) == q.argmax(axis=1)).mean() >= 0.96


@pytest.mark.gpu
@pytest.mark.usefixtures("cache_home")
def test_budgets_given_to_load_change_nothing_on_a_gpu(tmp_path):
    Target("gpu").open().close()
    path = write_tiny(tmp_path / "m.gguf", layers=24, width=1024, ffn=4096, heads=16)

    def run(**budgets):
        with ntransformer.load(path, device="cuda", cpu_assist="off", **budgets) as model:
            text = model.generate(list(TOKENS), max_tokens=8, temperature=0)
            return model.plan, model.logits(TOKENS), text.tokens

    resident, expected, tokens = run()
    placement = resident.placement
    assert not placement.link_ring
    vram = placement.budget.vram_overhead + placement.workspace + resident.vram_bytes // 2
    tiered, found, tiered_tokens = run(vram=vram, ram=resident.vram_bytes // 4)
    assert min(tiered.vram_bytes, tiered.ram_bytes, tiered.disk_bytes) > resident.vram_bytes // 20
    assert_same_bits(found, expected)
    assert tiered_tokens == tokens
