"""A PCI device in our own hands, through Linux's VFIO.

When the process ends, however it does, the kernel closes these files and stops the device's DMA.
"""

import errno
import fcntl
import mmap
import os
import platform
import struct
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ntransformer.errors import StorageError
from ntransformer.storage.nvme.bus import PAGE, Pages
from ntransformer.storage.nvme.pci import VFIO_DRIVER, PciDevice
from ntransformer.storage.nvme.physical import PinnedPages

# From linux/vfio.h.
SET_IOMMU, GROUP_GET_STATUS, GROUP_SET_CONTAINER = 0x3B66, 0x3B67, 0x3B68
GROUP_GET_DEVICE_FD, DEVICE_GET_REGION_INFO = 0x3B6A, 0x3B6C
IOMMU_MAP_DMA, IOMMU_UNMAP_DMA = 0x3B71, 0x3B72
TYPE1V2_IOMMU, NO_IOMMU = 3, 8
GROUP_IS_VIABLE, READ_AND_WRITE = 1, 3
BAR0_REGION, CONFIG_REGION = 0, 7

COMMAND_REGISTER = 4
MEMORY_SPACE, BUS_MASTER, NO_INTERRUPTS = 1 << 1, 1 << 2, 1 << 10
MOST_REGISTER_BYTES = 1 << 20
FIRST_ADDRESS = 1 << 32
"""Above the range that x86 keeps for interrupts."""


def group_file(device: PciDevice) -> Path:
    return device.host.root / f"dev/vfio/{'' if device.is_translated else 'noiommu-'}{device.group}"


def open_bus(device: PciDevice) -> "VfioBus":
    device.check_is_nvme()
    if device.driver != VFIO_DRIVER:
        raise StorageError(
            f"The drive {device.address} has not been handed over (its driver is "
            f"{device.driver or 'none'}). Run: sudo ntransformer nvme setup {device.address}"
        )
    # Python has no memory barrier, and only x86 keeps a doorbell behind its command without one.
    if platform.machine() != "x86_64":
        raise StorageError("Raw drives can be read only on x86-64. Use --io direct.")
    try:
        return VfioBus(device)
    except OSError as error:
        remedy = {
            errno.EBUSY: "Another program has it open; end that first.",
            errno.EACCES: "Run as root.",
            errno.EPERM: "Run as root. If you did, dmesg names the obstacle, such as Secure Boot.",
        }.get(error.errno or 0, "See the kernel's log (dmesg).")
        raise StorageError(
            f"Cannot open the drive {device.address}: {error.strerror}. {remedy}"
        ) from error


def _map_by_address(device: PciDevice) -> mmap.mmap:
    """BAR0 through sysfs, for registers that a GPU may be given.

    NVIDIA's driver, as commonly patched, takes a mapping's offset for its physical address. That
    holds for this mapping. With VFIO's, the GPU would ring its doorbells in somebody's RAM.
    """
    with (device.path / "resource0").open("r+b") as file:
        return mmap.mmap(file.fileno(), min(len(device.bar(0)), MOST_REGISTER_BYTES))


class VfioBus:
    is_mmio = True

    def __init__(self, device: PciDevice) -> None:
        self.name, self.is_translated = device.address, device.is_translated
        self._mapped: dict[int, tuple[int, int]] = {}
        self._next_address = FIRST_ADDRESS
        with ExitStack() as cleanup:

            def kept(descriptor: int) -> int:
                cleanup.callback(os.close, descriptor)
                return descriptor

            self._pinned = None if self.is_translated else PinnedPages()
            if self._pinned is not None:
                cleanup.callback(self._pinned.close)
            # First, since VFIO may claim the registers for itself once the device is open.
            bar = None if self.is_translated else cleanup.enter_context(_map_by_address(device))
            self._container = kept(os.open(device.host.root / "dev/vfio/vfio", os.O_RDWR))
            group = kept(os.open(group_file(device), os.O_RDWR))
            status = fcntl.ioctl(group, GROUP_GET_STATUS, struct.pack("2I", 8, 0))
            if not struct.unpack("2I", status)[1] & GROUP_IS_VIABLE:
                raise StorageError(
                    f"The drive {self.name} shares its IOMMU group with a device that is in use. "
                    "Move it to another slot."
                )
            fcntl.ioctl(group, GROUP_SET_CONTAINER, struct.pack("i", self._container))
            fcntl.ioctl(self._container, SET_IOMMU, NO_IOMMU if self._pinned else TYPE1V2_IOMMU)
            name = bytearray(self.name.encode() + b"\0")
            self._device = kept(fcntl.ioctl(group, GROUP_GET_DEVICE_FD, name))
            self._config = self._region(CONFIG_REGION)[1]
            self.allow_dma(False)
            cleanup.callback(self.allow_dma, False)
            if bar is None:
                size, offset = self._region(BAR0_REGION)
                bar = mmap.mmap(self._device, min(size, MOST_REGISTER_BYTES), offset=offset)
                cleanup.enter_context(bar)
            self.registers = cleanup.enter_context(memoryview(bar).cast("I"))
            self._cleanup = cleanup.pop_all()

    def map(self, address: int, nbytes: int) -> Pages:
        if self._pinned is not None:
            return self._pinned.pin(address, nbytes)
        first = self._next_address
        request = struct.pack("2I3Q", 32, READ_AND_WRITE, address, first, nbytes)
        try:
            fcntl.ioctl(self._container, IOMMU_MAP_DMA, request)
        except OSError as error:
            raise StorageError(
                f"Cannot lock {nbytes / 2**20:,.0f} MiB for the drive to write to: "
                f"{error.strerror}. Raise 'ulimit -l', or run as root."
            ) from error
        # The gap makes a transfer that runs over the end fault.
        self._next_address += nbytes + PAGE
        self._mapped[address] = (first, nbytes)
        return np.arange(first, first + nbytes, PAGE, dtype=np.uint64)

    def unmap(self, address: int) -> None:
        if self._pinned is not None:
            self._pinned.unpin(address)
        else:
            request = struct.pack("2I2Q", 24, 0, *self._mapped.pop(address))
            fcntl.ioctl(self._container, IOMMU_UNMAP_DMA, request)

    def allow_dma(self, allowed: bool) -> None:
        at = self._config + COMMAND_REGISTER
        (command,) = struct.unpack("<H", os.pread(self._device, 2, at))
        command = command & ~BUS_MASTER | MEMORY_SPACE | NO_INTERRUPTS | BUS_MASTER * allowed
        os.pwrite(self._device, struct.pack("<H", command), at)

    def close(self) -> None:
        self._cleanup.close()

    def _region(self, index: int) -> tuple[int, int]:
        """Its size, and its offset in the device's file."""
        request = struct.pack("4I2Q", 32, 0, index, 0, 0, 0)
        *_, size, offset = struct.unpack(
            "4I2Q", fcntl.ioctl(self._device, DEVICE_GET_REGION_INFO, request)
        )
        return size, offset
