"""The `nvme` commands on a made-up machine. What needs a real kernel is in tests/qemu."""

import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ntransformer.cli import main
from ntransformer.cli import nvme as commands
from ntransformer.storage.nvme import boot, handover
from tests.nvme.fake_host import BOOT, GPU, SPARE, gaming_pc

SCRIPTS = Path(__file__).parents[2] / "scripts"
PARTITION = "sys/class/block/nvme0n1/nvme0n1p1"


@pytest.fixture
def pc(tmp_path, monkeypatch, capsys):
    """Returns the machine, and a way to run `nvme` commands on it and on nothing else."""
    monkeypatch.delenv("GPUNVME_PCI_BDF", raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(handover, "RETURN_SECONDS", 0)

    def build(**how):
        host = gaming_pc(tmp_path, **how)
        monkeypatch.setattr(commands, "_host", lambda: host)

        def nvme(*arguments, status=0, answer=""):
            monkeypatch.setattr("sys.stdin", io.StringIO(answer))
            assert main.run(["nvme", *arguments]) == status, capsys.readouterr().err
            return "".join(capsys.readouterr())

        return host, nvme

    return build


@pytest.mark.parametrize("iommu", [True, False])
def test_restore_undoes_all_of_setup(pc, iommu):
    host, nvme = pc(iommu=iommu)
    before, flags = host.snapshot(), ["--no-iommu"] * (not iommu)
    shown = nvme("setup", "01:00.0", *flags, answer="n\n", status=1)
    assert "serial SERIAL0" in shown and "move it to vfio-pci" in shown
    assert ("anywhere in memory" in shown) != iommu and host.snapshot() == before
    nvme("setup", SPARE, *flags, answer="y\n")
    assert [host.device(address).driver for address in (SPARE, BOOT)] == ["vfio-pci", "nvme"]
    assert "This will" not in nvme("setup", SPARE, *flags)
    assert "Nothing was changed" in nvme("restore", status=1)
    nvme("restore", "--yes")
    assert host.snapshot() == before and host.ran == ["modprobe vfio-pci", "modprobe -r vfio-pci"]
    assert "nothing to undo" in nvme("restore")


@pytest.mark.parametrize("multipath", [False, True])
@pytest.mark.parametrize(
    ("file", "contents", "reason"),
    [
        ("proc/self/mountinfo", "1 0 259:1 / / rw - ext4 /dev/root rw", "mounted at /"),
        ("proc/self/mountinfo", "1 0 0:31 / /home rw - btrfs /dev/nvme0n1p1 rw", "at /home"),
        ("proc/swaps", "Filename Type\n/dev/nvme0n1p1 partition 1 0 -2", "nvme0n1p1 is swap"),
        (f"{PARTITION}/holders/md127", "", "held by md127"),
        ("sys/fs/btrfs/1234/devices/nvme0n1", "", "part of a btrfs"),
        ("sys/class/block/loop3/loop/backing_file", "/dev/nvme0n1", "behind loop3"),
        ("etc/fstab", "# /dev/nvme0n1\nUUID=AB-12 /boot/efi vfat noauto", "p1 is listed in"),
        ("proc/self/mountinfo", "", "Cannot tell"),
        ("sys/class/block/nvme0n1/nsid", "", "Cannot tell"),
        (f"{PARTITION}/dev", "", "Cannot tell"),
        ("sys/class/block/nvme0n1/nvme0n1p2/dev", "259:9", "p2 cannot be checked"),
    ],
)
def test_a_drive_that_may_be_in_use_is_refused(pc, multipath, file, contents, reason):
    host, nvme = pc(multipath=multipath)
    host.link("dev/disk/by-uuid/AB-12", "dev/nvme0n1p1")
    host.put(file, contents)
    before = host.snapshot()
    for command in (("setup", "-y"), ("setup", "-y", "--boot", "--no-iommu"), ("write", "-m", "x")):
        assert reason in nvme(*command, SPARE, status=1)
    assert host.snapshot() == before and not host.ran


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((), "none is assumed"),
        ((BOOT,), "nvme1n1p1 is mounted at /"),
        ((GPU,), "not an NVMe drive"),
        (("0000:05:00.0",), "no PCI device"),
        (("../../x",), "not a PCI address"),
        ((SPARE, "--no-iommu"), "The IOMMU is on"),
        ((SPARE, "--bar1"), "needs --no-iommu and --boot"),
    ],
)
def test_a_wrong_request_changes_nothing(pc, arguments, reason):
    host, nvme = pc()
    before = host.snapshot()
    assert reason in nvme("setup", "--yes", *arguments, status=1)
    assert host.snapshot() == before


def test_only_root_may_change_the_machine(pc, monkeypatch):
    _, nvme = pc()
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    for command in (("setup", SPARE), ("restore",), ("write", SPARE, "-m", "x")):
        assert "sudo" in nvme(*command, status=1)
    assert "spare" in nvme("check")


def test_a_shared_iommu_group_is_refused(pc):
    host, nvme = pc()
    host.add_device("0000:00:01.0", "0x060400", "pcieport", 10)
    host.add_device("0000:03:00.0", "0x0c0330", "xhci_hcd", 10)
    assert "group with 0000:03:00.0 (xhci_hcd). Move" in nvme("setup", SPARE, "-y", status=1)


def test_a_drive_that_is_mounted_while_the_user_thinks_is_left_alone(pc, monkeypatch):
    host, nvme = pc()

    def mount_and_agree(question):
        host.put("proc/self/mountinfo", "1 0 259:1 / /media rw - ext4 /dev/nvme0n1p1 rw")
        return "y"

    monkeypatch.setattr(commands, "_ask", mount_and_agree)
    assert "mounted at /media" in nvme("setup", SPARE, status=1)
    assert host.device(SPARE).driver == "nvme"


@pytest.mark.parametrize(
    ("broken", "reason"), [("vfio-pci", "did not take"), ("no-iommu", "CONFIG_VFIO_NOIOMMU")]
)
def test_a_setup_that_fails_is_undone(pc, broken, reason):
    host, nvme = pc(iommu=False)
    host.broken.add(broken)
    before = host.snapshot()
    assert reason in nvme("setup", SPARE, "--no-iommu", "-y", status=1)
    assert host.snapshot() == before


def test_a_restore_that_fails_says_so_and_can_be_repeated(pc):
    host, nvme = pc()
    before = host.snapshot()
    nvme("setup", SPARE, "-y")
    host.broken.add("nvme")
    assert "did NOT come back" in nvme("restore", "-y", status=1)
    host.broken.clear()
    nvme("restore", "-y")
    assert host.snapshot() == before


def test_a_drive_that_has_vanished_does_not_hold_up_the_rest(pc):
    host, nvme = pc()
    nvme("setup", SPARE, "-y")
    (host.root / "sys/bus/pci/devices" / SPARE).rename(host.root / "gone")
    assert f"Forget {SPARE}" in nvme("restore", "-y")
    assert not (host.root / handover.NOTES).exists()


def test_what_others_gave_to_vfio_is_restored_only_by_name(pc):
    host, nvme = pc()
    nvme("setup", SPARE, "-y")
    host.link(f"sys/bus/pci/devices/{BOOT}/driver", "sys/bus/pci/drivers/vfio-pci")
    host.put(f"sys/bus/pci/drivers/vfio-pci/{BOOT}")
    assert f"{BOOT} is still on VFIO" in nvme("restore", "-y")
    assert host.ran == ["modprobe vfio-pci"]
    nvme("restore", BOOT, "-y")
    assert host.device(BOOT).driver == "nvme"


def test_boot_settings_are_backed_up_and_undone(pc):
    host, nvme = pc()
    before = host.snapshot()
    for flags in ((), ("--bar1",)):
        assert "Reboot" in nvme("setup", SPARE, "--no-iommu", "--boot", "-y", *flags)
        assert (host.root / boot.BACKUP).read_text() == "menu\n"
    menu = (host.root / boot.MENU).read_text()
    assert "amd_iommu=off" in menu and "RMForceStaticBar1=1" in menu
    assert host.device(SPARE).driver == "nvme"
    assert "earlier setup --boot" in nvme("setup", SPARE, "--boot", "-y")
    assert "still changed" in nvme("restore", SPARE, "-y")
    nvme("restore", "-y")
    assert host.snapshot() == before


def test_boot_settings_stay_as_they_were_if_they_cannot_be_changed(pc):
    host, nvme = pc(iommu=False)
    host.broken.add("update-grub")
    assert "failed" in nvme("setup", SPARE, "--boot", "-y", status=1)
    assert (host.root / boot.MENU).read_text() == "menu\n" and not boot.is_changed(host)
    (host.root / "usr/sbin/update-grub").unlink()
    assert "yourself, and reboot: intel_iommu=on" in nvme("setup", SPARE, "--boot", status=1)


def test_check_only_reads(pc):
    host, nvme = pc()
    before = host.snapshot()
    found = json.loads(nvme("check", "--json"))
    assert [(d["state"], d["serial"], d["bytes"], d["link"]) for d in found["drives"]] == [
        ("spare", "SERIAL0", 1 << 30, "PCIe 3 x4"),
        ("in use", "SERIAL1", 1 << 30, "PCIe 3 x4"),
    ]
    text = nvme("check")
    for advice in ("mounted at /", "The IOMMU is on", "6.12", "Resizable BAR", "StaticBar1"):
        assert advice in text
    assert "no spare" in nvme("check", BOOT)
    assert host.snapshot() == before and not host.ran


@pytest.mark.parametrize(
    ("script", "called"),
    [
        ("setup_nvme.sh 01:00.0", "setup 01:00.0"),
        ("restore_nvme.sh", "restore"),
        ("setup_system.sh --check", "check"),
        ("setup_system.sh --nvme-only --nvme-bdf 01:00.0", "setup 01:00.0"),
        ("setup_system.sh --nvme-bdf=01:00.0 --no-iommu", "setup --boot 01:00.0 --no-iommu"),
    ],
)
def test_the_scripts_only_call_the_command(tmp_path, script, called):
    """Copied, and with a PATH of their own, so that they cannot find the real one."""
    name, *arguments = script.split()
    (tmp_path / "scripts").mkdir()
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    (tmp_path / ".venv/bin/ntransformer").symlink_to(shutil.which("echo"))
    command = [shutil.which("bash"), shutil.copy(SCRIPTS / name, tmp_path / "scripts"), *arguments]
    result = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.stdout == f"nvme {called}\n" and os.access(SCRIPTS / name, os.X_OK)
