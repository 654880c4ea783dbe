"""WSL2 and Docker, as fake /proc and /sys trees and an emulated card show them. None is real."""

import json
import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ntransformer.devices.cuda import presence
from ntransformer.devices.cuda.gpu import Memory
from ntransformer.engine import slow_disk
from ntransformer.engine.wiring import plan_model, start
from ntransformer.errors import BudgetError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware import machine, pin_limit, probes, system
from ntransformer.hardware.budgets import PROCESS_RAM
from ntransformer.options.loading import Options
from ntransformer.planning import pinning, planner
from ntransformer.storage import available
from ntransformer.stored import cache_folder
from ntransformer.tools import doctor
from tests.emulation import EmulatedGpu
from tests.engine.test_drafts import step, streaming
from tests.engine.test_wiring import GIB, NO_CARD, fail_driver, file, started, warnings  # noqa: F401
from tests.nvme.fake_host import FakeHost
from tests.planning.models import described, hardware
from tests.support.tiny import write_tiny

# ruff: noqa: F811

PIECE = 1 << 18
WSL_ROOT = "1 0 8:32 / / rw,relatime - ext4 /dev/sdc rw"
DRIVE_C = r"9p C:\134 rw,aname=drvfs;path=C:\Program Files;uid=0,mmap,trans=fd"


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = FakeHost(tmp_path / "root")
    host.put("proc/meminfo", f"MemTotal: {16 << 20} kB\nMemAvailable: {12 << 20} kB")
    host.put("proc/self/mountinfo", WSL_ROOT)
    monkeypatch.setattr(system, "ROOT", host.root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(probes, "DISK_PIECE", 1 << 14)
    fail_driver(monkeypatch, NO_CARD)
    return host


def make(host, *kinds):
    if "wsl" in kinds:
        host.put("proc/sys/kernel/osrelease", "5.15.167.4-microsoft-standard-WSL2")
    if "docker" in kinds:
        host.put(".dockerenv")


def mount(host, folder, what):
    place = str(folder).replace(" ", r"\040")
    host.put("proc/self/mountinfo", f"{WSL_ROOT}\n2 1 0:50 / {place} rw shared:1 - {what}")


def findings(host, place):
    return {f.topic: " ".join((f.fact, *f.advice)) for f in doctor.examine(str(place), host)}


class CappedCard(EmulatedGpu):
    """What is registered and what the driver allocates come out of one allowance."""

    def __init__(self, limit, reaches):
        super().__init__()
        self.limit, self.trials, pin = limit, 0, self.link.pin

        def capped(address, nbytes):
            self.trials += nbytes == PIECE
            return self.has_room(nbytes) and pin(address, nbytes)

        self.link.pin = capped
        if not reaches:
            self.link.reaches = lambda address: False

    def has_room(self, nbytes):
        mapped = sum(self.allocations[address] for address in self.mapped)
        return sum(self.link.pinned.values()) + mapped + nbytes <= self.limit

    def allocate_mapped(self, nbytes):
        if not self.has_room(nbytes):
            raise BudgetError("The GPU ran out of memory.")
        return super().allocate_mapped(nbytes)

    def memory(self):
        return Memory(free=1 << 30, total=2 << 30, context=0)


@pytest.fixture
def cards(host, monkeypatch):
    """Sets the limit of the cards to come, and gives the list of those."""
    monkeypatch.setattr(presence, "check_driver", lambda: None)
    monkeypatch.setattr(pin_limit, "PIECE", PIECE)
    monkeypatch.setattr("ntransformer.runtime.experts.store.PINNED_PIECE", 1)
    monkeypatch.setattr(pinning, "HEADROOM", 5 * PIECE)
    monkeypatch.setattr(available, "free_ram", lambda *_: 300 << 20)

    def cards(limit, reaches=True):
        made = []

        def open_card(*_):
            made.append(CappedCard(limit, reaches))
            return made[-1]

        monkeypatch.setattr("ntransformer.devices.cuda.driver.Driver", open_card)
        return made

    return cards


def test_only_wsl_has_its_limit_tried_and_only_once(file, host, cards):
    made, options = cards(12 * PIECE + 99), Options(device="cuda")
    assert plan_model(file, options).rates.pinned == float("inf") and not made[-1].trials
    make(host, "wsl")
    for trials in (13, 0):
        assert 0 < plan_model(file, options).rates.pinned <= 7 * PIECE
        assert made[-1].trials == trials and not made[-1].link.pinned
    assert pin_limit.last_found(cache_folder()) == pinning.Pinning(12 * PIECE)

    ((key, (when, found)),) = json.loads(
        (cache := cache_folder() / "pinning-v1.json").read_text()
    ).items()
    cache.write_text(json.dumps({key: [when - pin_limit.LIMIT_SECONDS - 1, found]}))
    cards(GIB)
    assert plan_model(file, options).rates.pinned == float("inf")
    assert pin_limit.last_found(cache_folder()) == pinning.FREE


def test_a_plan_for_a_larger_machine_does_not_pin_all_that_is_free(file, host, cards):
    made = cards(GIB)
    make(host, "wsl")
    plan_model(file, Options(device="cuda", ram="42GiB"))
    assert 0 < made[-1].trials * PIECE <= available.free_ram() - PROCESS_RAM


@pytest.mark.slow
@pytest.mark.parametrize("reaches", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
def test_a_run_keeps_within_the_limit_and_gives_the_same_logits(
    tmp_path, host, cards, caplog, family, reaches
):
    file = open_model(write_tiny(tmp_path / "m.gguf", family=family, layers=12))
    cards(GIB)
    options = replace(streaming(file, 0.35, "cuda", spec="off"), cpu_assist="on")

    def run():
        with closing(start(file, options)) as runner:
            assert runner.interpreter.hand_off is not None
            return runner.plan, [step(runner, position, 1) for position in range(2)]

    free, expected = run()
    made = cards(limit := 6 * PIECE + free.ram_bytes // 3, reaches)
    # Unless they are held back, the weights take all that there is.
    with pytest.raises(BudgetError):
        run()
    make(host, "wsl")
    caplog.clear()
    plan, found = run()
    assert 0 < plan.rates.pinned < limit and plan.rates.unpinned < float("inf")
    assert ["pins only" in text for text in warnings(caplog)] == [True]
    assert not made[-1].link.pinned and not made[-1].allocations
    np.testing.assert_allclose(found, expected, atol=0.05 * np.std(expected))


MOUNTS = [
    (["wsl"], DRIVE_C, r"Windows drive.*~/models"),
    (["wsl"], "virtiofs drvfsC0 rw", "Windows drive"),
    (["wsl"], r"drvfs C:\134 rw", "Windows drive"),
    (["wsl", "docker"], DRIVE_C, "Docker volume"),
    (["docker"], "fakeowner /run/host_mark/Users rw,fakeowner", "Docker volume"),
    (["docker"], "fuse.grpcfuse grpcfuse rw", "Docker volume"),
    ([], "virtiofs share rw", "machine's host"),
    ([], "nfs4 nas:/models rw,vers=4.2", "over the network"),
    ([], "fuseblk /dev/sda1 rw", "slow kind"),
]


@pytest.mark.parametrize(("kinds", "what", "words"), MOUNTS)
def test_the_doctor_knows_a_slow_mount(host, tmp_path, kinds, what, words):
    (folder := tmp_path / "My Models").mkdir()
    (link := tmp_path / "link").symlink_to(folder)
    make(host, *kinds)
    mount(host, folder, what)
    assert re.search(words, findings(host, link)["Disk"])
    assert "Copy" not in findings(host, tmp_path)["Disk"]


def test_a_load_from_a_slow_mount_says_so_if_it_matters(file, host, caplog, monkeypatch):
    make(host, "wsl")
    mount(host, file.paths[0].parent, DRIVE_C)
    started(file)
    assert not warnings(caplog)
    started(file, ram="4MiB")
    monkeypatch.setattr(slow_disk, "LARGE_BYTES", 1 << 20)
    started(file)
    streams, loads = warnings(caplog)
    assert re.search("stream from the disk.*Windows drive", streams)
    assert re.match("Loading will take long.*Windows drive", loads)


@pytest.mark.parametrize(
    ("kinds", "installed", "words"),
    [([], 16, "add RAM"), (["wsl"], 16, ".wslconfig"), (["wsl", "docker"], 64, "container's")],
)
def test_the_remedy_for_streaming_is_the_limit_that_binds(
    file, host, caplog, monkeypatch, kinds, installed, words
):
    make(host, *kinds)
    monkeypatch.setattr(available, "free_ram", lambda: 260 << 20)
    monkeypatch.setattr(available, "total_ram", lambda: 16 * GIB)
    monkeypatch.setattr(available, "installed_ram", lambda: installed * GIB)
    assert started(file).disk_bytes
    assert [words in text for text in warnings(caplog)] == [True]


def test_a_remedy_that_could_not_be_pinned_does_not_stop_the_load(tmp_path, monkeypatch):
    monkeypatch.setattr(available, "free_ram", lambda: 64 * GIB)
    options = Options(spec="off", ctx_size=20_000)

    def with_ram(ram):
        capped = replace(hardware(8, ram / GIB), pinning=pinning.Pinning(20 * GIB))
        return planner.plan(described("llama-70b"), capped, options)

    assert "Shorten -c" in slow_disk.describe_disk(with_ram(16 * GIB), options, tmp_path, with_ram)


def test_the_doctor_in_wsl(host, tmp_path, monkeypatch):
    host.put("dev/dxg")
    host.put("sys/class/block/sdc/queue/rotational", "1")
    found = findings(host, tmp_path)
    assert found["System"] == "WSL2" and "driver in Windows" in found["Driver"]
    assert ".wslconfig" in found["RAM"] and found["Disk"].endswith("a virtual disk")
    assert "Pinning" not in found

    monkeypatch.setattr(doctor, "_gpus", lambda host: [doctor.Finding("GPU", "A card")])
    assert "'ntransformer plan" in findings(host, tmp_path)["Pinning"]
    monkeypatch.setattr(pin_limit, "last_found", lambda cache: pinning.Pinning(GIB))
    assert re.match(r"1.0 GiB at most.*fits VRAM.*q8_0", findings(host, tmp_path)["Pinning"])


def test_the_doctor_in_a_container(host, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    make(host, "docker")
    host.put("proc/self/cgroup", "0::/")
    for name, value in {"memory.max": 4 * GIB, "memory.current": GIB, "cpu.max": "200 100"}.items():
        host.put(f"sys/fs/cgroup/{name}", str(value))
    found = findings(host, tmp_path)
    assert "Mount a volume" in found["System"] and "--gpus all" in found["Driver"]
    assert re.match(r"2 usable.*of 8 cores.*--cpus", found["CPU"])
    assert re.match(r"3.0 of 4.0 GiB.*of 16.0 GiB.*--memory", found["RAM"])
    mount(host, cache_folder().resolve(), "ext4 /dev/sdd rw")
    assert findings(host, tmp_path)["System"] == "A container"
