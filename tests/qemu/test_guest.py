"""The real commands, VFIO and IOMMU code, against QEMU's NVMe controller. One boot serves all."""

import hashlib
import json
import shutil
import signal
import struct

import pytest

from tests.qemu.machine import OUTSIDE_THE_IOMMU, QEMU, TOOLS, Drive, Guest, image
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.qemu

SMALL = Drive("0000:00:04.0", "SMALL512", block=512, mdts=3)
LARGE = Drive("0000:00:05.0", "LARGE4096", block=4096, mdts=10)
UNGUARDED = Drive(OUTSIDE_THE_IOMMU, "NOIOMMU", block=512, mdts=10)
FAULTY = Drive("0000:00:06.0", "FAULTY", bad_sector=5000)
MOUNTED = Drive("0000:00:07.0", "MOUNTED", megabytes=8)
SWAP = Drive("0000:00:08.0", "SWAP", megabytes=8)
HELD = Drive("0000:00:09.0", "HELD", megabytes=8)
HIDDEN = Drive("0000:00:0a.0", "HIDDEN", megabytes=8)
DRIVES = (SMALL, LARGE, UNGUARDED, FAULTY, MOUNTED, SWAP, HELD, HIDDEN)
SATA_CONTROLLER = "0000:00:1f.2"
PAGE = 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qemu")


@pytest.fixture(scope="module")
def model(folder):
    """Random weights, a little over 8 MiB, so that two commands of the largest size fit."""
    write_tiny(folder / "other.gguf", layers=14, seed=1)
    return write_tiny(folder / "model.gguf", layers=14)


@pytest.fixture(scope="module")
def guest(folder, model):
    if not shutil.which(QEMU) or not (TOOLS / "vmlinuz").exists():
        pytest.skip(f"needs {QEMU}, and tests/qemu/fetch.sh to have been run")
    with image(folder, FAULTY).open("r+b") as faulty:
        faulty.write(model.read_bytes())
    with image(folder, MOUNTED).open("r+b") as mounted:
        one_partition = struct.pack("<4xB3x2I", 0x83, 2048, 8192)
        mounted.write(bytes(446) + one_partition.ljust(64, b"\0") + b"\x55\xaa")
    guest = Guest(folder, DRIVES)
    yield guest
    guest.close()


@pytest.fixture
def run(guest):
    """Runs a command that must succeed, and restores all drives after the test."""

    def run(*arguments, **how):
        result = guest.ntransformer(*map(str, arguments), **how)
        assert result["status"] == 0, result["err"]
        return result

    yield run
    run("nvme", "restore", "--yes")


def generation(model, tokens=4):
    fixed = "-p Hi -t 0 -c 64 --device cpu --threads 1 --spec off -q --ram 5MiB"
    return ["-m", str(model), "-n", str(tokens), *fixed.split()]


@pytest.fixture(scope="module")
def ordinary_tokens(guest, model):
    result = guest.ntransformer(*generation(model), "--json")
    assert result["status"] == 0, result["err"]
    return json.loads(result["out"])["tokens"]


def refusal(result):
    assert result["status"] == 1 and "Traceback" not in result["err"], result
    return result["err"].splitlines()[-1]


def variables(drive, lba):
    return {"GPUNVME_PCI_BDF": drive.address, "GPUNVME_GGUF_LBA": str(lba)}


def hand_over(run, drive, model, lba):
    run("nvme", "write", drive.address, "-m", model, "--lba", lba, stdin=f"{drive.serial}\n")
    run("nvme", "setup", drive.address, *["--no-iommu"] * (drive is UNGUARDED), stdin="y\n")


@pytest.mark.parametrize(
    ("drive", "lba"),
    [(SMALL, 2049), (LARGE, 7), (UNGUARDED, 4099)],
    ids=["512", "4096", "no-iommu"],
)
def test_write_setup_generate_restore(guest, run, folder, model, ordinary_tokens, drive, lba):
    before, contents = guest.state(drive.address), model.read_bytes()
    hand_over(run, drive, model, lba)
    stored, at = image(folder, drive).read_bytes(), lba * drive.block
    assert stored == (bytes(at) + contents).ljust(len(stored), b"\0")
    assert [d for d in DRIVES if guest.state(d.address)["driver"] != "nvme"] == [drive]

    result = run(*generation(model), "--io", "vfio", "--json", environment=variables(drive, lba))
    answer = json.loads(result["out"])
    assert answer["tokens"] == ordinary_tokens and len(ordinary_tokens) == 4
    assert answer["stats"]["streamed_bytes"] > len(contents)
    assert not guest.state(drive.address)["bus_master"]

    # One page, two, a list, the longest list of one page, chained lists, and the file's ragged end.
    ranges = [(3 * PAGE + 32, pages * PAGE - 32) for pages in (1, 2, 3, 513, 514, 1024)]
    ranges += [(len(contents) - 5000, 5000), (0, len(contents))]
    ranges += [(7001 * n, 9000) for n in range(70)]  # Wraps a queue of 64 at any MDTS.
    assert guest.read_ranges(drive.address, model, lba, ranges) == {
        "outcomes": [True] * len(ranges),
        "block": drive.block,
        "most_pages": 1 << drive.mdts,
        "iommu": drive is not UNGUARDED,
    }

    run("nvme", "restore", stdin="y\n")
    assert guest.state(drive.address) == before
    assert "vfio_pci" not in guest.shell("cat /proc/modules")
    assert guest.shell("cat /sys/module/vfio/parameters/*noiommu* || echo N") == "N\n"
    assert guest.digest(guest.node(drive.address), at, len(contents)) == sha256(contents)
    assert image(folder, drive).read_bytes() == stored


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("drive", "use", "reason"),
    [
        (MOUNTED, "mke2fs {0}p1; mkdir /run/a; mount -t ext4 -r {0}p1 /run/a", "mounted at /run/a"),
        (SWAP, "mkswap {0}; swapon {0}", "is swap"),
        (HELD, None, "held by dm-0"),
        (
            HIDDEN,
            "mke2fs {0}; mkdir /run/b; mkfifo /run/f; unshare -m --propagation private sh -c "
            "'mount -t ext4 -r {0} /run/b; echo >/run/f; sleep 999' >/dev/null 2>&1 & cat /run/f",
            "claimed by the kernel",
        ),
    ],
    ids=["mounted", "swap", "device-mapper", "mounted-in-a-container"],
)
def test_a_drive_in_use_is_refused_and_unchanged(guest, folder, model, drive, use, reason):
    node = guest.node(drive.address)
    if use is None:
        guest.hold_with_device_mapper(node)
    else:
        guest.shell(use.format(node) + "; sync")
    before = guest.state(drive.address), image(folder, drive).read_bytes()
    for command in (("setup", "--yes"), ("write", "-m", model, "--serial", drive.serial)):
        assert reason in refusal(guest.ntransformer("nvme", *command, drive.address))
    guest.shell("sync")
    assert (guest.state(drive.address), image(folder, drive).read_bytes()) == before


def test_a_device_that_is_not_nvme_is_refused(guest, model):
    before = guest.state(SATA_CONTROLLER)
    for command in (("setup", "--yes"), ("write", "-m", model), ("restore", "--yes")):
        result = guest.ntransformer("nvme", *command, SATA_CONTROLLER)
        assert "not an NVMe drive" in refusal(result)
    result = guest.ntransformer(*generation(model), "--io", f"vfio:{SATA_CONTROLLER}")
    assert "not an NVMe drive" in refusal(result)
    assert guest.state(SATA_CONTROLLER) == before


def test_nothing_happens_without_consent_or_room(guest, folder, model):
    before = guest.state(SMALL.address), image(folder, SMALL).read_bytes()
    write = ("nvme", "write", SMALL.address, "-m", folder / "other.gguf")
    assert "not the drive's serial" in refusal(guest.ntransformer(*write, stdin="y\n"))
    result = guest.ntransformer(*write, "--serial", SMALL.serial, "--lba", "60000")
    assert "has only 65,536" in refusal(result)
    assert "Nothing was changed" in refusal(guest.ntransformer("nvme", "setup", SMALL.address))
    result = guest.ntransformer("nvme", "setup", UNGUARDED.address, "--yes")
    assert "No IOMMU guards" in refusal(result)
    result = guest.ntransformer(*generation(model), environment=variables(SMALL, 0))
    assert "has not been handed over" in refusal(result)
    assert (guest.state(SMALL.address), image(folder, SMALL).read_bytes()) == before


def test_a_copy_that_is_not_the_model_is_refused(guest, run, folder, model):
    hand_over(run, LARGE, model, 7)
    stored = image(folder, LARGE).read_bytes()
    one_bit = bytearray(model.read_bytes())
    one_bit[5 * PAGE + 77] ^= 1
    (folder / "one-bit.gguf").write_bytes(one_bit)
    for file, lba in ((folder / "other.gguf", 7), (folder / "one-bit.gguf", 7), (model, 8)):
        result = guest.ntransformer(*generation(file), environment=variables(LARGE, lba))
        assert "does not match" in refusal(result)
    assert image(folder, LARGE).read_bytes() == stored


def test_a_read_error_is_reported(guest, run, model):
    run("nvme", "setup", FAULTY.address, "--yes")
    result = guest.ntransformer(*generation(model), environment=variables(FAULTY, 0))
    assert "failed to read at block 4,096 (unrecovered read error)" in refusal(result)
    ranges = [(0, 4 << 20), (0, 2 << 20)]
    failed, after = guest.read_ranges(FAULTY.address, model, 0, ranges)["outcomes"]
    assert "unrecovered read error" in failed and after is True


@pytest.mark.parametrize("drive", [SMALL, UNGUARDED], ids=["iommu", "no-iommu"])
def test_a_killed_process_leaves_the_drive_recoverable(guest, run, model, ordinary_tokens, drive):
    lba = 2049 if drive is SMALL else 4099
    hand_over(run, drive, model, lba)
    killed, restore, was_mastering = guest.kill_in_mid_run(
        generation(model, tokens=60), ["nvme", "restore", "--yes"], variables(drive, lba)
    )
    assert killed["status"] == -signal.SIGKILL and was_mastering
    assert "A program is using the drive" in refusal(restore)
    assert not guest.state(drive.address)["bus_master"]
    again = run(*generation(model), "--json", environment=variables(drive, lba))
    assert json.loads(again["out"])["tokens"] == ordinary_tokens
    run("nvme", "restore", drive.address, "--yes")
    contents = model.read_bytes()
    assert guest.digest(guest.node(drive.address), lba * 512, len(contents)) == sha256(contents)


def test_the_reports_see_the_drives(guest, run, model):
    hand_over(run, LARGE, model, 7)
    drives = {d["address"]: d for d in json.loads(run("nvme", "check", "--json")["out"])["drives"]}
    assert drives.keys() == {drive.address for drive in DRIVES}
    assert drives[LARGE.address]["state"] == "handed over"
    assert "a GGUF model" in drives[FAULTY.address]["notes"][0]
    assert [address for address in drives if not drives[address]["iommu"]] == [UNGUARDED.address]
    bench = ("bench", "--readers", "-m", model, "--device", "cpu", "--json")
    timings = json.loads(run(*bench, environment=variables(LARGE, 7))["out"])["readers"]
    (vfio,) = (timing for timing in timings if timing["reader"] == "vfio")
    assert vfio["gb_s"] > 0 and vfio["cpu_seconds_per_gb"] > 0
    log = guest.shell("dmesg")
    assert "DMA Write" not in log and "DMA Read" not in log and "Call Trace" not in log
