"""An executor's page table: the address of each frame of each page."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.program.batch import PAGE_SIZE, Capacity, Span, pages_for
from ntransformer.program.frames import FrameLayout

Addresses = NDArray[np.int64]

STAGED = 1
"""Marks the address of a stage, which holds only the layer that is running."""


class Listed(NamedTuple):
    """The pages of a batch's spans, one span after the other."""

    pages: NDArray[np.int64]
    starts: list[int]


class PageTable:
    """Unless `Capacity.frames` is given, each page has frames in the workspace from the start."""

    def __init__(self, layout: FrameLayout, capacity: Capacity, base: int) -> None:
        self.layout, size = layout, max(1, layout.nbytes)
        self.own = range(base, base + layout.own_frames(capacity) * size, size)
        self.far = range(0)
        """Host memory that a GPU's frames may lie in."""
        pages = capacity.pages + capacity.idle_pages
        self.frames: Addresses = np.zeros((layout.parts, pages), np.int64)
        """0 where there is none. A frame's *key* is its index into this, flattened."""
        if capacity.frames is None:
            self.frames[:] = np.array(self.own, np.int64).reshape(pages, layout.parts).T
        self.staged: tuple[NDArray[np.int64], Addresses] | None = None
        """The keys of far frames that the pass will read, and a place near by for one layer."""
        self._spans: list[tuple[tuple[int, ...], int]] = []
        self._given: tuple[Span, ...] | None = None
        self._listed = Listed(np.zeros(0, np.int64), [0])
        self._addresses: tuple[Listed, Addresses] | None = None

    def set(self, keys: NDArray[np.int64], addresses: Addresses | int) -> None:
        self._addresses = None
        self.frames.put(keys, addresses)

    def listed(self, spans: tuple[Span, ...]) -> Listed:
        """The same object for as long as decoding stays within the same pages."""
        if spans is self._given:
            return self._listed
        self._given = None
        has_kv = len(self.frames) > 0
        asked = [(span.pages, pages_for(span.end) * has_kv) for span in spans]
        if asked != self._spans:
            starts = list(accumulate((count for _, count in asked), initial=0))
            pages = np.fromiter(chain.from_iterable(p[:count] for p, count in asked), np.int64)
            if len(pages) < starts[-1] or not self._holds(pages):
                raise ValueError("a span's pages lie outside the pool")
            self._spans = []
            self._listed, self._spans = Listed(pages, starts), asked
        self._given = spans
        return self._listed

    def addresses(self, listed: Listed) -> Addresses:
        """As [part][page]. A window's past has no frames, but kernels may still prefetch there."""
        if self._addresses is None or self._addresses[0] is not listed:
            found = self.frames.take(listed.pages, axis=1)
            found[found == 0] = self.own.start
            self._addresses = listed, found
        return self._addresses[1]

    def through_stages(self, spans: tuple[Span, ...]) -> tuple[Addresses, list[Addresses]]:
        """Where to read instead of `addresses`, and for each part what to copy: a frame's address
        plus its empty slots, and its stage."""
        assert self.staged is not None
        (keys, stages), frames, listed = self.staged, self.frames.copy(), self.listed(spans)
        unread, empty = np.zeros_like(listed.pages), np.full(frames.shape[1], PAGE_SIZE - 1)
        unread[np.array(listed.starts[1:]) - 1] = [-span.end % PAGE_SIZE for span in spans]
        np.minimum.at(empty, listed.pages, unread)
        parts, pages = np.divmod(keys, frames.shape[1])
        pairs = np.stack((frames.take(keys) + empty[pages], stages), axis=1)
        frames.put(keys, stages + STAGED)
        return frames.take(listed.pages, axis=1), [pairs[parts == n] for n in range(len(frames))]

    def slots(self, moves: Sequence[tuple[int, int]]) -> list[Addresses]:
        """For each part, the moves whose pages have it: a frame's address plus the slot in it."""
        pages, slots = np.divmod(np.array(moves, np.int64), PAGE_SIZE)
        if not self._holds(pages):
            raise ValueError("a slot lies outside the pool")
        return [(found + slots)[found.all(axis=1)] for found in self.frames[:, pages]]

    def pieces(self, page: int) -> Iterator[tuple[int, int]]:
        """The address and length of each run of the page's layers, in order. 0: it has no frame."""
        if not 0 <= page < self.frames.shape[1]:
            raise ValueError("a page lies outside the pool")
        frames, start, length = self.frames[:, page].tolist(), 0, 0
        for part, offset, nbytes in self.layout.places:
            address = frames[part] and frames[part] + offset
            if length and (not start or not offset or address != start + length):
                yield start, length
                length = 0
            start, length = start if length else address, length + nbytes
        if length:
            yield start, length

    def _holds(self, pages: NDArray[np.int64]) -> bool:
        """Unsigned, a negative number is too large."""
        return not np.count_nonzero(pages.view(np.uint64) >= self.frames.shape[1])
