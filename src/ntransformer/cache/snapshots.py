"""A prefix's state as bytes, on its way out of a cache or into one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ntransformer.cache.checkpoints import INTERVAL


class Snapshot(NamedTuple):
    """Read a part at a time, as it may be larger than the free memory."""

    pages: int
    checkpoints: Sequence[int]
    """Their lengths, rising, all in whole pages."""
    read_page: Callable[[int], bytes]
    """By its number."""
    read_checkpoint: Callable[[int], bytes]
    """By its length."""
    is_windowed: bool = False
    """Its pages have the windowed layers' KV only where one of its checkpoints needs it."""

    def inheriting(self, start: "Snapshot") -> "Snapshot":
        """With the regular checkpoints that only a snapshot of its start has."""
        if self.is_windowed:
            return self
        lacking = {n for n in start.checkpoints if n % INTERVAL == 0} - set(self.checkpoints)
        return self._replace(
            checkpoints=sorted({*self.checkpoints, *lacking}),
            read_checkpoint=lambda n: (start if n in lacking else self).read_checkpoint(n),
        )
