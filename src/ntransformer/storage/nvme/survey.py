"""What a machine offers the raw paths, found by reading alone."""

import re
from dataclasses import dataclass

from ntransformer.errors import StorageError
from ntransformer.storage.nvme import boot
from ntransformer.storage.nvme.bar1 import STATIC_BAR1, has_static_bar1
from ntransformer.storage.nvme.guards import inspect
from ntransformer.storage.nvme.handover import group_obstacle
from ntransformer.storage.nvme.pci import NVME_CLASS, VFIO_DRIVER, Host, PciDevice, text

NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", 0x03
FIRST_WITHOUT_FOLLOW_PFN = (6, 12)
SMALL_BAR = 256 << 20


@dataclass(frozen=True, slots=True)
class DriveReport:
    address: str
    state: str
    """"spare", "in use", "handed over" or "unknown"."""
    link: str | None
    iommu: bool
    model: str | None = None
    serial: str | None = None
    bytes: int | None = None
    block_bytes: int | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Survey:
    iommu: bool
    boot_settings_changed: bool
    drives: tuple[DriveReport, ...]
    obstacles: dict[str, list[str]]
    """For "vfio", "gpu-nvme" and "bar1": what stands in the way, each with its remedy."""


def survey(host: Host, address: str | None = None) -> Survey:
    devices = [device for device in host.devices() if device.kind == NVME_CLASS]
    if address is not None:
        devices = [host.device(address)]
        devices[0].check_is_nvme()
    drives = tuple(map(_report, devices))
    return Survey(host.has_iommu(), boot.is_changed(host), drives, _obstacles(host, drives))


def _report(device: PciDevice) -> DriveReport:
    facts = (str(link) if (link := device.link()) else None, device.is_translated)
    if device.driver == VFIO_DRIVER:
        return DriveReport(device.address, "handed over", *facts)
    try:
        disk = inspect(device)
    except StorageError as error:
        return DriveReport(device.address, "unknown", *facts, notes=(str(error),))
    uses, (serial, block, blocks) = disk.uses(), disk.drive
    notes = uses or [f"{volume.name}: {volume.signature()}" for volume in disk.volumes]
    notes = [*notes, *filter(None, [group_obstacle(device)])]
    state = "in use" if uses else "spare"
    return DriveReport(
        device.address, state, *facts, disk.model, serial, block * blocks, block, tuple(notes)
    )


def _obstacles(host: Host, drives: tuple[DriveReport, ...]) -> dict[str, list[str]]:
    states = {drive.state for drive in drives}
    drive = []
    if "spare" in states and "handed over" not in states:
        drive = ["No drive is handed over: use 'ntransformer nvme write', then 'setup'."]
    elif "handed over" not in states:
        drive = ["There is no spare NVMe drive."]
    gpus = [
        device
        for device in host.devices()
        if device.kind >> 16 == DISPLAY_CLASS and text(device.path / "vendor") == NVIDIA_VENDOR
    ]
    peer = [*drive] if gpus else [*drive, "No NVIDIA GPU is on the PCI bus."]
    if host.has_iommu():
        peer.append("The IOMMU is on: 'setup --no-iommu --boot' turns it off.")
    doorbells, bar1 = [*peer], [*peer]
    release = re.findall(r"\d+", text(host.root / "proc/sys/kernel/osrelease"))
    if gpus and tuple(map(int, release[:2])) >= FIRST_WITHOUT_FOLLOW_PFN:
        doorbells.append("On Linux 6.12 and later NVIDIA's driver may need a patch: docs/nvme.md.")
    if gpus and max(len(gpu.bar(1)) for gpu in gpus) <= SMALL_BAR:
        bar1.append("BAR1 does not cover VRAM: turn on Resizable BAR in the firmware.")
    if gpus and not has_static_bar1(host):
        bar1.append(f"{STATIC_BAR1} is not set: 'setup --no-iommu --bar1 --boot' sets it.")
    return {"vfio": drive, "gpu-nvme": doorbells, "bar1": bar1}
