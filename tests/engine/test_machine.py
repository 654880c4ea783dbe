import json
from contextlib import closing
from dataclasses import replace

import pytest

from ntransformer.devices.cuda.device import CudaDevice
from ntransformer.devices.cuda.gpu import Memory
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware import machine, probes
from ntransformer.hardware.machine import CACHE_NAME, Machine
from ntransformer.hardware.rate_cache import CACHE_SECONDS
from ntransformer.models import trace
from ntransformer.planning.placement import Budget
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import Capacity
from tests.emulation import EmulatedGpu
from tests.planning.models import by_hand
from tests.support.tiny import write_tiny

UNMEASURED = float("inf")


class Card(EmulatedGpu):
    def memory(self):
        return Memory(free=64 << 20, total=128 << 20, context=8 << 20)


@pytest.fixture
def measured(monkeypatch):
    """The names of the probes that have run, which are the real ones made brief."""
    names = []

    def record(name, real):
        monkeypatch.setattr(probes, name, lambda *a: names.append(name) or real(*a))

    monkeypatch.setattr(machine, "PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(probes, "PROBE_SECONDS", 0.001)
    monkeypatch.setattr(probes, "DISK_PIECE", 1 << 14)
    for name in ("vram_rate", "arithmetic_rate", "link_probe", "CpuProbe", "disk_rate"):
        record(name, getattr(probes, name))
    return names


@pytest.fixture
def rates(tmp_path, measured):
    file = open_model(write_tiny(tmp_path / "m.gguf"))
    program = trace(file.metadata, file.tensors)[1]

    def rates(mix, gpu=None, given=None, offload=True, threads=1, afresh=False, ram=1 << 30):
        measured.clear()
        placement = by_hand(program, Capacity(1, 1, 1, 16, 1), mix, on_gpu=gpu is not None)
        placement = replace(placement, budget=Budget(ram, placement.budget.vram))
        ours = Machine(gpu, threads, tmp_path / "cache", afresh=afresh)
        return ours.rates(placement, file, given or {}, offload=offload, direct=True)

    return rates


def test_rates_are_measured_when_first_needed(rates, measured):
    first = rates("R")
    assert measured == ["CpuProbe"] and first.disk == first.link == first.vram == UNMEASURED
    assert all(1e5 < rate < 1e13 for rate in (first.cpu, first.cpu_many, first.ram))
    assert rates("R") == first and measured == []
    assert rates("D", given={"disk": 5.0}) == replace(first, disk=5.0) and measured == []
    assert 1e4 < rates("D").disk < 1e12 and measured == ["disk_rate"]
    for change in ({"threads": 2}, {"afresh": True}, {"ram": 1 << 16}):
        assert rates("R", **change) != first and measured == ["CpuProbe"]


@pytest.mark.parametrize(
    ("mix", "how", "expected"),
    [
        ("V", {}, []),
        ("VVRR", {"offload": False}, ["link_probe"]),
        ("VVRR", {}, ["CpuProbe", "link_probe"]),
        ("VVRR", {"given": {"link": 5.0}}, ["CpuProbe"]),
        ("D", {}, ["link_probe", "disk_rate"]),
    ],
)
def test_beside_a_gpu_only_the_pipes_in_use_are_measured(rates, measured, mix, how, expected):
    with closing(CudaDevice(card := Card())) as gpu:
        found = rates(mix, gpu, **how)
        assert measured == ["vram_rate", "arithmetic_rate", *expected]
        assert not card.allocations and not card.link.pinned
        assert rates(mix, gpu, **how) == found and measured == []
    assert (found.link == UNMEASURED) == (mix == "V")
    assert 1e4 < found.arithmetic < Rates().arithmetic
    assert 0 < found.link_share <= 1 and 0 < found.cpu_share <= 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda key, when, rates: b"",
        lambda key, when, rates: b"\xff\x00{",
        lambda key, when, rates: [1, 2],
        lambda key, when, rates: {key: 7},
        lambda key, when, rates: {key: [when, {}]},
        lambda key, when, rates: {key: [when, rates | {"cpu": 0}]},
        lambda key, when, rates: {key: [when, rates | {"cpu": "fast"}]},
        lambda key, when, rates: {key: [when, rates | {"cpu": float("nan")}]},
        lambda key, when, rates: {key: [when, rates | {"unknown": 1}]},
        lambda key, when, rates: {key: [when - CACHE_SECONDS - 1, rates]},
        lambda key, when, rates: {key: [when + CACHE_SECONDS, rates]},
    ],
)
def test_a_damaged_or_stale_cache_is_replaced(rates, measured, tmp_path, damage):
    rates("R")
    path = tmp_path / "cache" / CACHE_NAME
    ((key, entry),) = json.loads(path.read_text()).items()
    content = damage(key, *entry)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    mended = rates("R")
    assert measured == ["CpuProbe"]
    assert rates("R") == mended and measured == []


@pytest.mark.parametrize("obstacle", ["the folder is a file", "the file is a folder"])
def test_a_cache_that_cannot_be_written_is_done_without(rates, measured, tmp_path, obstacle):
    """Permissions would not stop root, which CI may be."""
    if obstacle == "the folder is a file":
        (tmp_path / "cache").touch()
    else:
        (tmp_path / "cache" / CACHE_NAME).mkdir(parents=True)
    for _ in range(2):
        assert rates("R").cpu < UNMEASURED and measured == ["CpuProbe"]
    assert not list(tmp_path.rglob("*.part"))
