"""Hands a drive from the kernel's driver to VFIO, and back.

What a change replaces is noted before it is made, in /run: the note goes at a reboot, as the
change does.
"""

import errno
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ntransformer.errors import StorageError
from ntransformer.storage.nvme import boot
from ntransformer.storage.nvme.change import Change
from ntransformer.storage.nvme.guards import inspect, spare_disk
from ntransformer.storage.nvme.pci import NVME_CLASS, VFIO_DRIVER, Host, PciDevice, text
from ntransformer.storage.nvme.vfio import group_file
from ntransformer.stored import atomic_write

NOTES = "run/ntransformer/handover-v1.json"
NO_IOMMU_SWITCH = "sys/module/vfio/parameters/enable_unsafe_noiommu_mode"
AWAKE = (("power/control", "on"), ("d3cold_allowed", "0"))
HARMLESS_DRIVERS = (None, VFIO_DRIVER, "pcieport", "pci-stub")
MODULE, SWITCH = "module", "no-iommu"
RETURN_SECONDS = 30.0

Notes = dict[str, dict[str, str]]
"""By drive, the attributes' earlier values; and an empty entry for each shared change."""


def group_obstacle(device: PciDevice) -> str | None:
    busy = [mate for mate in device.group_mates() if mate.driver not in HARMLESS_DRIVERS]
    names = ", ".join(f"{mate.address} ({mate.driver})" for mate in busy[:3])
    return f"shares its IOMMU group with {names}" if busy else None


def plan_setup(device: PciDevice, *, iommu: bool) -> list[Change]:
    host, address = device.host, device.address
    device.check_is_nvme()
    if device.driver == VFIO_DRIVER:
        return []
    disk = spare_disk(device)
    if obstacle := group_obstacle(device):
        raise StorageError(f"The drive {address} {obstacle}. Move it to another slot.")
    if iommu and not device.is_translated:
        raise StorageError(
            f"No IOMMU guards the drive {address}. Turn it on in the firmware and pass --boot, or "
            "pass --no-iommu to let the drive write anywhere in memory."
        )
    if not iommu and device.is_translated:
        raise StorageError(
            f"The IOMMU is on for the drive {address}. --io vfio works so: leave out --no-iommu. "
            "For gpu-nvme or BAR1, add --boot to turn it off."
        )

    def load() -> None:
        _note(host, MODULE, {})
        host.run("modprobe", VFIO_DRIVER)

    def allow() -> None:
        if not (host.root / NO_IOMMU_SWITCH).exists():
            raise StorageError(
                "This kernel was built without VFIO's no-IOMMU mode (CONFIG_VFIO_NOIOMMU), as "
                "Debian's are. Use the IOMMU or another kernel."
            )
        _note(host, SWITCH, {})
        host.write(host.root / NO_IOMMU_SWITCH, "Y")

    def bind() -> None:
        if spare_disk(device) != disk:
            raise StorageError("The drive changed while you were asked, so it was left alone.")
        present = [(name, value) for name, value in AWAKE if (device.path / name).exists()]
        _note(host, address, {name: text(device.path / name) for name, _ in present})
        for name, value in present:
            host.write(device.path / name, value)
        _rebind(device, VFIO_DRIVER)
        if device.driver != VFIO_DRIVER:
            raise StorageError(f"{VFIO_DRIVER} did not take the drive {address}. See dmesg.")

    changes = []
    if not _driver_folder(host).is_dir():
        changes.append(Change(f"Load the {VFIO_DRIVER} module", load))
    if not iommu and text(host.root / NO_IOMMU_SWITCH) != "Y":
        warning = "the drive can then write anywhere in memory, and the kernel is marked as tainted"
        changes.append(Change(f"Turn on VFIO's no-IOMMU mode: {warning}", allow))
    gone = f"{disk.volumes[0].node} disappears until 'restore' or a reboot"
    changes.append(Change(f"Keep {address} awake and move it to {VFIO_DRIVER}: {gone}", bind))
    return [Change(c.description, partial(_or_undo, device, c.make)) for c in changes]


def plan_restore(host: Host, address: str | None) -> list[Change]:
    """With no address: every drive that `setup` took, and the boot settings."""
    notes = _notes(host)
    taken = [name for name in notes if name not in (MODULE, SWITCH)]
    changes = []
    for name in [address] if address else taken:
        if name in notes and not PciDevice(host, name).path.is_dir():
            forget = partial(_note, host, name, None)
            changes.append(Change(f"Forget {name}, which is no longer on the bus", forget))
            continue
        device = host.device(name)
        device.check_is_nvme()
        if name in notes or device.driver != "nvme":
            _check_idle(device)
            changes.append(Change(f"Give {name} back to the nvme driver", partial(_return, device)))
    if address is None or set(taken) <= {address}:
        if SWITCH in notes:
            changes.append(Change("Turn off VFIO's no-IOMMU mode", partial(_forbid, host)))
        if MODULE in notes:
            unload = partial(_unload, host)
            changes.append(Change(f"Unload {VFIO_DRIVER}, unless others now use it", unload))
    return changes + ([] if address else boot.plan_unboot(host))


def handed_over(host: Host) -> list[PciDevice]:
    return [d for d in host.devices() if d.kind == NVME_CLASS and d.driver == VFIO_DRIVER]


def _or_undo(device: PciDevice, make: Callable[[], None]) -> None:
    """A set-up that fails leaves nothing half done."""
    try:
        make()
    except (StorageError, OSError):
        for change in plan_restore(device.host, device.address):
            change.make()
        raise


def _check_idle(device: PciDevice) -> None:
    """Unbinding would hang for as long as a program has the drive open."""
    if device.driver not in (None, "nvme", VFIO_DRIVER):
        raise StorageError(f"The drive {device.address} is on {device.driver}, so it is not ours.")
    if device.driver != VFIO_DRIVER:
        return
    try:
        os.close(os.open(group_file(device), os.O_RDWR))
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise StorageError(
                f"A program is using the drive {device.address}. End it, then restore again."
            ) from error


def _rebind(device: PciDevice, driver: str | None) -> None:
    """By address: binding by vendor would take every drive of the same make."""
    host = device.host
    host.write(device.path / "driver_override", driver or "")
    if device.driver == (driver or "nvme"):
        return
    if device.driver is not None:
        host.write(device.path / "driver/unbind", device.address)
    host.write(host.root / "sys/bus/pci/drivers_probe", device.address)


def _return(device: PciDevice) -> None:
    host = device.host
    _check_idle(device)
    _rebind(device, None)
    deadline = time.monotonic() + RETURN_SECONDS
    while not _is_back(device):
        if time.monotonic() > deadline:
            raise StorageError(
                f"The drive {device.address} did NOT come back to the nvme driver. Its data is "
                "untouched. See dmesg; powering off and on will bring it back."
            )
        time.sleep(0.05)
    for name, value in _notes(host).get(device.address, {}).items():
        host.write(device.path / name, value)
    _note(host, device.address, None)


def _is_back(device: PciDevice) -> bool:
    try:
        return inspect(device).volumes[0].node.exists()
    except StorageError:
        return False


def _forbid(host: Host) -> None:
    if (host.root / NO_IOMMU_SWITCH).exists():
        host.write(host.root / NO_IOMMU_SWITCH, "N")
    _note(host, SWITCH, None)


def _unload(host: Host) -> None:
    # Unloading would succeed even with devices bound, and take them from their owners.
    if _driver_folder(host).is_dir() and not any(_driver_folder(host).glob("*:*")):
        host.run("modprobe", "-r", VFIO_DRIVER)
    _note(host, MODULE, None)


def _driver_folder(host: Host) -> Path:
    return host.root / "sys/bus/pci/drivers" / VFIO_DRIVER


def _notes(host: Host) -> Notes:
    try:
        return dict(json.loads(text(host.root / NOTES) or "{}"))
    except (ValueError, TypeError):
        raise StorageError(
            f"{host.root / NOTES} is damaged. Delete it and restore each drive by its address."
        ) from None


def _note(host: Host, key: str, earlier: dict[str, str] | None) -> None:
    """None strikes the note out."""
    notes, path = _notes(host), host.root / NOTES
    if earlier is None:
        notes.pop(key, None)
    else:
        notes.setdefault(key, earlier)
    if not notes:
        path.unlink(missing_ok=True)
        return
    with atomic_write(path) as file:
        file.write(json.dumps(notes).encode())
