"""The machine's PCI devices, as sysfs shows them. Tests give a tree of their own as the root."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ntransformer.errors import StorageError

NVME_CLASS = 0x010802
VFIO_DRIVER = "vfio-pci"
NO_IOMMU_GROUP = "vfio-noiommu"
TOOL_FOLDERS = ("/usr/sbin", "/usr/bin", "/sbin", "/bin")


def text(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


class PciLink(NamedTuple):
    gigatransfers: float
    lanes: int

    @property
    def rate(self) -> float:
        """Bytes a second, before the packets' headers."""
        return self.gigatransfers * self.lanes * 1e9 / (10 if self.gigatransfers < 8 else 8.125)

    def __str__(self) -> str:
        return f"PCIe {int(self.gigatransfers).bit_length() - 1} x{self.lanes}"


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")

    def devices(self) -> list["PciDevice"]:
        paths = sorted(self.root.glob("sys/bus/pci/devices/*"))
        return [PciDevice(self, path.name) for path in paths]

    def device(self, address: str) -> "PciDevice":
        device = PciDevice(self, address)
        if not device.path.is_dir():
            raise StorageError(
                f"There is no PCI device at {address}. 'ntransformer nvme check' lists the drives."
            )
        return device

    def has_iommu(self) -> bool:
        return any(self.root.glob("sys/class/iommu/*"))

    def tool(self, name: str) -> Path | None:
        """Only from the system's own folders, since it may be run as root."""
        folders = os.pathsep.join(str(self.root / folder[1:]) for folder in TOOL_FOLDERS)
        found = shutil.which(name, path=folders)
        return Path(found) if found else None

    def run(self, name: str, *arguments: str) -> None:
        tool = self.tool(name)
        if tool is None:
            raise StorageError(f"{name} was not found. Install it and try again.")
        result = subprocess.run([tool, *arguments], capture_output=True, text=True, check=False)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
            raise StorageError(f"'{' '.join((name, *arguments))}' failed: {cause}")

    def write(self, path: Path, value: str) -> None:
        """Sets one of the kernel's attributes."""
        try:
            path.write_text(value + "\n")
        except OSError as error:
            raise StorageError(f"Writing {value!r} to {path} failed: {error.strerror}.") from error


@dataclass(frozen=True)
class PciDevice:
    host: Host
    address: str

    @property
    def path(self) -> Path:
        return self.host.root / "sys/bus/pci/devices" / self.address

    @property
    def kind(self) -> int:
        return int(text(self.path / "class") or "0", 16)

    @property
    def driver(self) -> str | None:
        return self._target("driver")

    @property
    def group(self) -> str | None:
        return self._target("iommu_group")

    @property
    def is_translated(self) -> bool:
        """Whether an IOMMU stands between it and memory."""
        return self.group is not None and text(self.path / "iommu_group/name") != NO_IOMMU_GROUP

    def group_mates(self) -> list["PciDevice"]:
        names = sorted(path.name for path in self.path.glob("iommu_group/devices/*"))
        return [PciDevice(self.host, name) for name in names if name != self.address]

    def bar(self, index: int) -> range:
        """The physical addresses of one of its windows."""
        lines = text(self.path / "resource").splitlines()
        start, end = (int(n, 16) for n in lines[index].split()[:2]) if lines else (0, 0)
        return range(start, end + 1 if end else start)

    def link(self) -> PciLink | None:
        """What it and its slot can both do: an idle link reports a lower speed than it has."""
        ends = (self.path, self.path.resolve().parent)
        speeds = [text(end / "max_link_speed").partition(" ")[0] for end in ends]
        known = [float(speed) for speed in speeds if speed[:1].isdigit()]
        lanes = text(self.path / "current_link_width")
        if not known or not lanes.isdigit() or not 0 < int(lanes) <= 32:
            return None
        return PciLink(min(known), int(lanes))

    def check_is_nvme(self) -> None:
        if self.kind != NVME_CLASS:
            raise StorageError(
                f"{self.address} is not an NVMe drive (its PCI class is {self.kind:06x}). "
                "'ntransformer nvme check' lists the drives."
            )

    def _target(self, name: str) -> str | None:
        link = self.path / name
        return link.readlink().name if link.is_symlink() else None
