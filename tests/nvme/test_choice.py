"""From flags and variables to a reader and a placement, and the two reports."""

import json
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

import ntransformer
from ntransformer.cli import main
from ntransformer.devices.cuda import presence
from ntransformer.devices.cuda.gpu import Memory
from ntransformer.engine.wiring import start
from ntransformer.errors import Error, InputError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware import machine, probes
from ntransformer.options.gpunvme_variables import with_gpunvme
from ntransformer.options.loading import Options
from ntransformer.storage.nvme import pci, vfio
from ntransformer.tools import doctor
from tests.emulation import EmulatedGpu
from tests.nvme.drive import SoftDrive
from tests.nvme.fake_host import GPU, SPARE, gaming_pc
from tests.runtime.test_exactness import step
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("cache_home")

DRIVE = {"GPUNVME_PCI_BDF": "01:00.0"}


@pytest.mark.parametrize(
    ("io", "environment", "reader", "bar1"),
    [
        (None, {"GPUNVME_GGUF_LBA": "9", "GPUNVME_GPU_BDF": GPU}, ("auto", "", 0), None),
        (None, {"GPUNVME_PCI_BDF": ""}, ("auto", "", 0), None),
        (None, DRIVE, ("vfio", SPARE, 0), None),
        (None, DRIVE | {"GPUNVME_GPU_BDF": "0A:00.0"}, ("vfio", SPARE, 0), GPU),
        ("gpu-nvme", DRIVE | {"GPUNVME_GGUF_LBA": "2048"}, ("gpu-nvme", SPARE, 2048), None),
        ("direct", DRIVE | {"GPUNVME_GPU_BDF": GPU}, ("direct", "", 0), None),
        ("vfio:05:00.0@3", DRIVE | {"GPUNVME_GGUF_LBA": "9"}, ("vfio", "0000:05:00.0", 3), None),
    ],
)
def test_the_variables_choose_a_reader_unless_a_flag_does(io, environment, reader, bar1):
    options = Options(**with_gpunvme({"io": io} if io else {}, environment))
    assert (options.reader, options.bar1_gpu) == (reader, bar1)


@pytest.mark.parametrize(
    ("chosen", "environment", "message"),
    [
        ({"io": "vfio"}, {"GPUNVME_GGUF_LBA": "1"}, "none is assumed"),
        ({"io": "direct:01:00.0"}, {}, "is unknown"),
        ({"io": "vfio:01:00.0@"}, {}, "whole number"),
        ({}, {"GPUNVME_PCI_BDF": "/dev/nvme0n1"}, "GPUNVME_PCI_BDF.*not a PCI address"),
        ({}, DRIVE | {"GPUNVME_GGUF_LBA": "-1"}, "GPUNVME_GGUF_LBA must be"),
        ({}, DRIVE | {"GPUNVME_GPU_BDF": "0"}, "GPUNVME_GPU_BDF"),
        ({}, {"GPUNVME_MAX_RAM_LAYERS": "all"}, "GPUNVME_MAX_RAM_LAYERS must be"),
        ({"requant_q4k": True}, DRIVE, "Pass only one"),
        ({"self_spec": True}, {"GPUNVME_MAX_VRAM_LAYERS": "0"}, "Unset GPUNVME_MAX_VRAM"),
    ],
)
def test_bad_values_are_named(chosen, environment, message):
    with pytest.raises(InputError, match=message):
        Options(**with_gpunvme(chosen, environment))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("choice") / "m.gguf")


@pytest.fixture
def soft_pc(tmp_path, monkeypatch, model):
    """A made-up machine whose spare drive is the software controller. Lists each time it opens."""
    host, opened = gaming_pc(tmp_path, iommu=False), []
    monkeypatch.setattr(pci, "Host", lambda: host)
    monkeypatch.setattr(machine, "PROBE_BYTES", 1 << 20)
    for name, value in (("PROBE_SECONDS", 0.001), ("DISK_SECONDS", 0.02), ("DISK_PIECE", 1 << 16)):
        monkeypatch.setattr(probes, name, value)

    def open_bus(device):
        opened.append(SoftDrive([model], lba=8))
        opened[-1].is_translated = host.has_iommu()
        return opened[-1]

    monkeypatch.setattr(vfio, "open_bus", open_bus)
    yield host, opened
    for drive in opened:
        drive.__exit__(None)


@pytest.fixture
def card(monkeypatch):
    class Card(EmulatedGpu):
        def memory(self):
            return Memory(free=3 << 30, total=8 << 30, context=256 << 20)

    monkeypatch.setattr(presence, "check_driver", lambda: None)
    monkeypatch.setattr("ntransformer.devices.cuda.driver.Driver", lambda index, cache: Card())


def test_the_variables_reach_the_drive(soft_pc, model, monkeypatch, capsys):
    def generate():
        arguments = ["-m", str(model), "-p", "Hi", "-n", "4", "-t", "0", "--device", "cpu"]
        assert main.run([*arguments, "--threads", "1", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    ordinary = generate()
    for name, value in (DRIVE | {"GPUNVME_GGUF_LBA": "8", "GPUNVME_MAX_RAM_LAYERS": "0"}).items():
        monkeypatch.setenv(name, value)
    raw = generate()
    assert raw["tokens"] == ordinary["tokens"] and not ordinary["stats"]["streamed_bytes"]
    assert soft_pc[1][0].state.reads * (128 << 10) > raw["stats"]["streamed_bytes"] > 0
    with ntransformer.load(model, device="cpu", threads=1) as library_use:
        assert not library_use.plan.disk_bytes and len(soft_pc[1]) == 1


def test_gpu_nvme_is_wired_to_the_kernel(soft_pc, card, model):
    options = Options(io=f"gpu-nvme:{SPARE}@8", max_vram_layers=1, max_ram_layers=0, ctx_size=48)
    with closing(start(open_model(model), options)) as runner:
        assert step(runner, 0, 1).std() > 1
        assert "nvme_read" in {kernel.name for kernel in runner.device._gpu.launched}
        assert runner.plan.assumed == ("disk",) and 3.9e9 < runner.plan.rates.disk < 4e9


@pytest.mark.parametrize(
    ("options", "iommu", "message"),
    [
        ({"io": f"gpu-nvme:{SPARE}@8", "device": "cpu"}, False, "needs a GPU"),
        ({"io": f"gpu-nvme:{SPARE}@8"}, True, "needs the IOMMU off"),
        ({"io": f"vfio:{SPARE}@8", "bar1_gpu": GPU}, True, "needs the IOMMU off"),
        ({"io": f"vfio:{SPARE}@8", "bar1_gpu": SPARE}, False, f"runs on the GPU at {GPU}"),
        ({"io": f"vfio:{SPARE}@8", "bar1_gpu": GPU}, False, "Resizable BAR"),
        ({"io": f"vfio:{SPARE}@9"}, False, "has only"),
    ],
)
def test_what_cannot_work_is_refused_with_the_drive_stopped(
    soft_pc, card, model, options, iommu, message
):
    if iommu:
        soft_pc[0].put("sys/class/iommu/dmar0")
    with pytest.raises(Error, match=message):
        start(open_model(model), Options(**options))


@pytest.mark.parametrize("name", ["vfio", "gpu-nvme"])
def test_bench_times_each_usable_reader(soft_pc, card, model, monkeypatch, capsys, name):
    monkeypatch.setattr("ntransformer.storage.cufile.BINDINGS", "not_installed")
    assert (
        main.run(["bench", "--readers", "-m", str(model), "--io", f"{name}:{SPARE}@8", "--json"])
        == 0
    )
    rows = {row["reader"]: row for row in json.loads(capsys.readouterr().out)["readers"]}
    timed = {reader for reader, row in rows.items() if row["gb_s"] and row["cpu_seconds_per_gb"]}
    assert timed == {"direct", "buffered", "vfio", name}
    assert "libcufile is missing" in rows["cufile"]["reason"]
    assert all(row["reason"] for reader, row in rows.items() if reader not in timed)


def test_the_doctor_names_what_holds_a_machine_back(tmp_path, monkeypatch):
    host = gaming_pc(tmp_path)
    host.put("proc/meminfo", "MemTotal: 33554432 kB\nMemAvailable: 4194304 kB")
    host.put("proc/self/mountinfo", "1 0 254:0 / / rw - ext4 /dev/dm-0 rw")
    host.put("sys/class/block/dm-0/dm/uuid", "CRYPT-LUKS2")
    host.put("sys/devices/sda/queue/rotational", "1")
    host.put("sys/devices/sda/sda2/partition", "2")
    host.link("sys/class/block/dm-0/slaves/sda2", "sys/devices/sda/sda2")
    answers = {
        **dict.fromkeys(("Init", "Shutdown", "DeviceGetHandleByIndex")),
        "SystemGetCudaDriverVersion": 11080,
        "SystemGetDriverVersion": "520.61",
        "DeviceGetCount": 1,
        "DeviceGetName": "NVIDIA GeForce RTX 3090",
        "DeviceGetMemoryInfo": SimpleNamespace(free=20 << 30, total=24 << 30),
        "DeviceGetCudaComputeCapability": (8, 6),
        "DeviceGetMaxPcieLinkGeneration": 3,
        "DeviceGetCurrPcieLinkWidth": 8,
        "DeviceGetMaxPcieLinkWidth": 16,
    }
    import pynvml

    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(presence, "check_driver", lambda: None)
    before = host.snapshot()
    found = {f.topic: " ".join((f.fact, *f.advice)) for f in doctor.examine(sys.prefix, host)}
    expected = [("Driver", "Update"), ("GPU", "Other programs"), ("Link", "PCIe 3 x8, at most 7.9")]
    expected += [("Link", "wider slot"), ("RAM", "4.0 of 32.0"), ("Disk", "spinning")]
    expected += [("Disk", "Decryption"), ("cufile", "GeForce"), ("gpu-nvme", "patch")]
    assert [case for case in expected if case[1] not in found[case[0]]] == []
    assert host.snapshot() == before


def test_the_doctor_runs_here(capsys, model):
    assert main.run(["doctor", "-m", str(model), "--json"]) == 0
    topics = {finding["topic"] for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert topics >= {"Driver", "CPU", "RAM", "Disk", "cufile", "vfio", "gpu-nvme"}
    assert main.run(["doctor", "-m", str(model / "missing")]) == 1
