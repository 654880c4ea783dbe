"""An executor's recurrent states: the live slots, the journal and the checkpoints."""

import ctypes
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.cpu.library import C
from ntransformer.devices.cpu.pool import Pool
from ntransformer.program.batch import Capacity, Replay, Span
from ntransformer.program.memory import RecurrentLayout
from ntransformer.program.ops import Program
from ntransformer.program.states import History
from ntransformer.storage.memory import HostBuffer


class RecurrentStates:
    """`memory` is the workspace's part. A checkpoint takes up RAM only once it is written."""

    def __init__(
        self, pool: Pool, program: Program, capacity: Capacity, memory: NDArray[np.uint8]
    ) -> None:
        layout = RecurrentLayout.of(program)
        checkpoints = HostBuffer(layout.checkpoint_bytes(capacity))
        live_bytes = capacity.states * layout.slot_bytes
        self._pool = pool
        self._slots = [
            *memory[:live_bytes].reshape(capacity.states, layout.slot_bytes),
            *checkpoints.array.reshape(capacity.checkpoints, layout.slot_bytes),
        ]
        self._all = range(len(self._slots))
        self._live, self._checkpoints = self._all[: capacity.states], self._all[capacity.states :]
        self._journal = range(capacity.journal)

        replays = []
        offsets = zip(layout.in_slot, layout.in_journal_row, strict=True)
        for state, (in_slot, in_row) in zip(program.recurrents, offsets, strict=True):
            at = C.Recurrent(
                live=memory.ctypes.data + in_slot,
                checkpoints=checkpoints.address + in_slot,
                journal=memory.ctypes.data + live_bytes + in_row,
                slot_values=layout.slot_bytes // 4,
                journal_values=layout.journal_row_bytes // 4,
            )
            if isinstance(state, History):
                history = C.History(state=at, width=state.width, length=state.length)
                replays.append(("replay_history", history))
            else:
                delta = C.DeltaState(state=at, heads=state.heads, head_size=state.head_size)
                replays.append(("replay_delta", delta))
        self._replays = pool.prepare(replays)
        self.arguments: list[ctypes.Structure] = [arguments for _, arguments in replays]
        """How the kernels find each of `Program.recurrents`."""

    def checkpoints_of(self, span: Span) -> list[int]:
        """The fields of the kernels' `Checkpoint`s, if all that the span names is in the pool."""
        if not self.arguments:
            return []
        _check("a span's slot", self._live, span.recurrent)
        if span.parents:
            last = span.journal + len(span.parents) - 1
            _check("a tree's journal row", self._journal, span.journal, last)
        fields, reached = [], span.start
        for length, slot in span.checkpoints:
            if span.parents or not reached < length <= span.end:
                raise ValueError("checkpoints must rise, within the new tokens of a chain")
            _check("a checkpoint", self._checkpoints, slot)
            fields += [length - 1 - span.start, slot - self._checkpoints.start]
            reached = length
        return fields

    def replay(self, paths: Sequence[Replay]) -> None:
        if not (self.arguments and paths):
            return
        described, rows = (C.Path * len(paths))(), array("i")
        for index, path in enumerate(paths):
            _check("a path's slot", self._live, path.slot)
            _check("a path's journal row", self._journal, *path.rows)
            described[index] = C.Path(slot=path.slot, rows=len(rows), count=len(path.rows))
            rows.extend(path.rows)
        step = C.Step(
            pool=self._pool.handle,
            paths=ctypes.addressof(described),
            path_count=len(paths),
            lists=rows.buffer_info()[0],
        )
        self._pool.run(step, self._replays)

    def copy(self, target: int, source: int | None) -> None:
        slot = self._slot("a slot", self._all, target)
        slot[:] = 0 if source is None else self._slot("a slot", self._all, source)

    def read(self, slot: int) -> bytes:
        return self._slot("a checkpoint", self._checkpoints, slot).tobytes()

    def write(self, slot: int, data: bytes) -> None:
        target = self._slot("a checkpoint", self._checkpoints, slot)
        if len(data) != len(target):
            raise ValueError(f"a checkpoint has {len(target)} bytes, not {len(data)}")
        target[:] = np.frombuffer(data, np.uint8)

    def _slot(self, what: str, allowed: range, slot: int) -> NDArray[np.uint8]:
        _check(what, allowed, slot)
        found: NDArray[np.uint8] = self._slots[slot]
        return found


def _check(what: str, allowed: range, *numbers: int) -> None:
    for number in numbers:
        if not allowed.start <= number < allowed.stop:
            raise ValueError(f"{what}, {number}, lies outside the pool's {allowed}")
