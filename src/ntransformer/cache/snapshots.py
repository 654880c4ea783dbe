"""A prefix's state as bytes, on its way out of a cache or into one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Snapshot(NamedTuple):
    """Read a part at a time, as it may be larger than the free memory."""

    pages: int
    checkpoints: Sequence[int]
    """Their lengths, rising, all in whole pages."""
    read_page: Callable[[int], bytes]
    """By its number."""
    read_checkpoint: Callable[[int], bytes]
    """By its length."""
