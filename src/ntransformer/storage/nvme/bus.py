"""What the NVMe driver needs of the machine. `vfio.py` provides it; the tests simulate it."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

PAGE = 4096
Pages = NDArray[np.uint64]
"""The address at which the drive finds each page of a buffer."""


class Bus(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def registers(self) -> memoryview:
        """BAR0, as 32-bit words."""

    @property
    def is_translated(self) -> bool:
        """Whether an IOMMU confines the drive to what has been mapped."""

    @property
    def is_mmio(self) -> bool:
        """Whether the registers are a device's and not plain memory, which CUDA must be told."""

    def map(self, address: int, nbytes: int) -> Pages:
        """Pins whole pages and lets the drive reach them."""

    def unmap(self, address: int) -> None: ...

    def allow_dma(self, allowed: bool) -> None: ...

    def close(self) -> None: ...
