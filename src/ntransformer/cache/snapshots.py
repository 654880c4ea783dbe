"""A prefix's state as bytes, on its way out of a cache or into one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ntransformer.cache.checkpoints import INTERVAL
from ntransformer.program.batch import PAGE_SIZE


class Snapshot(NamedTuple):
    """Read a part at a time, as it may be larger than the free memory."""

    pages: int
    checkpoints: Sequence[int]
    """Their lengths, rising, all in whole pages."""
    read_page: Callable[[int], bytes]
    """By its number."""
    read_checkpoint: Callable[[int], bytes]
    """By its length."""
    has_window: Callable[[int], bool] | None = None
    """Of a page, if the model has windows. Its checkpoints are then where a whole one is there."""

    def inheriting(self, start: "Snapshot") -> "Snapshot":
        """With the regular checkpoints, or the windows, that only a snapshot of its start has."""
        has_window, lengths = self.has_window, start.checkpoints
        if has_window is None:
            lengths = [n for n in lengths if n % INTERVAL == 0]
        elif not lengths:
            # Release 0.1.0 kept every window.
            lengths = [PAGE_SIZE * (1 + number) for number in range(start.pages)]
        lacking = set(lengths) - set(self.checkpoints)

        def read_page(number: int) -> bytes:
            is_ours = has_window is None or number >= start.pages or has_window(number)
            return (self if is_ours else start).read_page(number)

        def read_checkpoint(length: int) -> bytes:
            is_theirs = length in lacking and length in start.checkpoints
            return (start if is_theirs else self).read_checkpoint(length)

        return Snapshot(
            self.pages, sorted({*self.checkpoints, *lacking}), read_page, read_checkpoint
        )
