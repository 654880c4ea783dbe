"""Finds a piece of VRAM in the GPU's BAR1, which is where another device can write to it.

No interface tells where that is, and a wrong address overwrites other memory. So each page is
stamped through CUDA and counts as found only when two different stamps have shown up in its place.
"""

import mmap
import re
import secrets
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ntransformer.errors import StorageError
from ntransformer.storage.nvme.bus import PAGE, Pages
from ntransformer.storage.nvme.pci import Host, PciDevice, text

STATIC_BAR1 = "RMForceStaticBar1=1"
WORDS = PAGE // 8
GPU_PAGE = (64 << 10) // PAGE
"""VRAM is contiguous over at least so many of our pages, so the search looks at one of them."""

SEARCH_STEP = 1024 * GPU_PAGE
PAGES_AT_ONCE = 2048
NUMBER_BITS = 24

Upload = Callable[[int, int, int], None]
"""Copies from the host to VRAM and waits: the target, the source and the byte count."""


def has_static_bar1(host: Host) -> bool:
    settings = text(host.root / "proc/driver/nvidia/params")
    return re.search(rf"{STATIC_BAR1}\b", settings, re.IGNORECASE) is not None


def open_bar1(gpu: PciDevice, vram: int, upload: Upload) -> "Bar1":
    window = gpu.bar(1)
    if len(window) < vram:
        raise StorageError(
            f"The GPU's BAR1 covers {len(window) >> 20:,} of its {vram >> 20:,} MiB. Turn on "
            "Resizable BAR in the firmware, or unset GPUNVME_GPU_BDF."
        )
    if not has_static_bar1(gpu.host):
        raise StorageError(
            f"NVIDIA's driver was not loaded with {STATIC_BAR1}. Unset GPUNVME_GPU_BDF, or run "
            "'ntransformer nvme setup --no-iommu --bar1 --boot'."
        )
    try:
        with (gpu.path / "resource1").open("rb") as file:
            mapping = mmap.mmap(file.fileno(), len(window), prot=mmap.PROT_READ)
    except OSError as error:
        raise StorageError(
            f"Cannot map the GPU's BAR1: {error.strerror}. Run as root, with Secure Boot off."
        ) from error
    return Bar1(np.frombuffer(mapping, np.uint64), window.start, upload)


class Bar1:
    """`words` is the window, which a drive finds at `start`."""

    def __init__(self, words: NDArray[np.uint64], start: int, upload: Upload) -> None:
        self._firsts, self._start, self._upload = words[::WORDS], start, upload
        self._ours = 0

    def locate(self, address: int, nbytes: int) -> Pages:
        """Overwrites the memory."""
        count = nbytes // PAGE
        places = self._search(self._stamp(address, count), count)
        stamps = self._stamp(address, count) + np.arange(count, dtype=np.uint64)
        if (places < 0).any() or (self._firsts[places] != stamps).any():
            raise StorageError(
                "Not every page of the ring in VRAM could be found in the GPU's BAR1. "
                "Unset GPUNVME_GPU_BDF, to read through RAM."
            )
        self._ours = int(places[0])
        return places.astype(np.uint64) * np.uint64(PAGE) + np.uint64(self._start)

    def flush(self) -> None:
        """A completion reaches RAM by another way than its data, but no read overtakes a write."""
        self._firsts.item(self._ours)

    def close(self) -> None:
        """Drops the mapping, and leaves something for a late `flush` to read."""
        self._firsts = np.zeros(self._ours + 1, np.uint64)

    def _stamp(self, address: int, count: int) -> np.uint64:
        """Starts each page with the result plus its number."""
        base = (1 << 63 | secrets.randbits(63)) >> NUMBER_BITS << NUMBER_BITS
        pages = np.zeros((min(count, PAGES_AT_ONCE), WORDS), np.uint64)
        for first in range(0, count, len(pages)):
            pages[:, 0] = np.uint64(base + first) + np.arange(len(pages), dtype=np.uint64)
            nbytes = min(len(pages), count - first) * PAGE
            self._upload(address + first * PAGE, pages.ctypes.data, nbytes)
        return np.uint64(base)

    def _search(self, base: np.uint64, count: int) -> NDArray[np.int64]:
        places = np.full(count, -1, np.int64)
        for first in range(0, len(self._firsts), SEARCH_STEP):
            looked = np.arange(first, min(first + SEARCH_STEP, len(self._firsts)), GPU_PAGE)
            # The ring may start in the middle of a GPU's page, but then it covers that page's end.
            ends = np.minimum(looked + GPU_PAGE - 1, len(self._firsts) - 1)
            hit = (self._firsts[looked] - base < count) | (self._firsts[ends] - base < count)
            near = (looked[hit, None] + np.arange(GPU_PAGE)).ravel()
            near = near[near < len(self._firsts)]
            numbers = self._firsts[near] - base
            places[numbers[numbers < count]] = near[numbers < count]
            if (places >= 0).all():
                break
        return places
