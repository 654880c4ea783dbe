"""Whether there is an NVIDIA driver at all, found out without the slow import of its bindings."""

import ctypes
from pathlib import Path

from ntransformer.errors import DeviceError

DRIVER_LIBRARY = "libcuda.so.1"
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"


class NoGpuError(DeviceError):
    """The machine has no NVIDIA GPU, as opposed to one that cannot be used."""


def check_driver(pci_devices: Path = Path("/sys/bus/pci/devices")) -> None:
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        if any(_is_nvidia_gpu(device) for device in pci_devices.glob("*")):
            raise DeviceError(
                "There is an NVIDIA GPU, but its driver (libcuda.so.1) is not installed or not "
                "visible here. Install it, or in Docker pass --gpus all."
            ) from None
        raise NoGpuError("No NVIDIA GPU was found. Use --device cpu.") from None


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    except OSError:
        return False
    return vendor.startswith(NVIDIA_VENDOR) and kind.startswith(DISPLAY_CLASS)
