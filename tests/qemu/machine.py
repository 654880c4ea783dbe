"""Boots Debian's kernel under software emulation, with an IOMMU and emulated NVMe drives.

The guest sees this machine's files read-only, under an overlay in its own RAM, so it runs the same
Python and the same checkout. It has no network, and no device of this machine's.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TOOLS = CHECKOUT / ".tools/guest"
QEMU = "qemu-system-x86_64"
AT_BOOT = (
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "overlay",
    "nvme",
    "crc32c_generic",
    "ext4",
    "dm-mod",
)
ON_DEMAND = ("vfio_iommu_type1", "vfio-pci")
OUTSIDE_THE_IOMMU = "0000:81:00.0"

INIT = """#!/busybox sh
set -e
/busybox mkdir -p /bin /host /rw /root
/busybox --install -s /bin
for module in {at_boot}; do insmod /modules/$module.ko; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs none /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work none /root
mount -t proc none /root/proc
mount -t sysfs none /root/sys
mount -t devtmpfs none /root/dev
mount -t tmpfs none /root/run
modules=/root/usr/lib/modules/$(uname -r)
rm -rf $modules /root/etc/fstab /root/etc/modprobe.d
mkdir -p $modules /root/run/bin
for module in {on_demand}; do cp /modules/$module.ko $modules; done
cp /busybox /root/run/bin
ln -sf {tools}/kmod /root/usr/sbin/modprobe
ln -sf {tools}/kmod /root/usr/sbin/depmod
chroot /root /usr/sbin/depmod
stty -F /root/dev/ttyS1 raw -echo
export HOME=/run XDG_CACHE_HOME=/run/cache TMPDIR=/run OPENBLAS_NUM_THREADS=1
export PYTHONPATH={path}
exec chroot /root {python} -m tests.qemu.agent
"""


@dataclass(frozen=True)
class Drive:
    address: str
    serial: str
    block: int = 512
    mdts: int = 7
    bad_sector: int | None = None
    megabytes: int = 32

    def arguments(self, image):
        source = f"file.filename={image}"
        if self.bad_sector is not None:
            rule = image.with_suffix(".conf")
            rule.write_text(
                f'[inject-error]\nevent = "read_aio"\nerrno = "5"\nsector = "{self.bad_sector}"\n'
            )
            source = f"file.driver=blkdebug,file.config={rule},file.image.filename={image}"
        place = "bus=outside" if self.address == OUTSIDE_THE_IOMMU else "bus=pcie.0"
        return [
            *("-drive", f"id={self.serial},if=none,format=raw,cache=unsafe,{source}"),
            "-device",
            f"nvme,{place},addr={self.address[-4:]},drive={self.serial},serial={self.serial},"
            f"mdts={self.mdts},logical_block_size={self.block},physical_block_size={self.block}",
        ]


class Guest:
    """An attribute is a function of agent.py, which runs in the guest."""

    def __init__(self, folder, drives):
        self._folder = folder
        _write_initramfs(folder / "initramfs")
        command = [
            *(QEMU, "-nodefaults", "-display", "none", "-no-reboot", "-nic", "none"),
            *("-machine", "q35", "-accel", "tcg", "-cpu", "Nehalem", "-m", "1024"),
            # With interrupt remapping, the drive outside the IOMMU would get no interrupts.
            *("-device", "intel-iommu,intremap=off"),
            *("-device", "pxb-pcie,id=bypass,bus=pcie.0,addr=2,bus_nr=128,bypass_iommu=on"),
            *("-device", "pcie-root-port,id=outside,bus=bypass,chassis=1"),
            *("-fsdev", "local,id=host,path=/,readonly=on,security_model=none,multidevs=remap"),
            *("-device", "virtio-9p-pci,bus=pcie.0,addr=3,fsdev=host,mount_tag=host"),
            *("-kernel", TOOLS / "vmlinuz", "-initrd", folder / "initramfs"),
            "-append",
            "console=ttyS0 panic=-1 intel_iommu=on mitigations=off no_timer_check "
            "cryptomgr.notests vfio_iommu_type1.allow_unsafe_interrupts=1",
            *("-serial", f"file:{folder / 'console'}", "-serial", "stdio"),
        ]
        for drive in drives:
            command += drive.arguments(image(folder, drive))
        pipe = subprocess.PIPE
        self._qemu = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        try:
            self._receive()
        except BaseException:
            self.close()
            raise

    def __getattr__(self, function):
        def call(*arguments, **keywords):
            print(json.dumps([function, arguments, keywords], default=str), file=self._qemu.stdin)
            self._qemu.stdin.flush()
            return self._receive()

        return call

    def close(self):
        self._qemu.kill()
        self._qemu.communicate()

    def _receive(self):
        line = self._qemu.stdout.readline()
        assert line, f"The guest stopped:\n{(self._folder / 'console').read_text()[-4000:]}"
        result, failure = json.loads(line)
        assert failure is None, failure
        return result


def image(folder, drive):
    path = folder / f"{drive.serial}.img"
    if not path.exists():
        path.touch()
        os.truncate(path, drive.megabytes << 20)
    return path


def _with_dependencies(names, found):
    for name in names:
        (path,) = TOOLS.glob(f"modules/{re.sub('[-_]', '[-_]', name)}.ko")
        if path.stem not in found:
            needs = re.search(rb"\0depends=([^\0]*)", path.read_bytes())[1].decode()
            _with_dependencies(filter(None, needs.split(",")), found)
            found[path.stem] = path
    return found


def _write_initramfs(target):
    at_boot, on_demand = _with_dependencies(AT_BOOT, {}), _with_dependencies(ON_DEMAND, {})
    script = INIT.format(
        at_boot=" ".join(at_boot),
        on_demand=" ".join(on_demand),
        path=shlex.quote(f"{CHECKOUT / 'src'}:{CHECKOUT}"),
        tools=shlex.quote(str(TOOLS)),
        python=shlex.quote(sys.executable),
    )
    files = {"init": script.encode(), "busybox": (TOOLS / "busybox").read_bytes(), "modules": None}
    files |= {f"modules/{path.name}": path.read_bytes() for path in (at_boot | on_demand).values()}
    with target.open("wb") as archive:
        # The "new ASCII" format of cpio.
        for inode, (name, data) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
            mode = 0o040755 if data is None else 0o100755
            fields = (inode, mode, 0, 0, 1, 0, len(data or b""), 0, 0, 0, 0, len(name) + 1, 0)
            header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
            for part in (header.encode(), data or b""):
                archive.write(part + bytes(-len(part) % 4))
