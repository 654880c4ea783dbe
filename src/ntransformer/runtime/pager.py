"""Gives KV pages their frames, on the device or in RAM beside it, and moves them between the two.

The executor's page table is the truth. A frame is entered there only once its copy is complete, so
all else can be rebuilt from it after an interruption.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Executor, Link
from ntransformer.errors import DeviceError
from ntransformer.planning.growth import TRANSIT_FRAMES, stage_frames
from ntransformer.storage.memory import HostBuffer

Keys = NDArray[np.int64]
"""Of frames, as `PageTable` numbers them."""

PINNED_PIECE = 128 << 20


class Pager:
    def __init__(self, executor: Executor, link: Link | None, far_frames: int) -> None:
        self._executor, self._link, self.table = executor, link, executor.pages
        self._size = size = self.table.own.step
        self._buffer = HostBuffer(far_frames * size) if far_frames else None
        start = self._buffer.address if self._buffer else 0
        extra = range(start, start + far_frames * size)
        self.table.far = extra if link else range(0)
        self._far = self.table.far[::size]
        self._own = (self.table.own,) if link else (self.table.own, extra[::size])
        self._piece = max(1, PINNED_PIECE // size)
        self._wave = self._piece // 2
        self._pinned: list[int] = []
        self._touched = 0
        self.is_reachable = True
        """Whether kernels can read all far frames that have been used."""
        self._regions: Sequence[range] = self._own
        self._used = np.zeros(self.table.frames.size, np.int64)
        self._tick = 0
        self.moved_bytes, self._is_changing = 0, False
        self._rebuild()

    @property
    def in_use(self) -> int:
        if self._is_changing:
            self._rebuild()
        return self._near_frames - len(self._free) + self._touched - len(self._free_far)

    def lacking(self, keys: Keys) -> int:
        return int(np.count_nonzero(self.table.frames.take(keys) == 0))

    def discard(self, keys: Keys) -> None:
        with self._changing():
            addresses = self.table.frames.take(keys).tolist()
            self.table.set(keys, 0)
            for address in filter(None, addresses):
                (self._free_far if address in self.table.far else self._free).append(address)

    def hand_over(self, sources: Keys, targets: Keys) -> None:
        with self._changing():
            addresses = self.table.frames.take(sources)
            self.table.set(np.append(sources, targets), np.append(0 * addresses, addresses))
            self._used[targets] = self._used[sources]

    def stages_for(self, keys: Keys) -> int:
        """The frames that it takes to stage those that the device has no room for."""
        far = len(keys) - self._near_frames
        return min(stage_frames(self.table.layout, far), self._near_frames // 2) if far > 0 else 0

    def bring(self, keys: Keys, stages: int = 0) -> bool:
        """Gives each a frame, on the device as far as they fit. The longest unused make way.

        There must be room for them somewhere. `stages` frames are left over if RAM allows it.
        Returns whether kernels can read them all.
        """
        table, self._tick = self.table, self._tick + 1
        with self._changing():
            self._used[keys], table.staged = self._tick, None
            new, far = keys[table.frames.take(keys) == 0], self._far_among(keys)
            spare = len(self._far) - TRANSIT_FRAMES + self._near_frames - self._count() - len(new)
            stages = min(stages, max(0, spare))
            near = len(keys) - len(new) - len(far)
            coming = np.concatenate((new, far))[: max(0, self._near_frames - stages - near)]
            self._exchange(coming, self._oldest(len(coming) + stages - len(self._free)))
            if len(left := new[len(coming) :]):
                table.set(left, np.array([self._take_far() for _ in left]))
            far = self._far_among(keys)
            if stages:
                self._stage(far, self._free[-stages:])
        return self.is_reachable or not len(far)

    def pin_ahead(self, frames: int) -> None:
        """So that no pinning is needed to make room for so many more on the device."""
        if len(self._free) >= frames:
            return
        with self._changing():
            wanted = frames - len(self._free) + self._wave
            # What the system refuses may never be needed, so it is left as it is.
            while len(self._free_far) < wanted and self._pin_next():
                self._pin_more()

    def resize(self, regions: Sequence[range]) -> None:
        """To these frames of the device, beside the workspace's. There must be room for all."""
        table, regions = self.table, (*self._own, *regions)
        with self._changing():
            table.staged, count = None, sum(map(len, regions))
            self._exchange(self._used[:0], self._oldest(len(self._near()) - count))
            near, allowed = self._near(), np.concatenate([np.array(r, np.int64) for r in regions])
            outside = near[~np.isin(table.frames.take(near), allowed)]
            targets = np.setdiff1d(allowed, table.frames)[: len(outside)]
            for target, source in zip(targets, table.frames.take(outside), strict=True):
                self._executor.copy_frame(int(target), int(source))
            self._executor.fence().wait()
            table.set(outside, targets)
            self._regions = regions
        self._rebuild()

    def close(self) -> None:
        # An interruption may have left copies under way.
        if self._is_changing and self._link is not None:
            with suppress(DeviceError):
                for queue in (self._link, self._executor):
                    queue.fence().wait()
        while self._link is not None and self._pinned:
            self._link.unpin(self._pinned.pop())
        self._buffer = None

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self._is_changing:
            self._rebuild()
        self._is_changing = True
        yield
        self._is_changing = False

    def _rebuild(self) -> None:
        """Low addresses are taken first, so RAM that is not needed is never touched."""
        self._is_changing = True
        if self._link is not None:
            self._link.fence().wait()
        taken = set(self.table.frames[self.table.frames != 0].tolist())
        self._near_frames = sum(map(len, self._regions))
        self._free = [at for r in reversed(self._regions) for at in reversed(r) if at not in taken]
        self._free_far = [at for at in reversed(self._far[: self._touched]) if at not in taken]
        self._is_changing = False

    def _count(self) -> int:
        return self._near_frames - len(self._free) + self._touched - len(self._free_far)

    def _is_far(self, addresses: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (self.table.far.start <= addresses) & (addresses < self.table.far.stop)

    def _far_among(self, keys: Keys) -> Keys:
        in_use = self._touched > len(self._free_far)
        return keys[self._is_far(self.table.frames.take(keys))] if in_use else keys[:0]

    def _near(self) -> Keys:
        every = self.table.frames.ravel()
        return np.flatnonzero((every != 0) & ~self._is_far(every))

    def _oldest(self, count: int) -> Keys:
        """Of those on the device."""
        if count <= 0:
            return self._used[:0]
        near = self._near()
        return near[np.argsort(self._used[near], kind="stable")[:count]]

    def _exchange(self, coming: Keys, going: Keys) -> None:
        """In waves, as RAM may have only a frame to spare. New ones free none, so go last."""
        coming = coming[::-1]
        if len(going) and len(self._free_far) < self._wave:
            self._pin_more()
        while len(coming) or len(going):
            # Frames that arrivals leave are used before more are pinned, which takes far longer.
            if len(going) and not self._free_far and not (len(coming) and self._free):
                self._pin_more()
            # Each way has half of the free frames, so that the next wave can go both ways too.
            half = -(-(len(self._free) + len(self._free_far)) // 2)
            out = min(len(going), len(self._free_far), half)
            arriving = min(len(coming), len(self._free), half)
            assert out or arriving, "the cache holds more pages than there are frames"
            self._copy(coming[:arriving], going[:out])
            going, coming = going[out:], coming[arriving:]

    def _copy(self, coming: Keys, going: Keys) -> None:
        """The link's queue carries one copy at a time, so a kernel takes the other direction."""
        near, far = [self._free.pop() for _ in coming], [self._free_far.pop() for _ in going]
        left_far, left_near = (self.table.frames.take(keys).tolist() for keys in (coming, going))
        arrivals = [move for move in zip(near, left_far, strict=True) if move[1]]
        if (arrivals or far) and (link := self._link) is not None:
            link.wait_for(self._executor.fence())
            for target, source in arrivals:
                link.copy(target, source, self._size)
            for n, (target, source) in enumerate(zip(far, left_near, strict=True)):
                if n < len(arrivals) and self.is_reachable:
                    self._executor.copy_frame(target, source)
                else:
                    link.copy_back(target, source, self._size)
            for queue in (link, self._executor):
                queue.fence().wait()
            self.moved_bytes += (len(arrivals) + len(far)) * self._size
        self.table.set(np.append(coming, going), np.array(near + far))
        self._free += left_near
        self._free_far += filter(None, left_far)

    def _take_far(self) -> int:
        if not self._free_far:
            self._pin_more()
        return self._free_far.pop()

    def _pin_more(self) -> None:
        if piece := self._far[self._touched :][: self._piece]:
            self.is_reachable &= self._pin_next()
            self._touched += len(piece)
            self._free_far += reversed(piece)

    def _pin_next(self) -> bool:
        """Whether kernels can now read the first piece that has not been used."""
        piece = self._far[self._touched :][: self._piece]
        if not piece or (link := self._link) is None:
            return False
        if self._pinned[-1:] != [piece.start] and link.pin(piece.start, len(piece) * self._size):
            self._pinned.append(piece.start)
        return self._pinned[-1:] == [piece.start] and link.reaches(piece.start)

    def _stage(self, far: Keys, frames: list[int]) -> None:
        size = self.table.layout.layer_bytes
        places = np.add.outer(frames, np.arange(self._size // size) * size).ravel()[: len(far)]
        self.table.staged = far[: len(places)], places
