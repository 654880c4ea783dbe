"""A made-up sysfs in a folder, which answers writes as the kernel would and runs no program."""

import shutil
from dataclasses import dataclass, field

from ntransformer.errors import StorageError
from ntransformer.storage.nvme.handover import NO_IOMMU_SWITCH
from ntransformer.storage.nvme.pci import Host

SPARE, BOOT, GPU = "0000:01:00.0", "0000:02:00.0", "0000:0a:00.0"


@dataclass(frozen=True)
class FakeHost(Host):
    broken: set = field(default_factory=set)
    """Programs that fail, drivers that take no device, and "no-iommu" for a kernel without it."""
    ran: list = field(default_factory=list)

    def put(self, name, contents=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(contents + "\n")

    def link(self, name, target):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).unlink(missing_ok=True)
        (self.root / name).symlink_to(self.root / target)

    def snapshot(self):
        paths = (path for path in self.root.rglob("*") if path.is_symlink() or path.is_file())
        return {p: p.readlink() if p.is_symlink() else p.read_text() for p in paths}

    def add_device(self, address, kind, driver, group=None, vendor="0x144d"):
        folder = f"sys/bus/pci/devices/{address}"
        attributes = {"class": kind, "vendor": vendor, "driver_override": "", "d3cold_allowed": "1"}
        attributes |= {"power/control": "auto", "max_link_speed": "8.0 GT/s PCIe"}
        for name, value in (attributes | {"current_link_width": "4"}).items():
            self.put(f"{folder}/{name}", value)
        self.link(f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")
        if group is not None:
            self.put("sys/class/iommu/dmar0")
            self.put(f"sys/kernel/iommu_groups/{group}/devices/{address}")
            self.link(f"{folder}/iommu_group", f"sys/kernel/iommu_groups/{group}")

    def add_drive(self, address, number, group, multipath=False):
        self.add_device(address, "0x010802", "nvme", group)
        controller, disk = f"sys/bus/pci/devices/{address}/nvme/nvme{number}", f"nvme{number}n1"
        self.put(f"{controller}/serial", f"SERIAL{number}  ")
        self.put(f"{controller}/model", "Fake SSD")
        self.put(f"{controller}/{f'nvme{number}c{number}n1' if multipath else disk}/hidden")
        facts = {"nsid": "1", "size": "2097152", "queue/logical_block_size": "512"}
        facts |= {"dev": f"259:{2 * number}", f"{disk}p1/dev": f"259:{2 * number + 1}"}
        for name, value in facts.items():
            self.put(f"sys/class/block/{disk}/{name}", value)
        self.put(f"dev/{disk}")
        self.put(f"dev/{disk}p1")

    def tool(self, name):
        return self.root / name if (self.root / "usr/sbin" / name).exists() else None

    def run(self, name, *arguments):
        self.ran.append(" ".join((name, *arguments)))
        if name == "update-grub":
            options = [path.read_text() for path in self.root.glob("etc/default/grub.d/*")]
            self.put("boot/grub/grub.cfg", "menu" + "".join(options))
        elif arguments[0] == "-r":
            shutil.rmtree(self.root / "sys/bus/pci/drivers/vfio-pci")
            shutil.rmtree(self.root / "sys/module", ignore_errors=True)
        else:
            (self.root / "sys/bus/pci/drivers/vfio-pci").mkdir(parents=True)
            if "no-iommu" not in self.broken:
                self.put(NO_IOMMU_SWITCH, "N")
        if name in self.broken:
            raise StorageError(f"'{name}' failed")

    def write(self, path, value):
        assert path.is_relative_to(self.root)
        if path.name == "unbind":
            (self.device(value).path / "driver").unlink()
        elif path.name == "drivers_probe":
            driver = (self.device(value).path / "driver_override").read_text().strip() or "nvme"
            if driver not in self.broken:
                self.link(f"sys/bus/pci/devices/{value}/driver", f"sys/bus/pci/drivers/{driver}")
        else:
            assert path.exists()
            super().write(path, value)


def gaming_pc(root, *, iommu=True, multipath=False):
    """Two drives of the same make, one of which it boots from, and a GPU."""
    host = FakeHost(root)
    host.add_drive(SPARE, 0, 10 if iommu else None, multipath)
    host.add_drive(BOOT, 1, 11 if iommu else None, multipath)
    host.add_device(GPU, "0x030000", "nvidia", 12 if iommu else None, vendor="0x10de")
    host.put(f"sys/bus/pci/devices/{GPU}/resource", "0x0 0x0 0x0\n0xe0000000 0xefffffff 0x0")
    host.put("proc/self/mountinfo", "22 1 259:3 / / rw shared:1 - ext4 /dev/root rw")
    host.put("proc/sys/kernel/osrelease", "6.17.0-14-generic")
    host.put("boot/grub/grub.cfg", "menu")
    host.put("usr/sbin/update-grub")
    return host
