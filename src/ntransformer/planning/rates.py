"""How quick each of a machine's pipes is."""

import math
from dataclasses import dataclass

KERNEL_SECONDS = 3.7e-6
"""What a GPU kernel costs beyond its bytes, in starting and draining."""

MANY_ROWS = 16
"""The row count that `Rates.cpu_many` is measured at."""

NARROW_ROWS = 8
"""Up to here a GPU's kernels are bound by reading the weights."""

DECODING = 1.5
"""Beyond that, what reading and decoding them takes, as a multiple. The arithmetic adds to it."""


@dataclass(frozen=True, slots=True)
class Rates:
    """Bytes a second. A pipe that a placement does not use need not have been measured."""

    vram: float = math.inf
    link: float = math.inf
    disk: float = math.inf
    ram: float = math.inf
    """The cores only reading."""
    cpu: float = math.inf
    """Of weights multiplied by one row."""
    cpu_many: float = math.inf
    link_share: float = 1.0
    """What is left of `link` while the CPU multiplies too, as both read the same memory."""
    cpu_share: float = 1.0
    skew: float | None = None
    """Of the model's routers, once passes have shown it: see demand.py."""
    pinned: float = math.inf
    """The bytes of RAM that weights and pages may pin: see pinning.py."""
    unpinned: float = math.inf
    """The link's rate from other RAM."""
    reachable: float = math.inf
    """Of `pinned`, what kernels can read where it lies: all or none."""
    arithmetic: float = 6e13
    """Weights times rows that a GPU multiplies in a second. Until measured, a gaming card's."""

    def cpu_at(self, rows: float) -> float:
        extra = self.cpu_row_seconds * (rows - 1)
        return 1 / (1 / self.cpu + extra) if extra else self.cpu

    @property
    def cpu_row_seconds(self) -> float:
        """What each further row adds, for a byte of weights."""
        return max(0.0, 1 / self.cpu_many - 1 / self.cpu) / (MANY_ROWS - 1)

    def gpu_at(self, rows: float, weights_per_byte: float = 1.0) -> float:
        """Of weights multiplied by that many rows."""
        if rows <= NARROW_ROWS:
            return self.vram / (1 + 0.04 * (rows - 1))
        return 1 / (DECODING / self.vram + rows * weights_per_byte / self.arithmetic)
