"""Where an executor's recurrent states lie, and the launches that replay guesses into them."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from ntransformer.devices.cuda.checkpoints import Checkpoints
from ntransformer.devices.cuda.gpu import STRUCTS, Gpu, Kernel, Launch
from ntransformer.program.batch import Capacity, Replay
from ntransformer.program.memory import RecurrentLayout
from ntransformer.program.ops import Program
from ntransformer.program.states import History, RecurrentState

REPLAY = Kernel("replay")
REPLAY_THREADS, REPLAY_PATHS, REPLAY_ROWS = (
    STRUCTS.constants[f"REPLAY_{name}"] for name in ("THREADS", "PATHS", "ROWS")
)


class RecurrentStates:
    """The live slots start at `address`, and the journal follows them."""

    def __init__(self, gpu: Gpu, program: Program, capacity: Capacity, address: int) -> None:
        self.layout = layout = RecurrentLayout.of(program)
        self._slots, self._journal = address, address + capacity.states * layout.slot_bytes
        self._live = range(capacity.states)
        numbers = range(capacity.states, capacity.states + capacity.checkpoints)
        self.checkpoints = Checkpoints(gpu, numbers, layout.slot_bytes)
        self._replayed = [
            STRUCTS.ReplayedState(in_slot=in_slot, in_journal_row=in_row, **_sizes(state))
            for state, in_slot, in_row in zip(
                program.recurrents, layout.in_slot, layout.in_journal_row, strict=True
            )
        ]
        self._blocks = max((-(-s.threads // REPLAY_THREADS) for s in self._replayed), default=0)

    @property
    def table(self) -> bytes:
        """What `replay` needs in device memory."""
        return b"".join(self._replayed)

    def live(self, slot: int) -> int:
        return self._slots + slot * self.layout.slot_bytes

    def journal_row(self, row: int) -> int:
        return self._journal + row * self.layout.journal_row_bytes

    def addresses(self, slots: Collection[int]) -> dict[int, int]:
        """Of slots of either kind, for the work that is queued next."""
        pinned = self.checkpoints.on_device([slot for slot in slots if slot not in self._live])
        return {slot: pinned.get(slot) or self.live(slot) for slot in slots}

    def replay(self, paths: Sequence[Replay], table: int) -> Iterator[Launch]:
        for some in _launchfuls(paths) if self._replayed else ():
            firsts = accumulate((len(rows) for _, rows in some), initial=0)
            arguments = STRUCTS.Replay(
                states=table,
                slots=self._slots,
                journal=self._journal,
                slot_bytes=self.layout.slot_bytes,
                journal_row_bytes=self.layout.journal_row_bytes,
                paths=tuple(
                    STRUCTS.ReplayedPath(slot=slot, first=first, count=len(rows))
                    for (slot, rows), first in zip(some, firsts, strict=False)
                ),
                rows=tuple(row for _, rows in some for row in rows),
            )
            grid = (self._blocks, len(self._replayed), len(some))
            yield Launch(REPLAY, grid, REPLAY_THREADS, 0, bytes(arguments))


def _sizes(state: RecurrentState) -> dict[str, int]:
    if isinstance(state, History):
        return {"threads": state.width, "length": state.length}
    return {"threads": state.values // 16, "head_size": state.head_size}


def _launchfuls(paths: Sequence[Replay]) -> Iterator[list[Replay]]:
    """As many as one launch's arguments hold. Paths run side by side, so no two share a slot."""
    some: dict[int, Replay] = {}
    room = REPLAY_ROWS
    for slot, rows in paths:
        for first in range(0, len(rows), REPLAY_ROWS):
            piece = rows[first : first + REPLAY_ROWS]
            if slot in some or len(some) == REPLAY_PATHS or len(piece) > room:
                yield list(some.values())
                some, room = {}, REPLAY_ROWS
            some[slot], room = Replay(slot, piece), room - len(piece)
    if some:
        yield list(some.values())
