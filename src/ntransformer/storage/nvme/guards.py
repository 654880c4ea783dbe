"""Whether a drive is spare. Only reads, and takes whatever it cannot make out as in use."""

import errno
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ntransformer.errors import StorageError
from ntransformer.storage.nvme.pci import VFIO_DRIVER, Host, PciDevice, text
from ntransformer.storage.nvme.raw_copy import Drive

SECTOR = 512
"""The unit of sizes in sysfs, whatever the drive's own."""

FSTAB_TAGS = ("UUID", "LABEL", "PARTUUID", "PARTLABEL")


@dataclass(frozen=True)
class Volume:
    """A namespace or a partition."""

    host: Host
    path: Path
    """In sysfs."""

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def node(self) -> Path:
        return self.host.root / "dev" / self.name

    @property
    def number(self) -> str:
        return text(self.path / "dev")

    def signature(self) -> str:
        """What it seems to hold, for people."""
        blkid = self.host.tool("blkid")
        try:
            with self.node.open("rb") as file:
                start = file.read(1 << 20)
        except OSError as error:
            return f"contents unknown ({error.strerror})"
        found = ["a GGUF model"] if start.startswith(b"GGUF") else []
        if blkid is not None:
            command = [str(blkid), "--probe", "--output", "export", str(self.node)]
            output = subprocess.run(command, capture_output=True, check=False).stdout
            tags = dict(re.findall(r"^(\w+)=(.*)$", output.decode(errors="replace"), re.MULTILINE))
            forms = (("PTTYPE", "{} partition table"), ("TYPE", "{}"), ("LABEL", "labelled {}"))
            found += [form.format(tags[tag]) for tag, form in forms if tag in tags]
        return ", ".join(found) or ("unrecognized data" if any(start) else "starts with zeros")


@dataclass(frozen=True)
class Disk:
    """An NVMe drive, as the kernel's own driver shows it."""

    device: PciDevice
    model: str
    drive: Drive
    volumes: tuple[Volume, ...]
    """The first is the namespace that models go to."""

    def uses(self) -> list[str]:
        return [f"{volume.name} {use}" for volume in self.volumes for use in _uses(volume)]


def inspect(device: PciDevice) -> Disk:
    device.check_is_nvme()
    host, address = device.host, device.address
    if device.driver != "nvme":
        state = "is handed over" if device.driver == VFIO_DRIVER else "is not on the nvme driver"
        raise StorageError(
            f"The drive {address} {state}, so its contents cannot be checked. "
            f"Run: sudo ntransformer nvme restore {address}"
        )
    controllers = list(device.path.glob("nvme/nvme*"))
    # With multipath a controller lists nvme0c1n1, a hidden path to the disk nvme0n1.
    names = {re.sub(r"c\d+n", "n", p.name) for c in controllers for p in c.glob("nvme*n[0-9]*")}
    folders = [host.root / "sys/class/block" / name for name in names]
    try:
        folders.sort(key=lambda folder: int(text(folder / "nsid")))
        block = int(text(folders[0] / "queue/logical_block_size"))
        blocks = int(text(folders[0] / "size")) * SECTOR // block
    except (ValueError, IndexError):
        raise _unresolved(address) from None
    paths = (path for f in folders for path in (f, *sorted(f.glob(f"{f.name}p*"))))
    volumes = tuple(Volume(host, path) for path in paths)
    drive = Drive(text(controllers[0] / "serial"), block, blocks)
    if not (drive.serial and all(v.number for v in volumes) and _rows(host, "proc/self/mountinfo")):
        raise _unresolved(address)
    return Disk(device, text(controllers[0] / "model"), drive, volumes)


def spare_disk(device: PciDevice) -> Disk:
    """Needs root, since only the kernel knows of users in other mount namespaces."""
    disk = inspect(device)
    if uses := disk.uses() or [use for volume in disk.volumes for use in _claims(volume)]:
        raise StorageError(
            f"The drive {device.address} is in use: {'; '.join(uses[:3])}. Nothing was changed. "
            "Choose a spare drive."
        )
    return disk


def _unresolved(address: str) -> StorageError:
    return StorageError(
        f"Cannot tell which disks the drive {address} holds, or whether they are in use, so it is "
        "left alone. Check that it appears in lsblk."
    )


def _rows(host: Host, name: str) -> list[list[str]]:
    lines = text(host.root / name).splitlines()
    return [line.split() for line in lines if line.strip() and not line.lstrip().startswith("#")]


def _uses(volume: Volume) -> Iterator[str]:
    host = volume.host

    def is_ours(source: str) -> bool:
        tag, _, value = source.partition("=")
        if tag in FSTAB_TAGS:
            source = f"/dev/disk/by-{tag.lower()}/" + value.strip('"')
        return source.startswith("/dev/") and (host.root / source[1:]).resolve().name == volume.name

    # Btrfs reports a number of its own, and the root may be called /dev/root, so both are tried.
    for row in _rows(host, "proc/self/mountinfo"):
        if row[2] == volume.number or is_ours(row[-2]):
            yield f"is mounted at {row[4]}"
    if any(is_ours(row[0]) for row in _rows(host, "proc/swaps")):
        yield "is swap"
    for holder in volume.path.glob("holders/*"):
        yield f"is held by {holder.name}"
    if any(host.root.glob(f"sys/fs/btrfs/*/devices/{volume.name}")):
        yield "is part of a btrfs file system"
    for backing in host.root.glob("sys/class/block/loop*/loop/backing_file"):
        if is_ours(text(backing)):
            yield f"is behind {backing.parents[1].name}"
    if any(is_ours(row[0]) for row in _rows(host, "etc/fstab")):
        yield "is listed in /etc/fstab"


def _claims(volume: Volume) -> Iterator[str]:
    """Finds what no list shows, such as a ZFS pool or a mount in a container."""
    try:
        os.close(os.open(volume.node, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        busy = error.errno == errno.EBUSY
        yield f"{volume.name} " + (
            "is claimed by the kernel or a program"
            if busy
            else f"cannot be checked ({error.strerror})"
        )
