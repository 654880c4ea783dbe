"""The states that keep only their latest value: in a slot while they run, else in checkpoints."""

from collections.abc import Sequence

from ntransformer.cache.checkpoints import (
    GENERATION_PROMPT,
    INTERVAL,
    Checkpoint,
    Checkpoints,
    Occasion,
    latest,
    mark,
)
from ntransformer.cache.paged import PagedStates, page_before
from ntransformer.cache.state import SequenceState, StateMemory
from ntransformer.program.batch import PAGE_SIZE, Replay

SLACK = 64
"""So few tokens cost less to compute again than a checkpoint does to keep."""


class RecurrentStates:
    """A checkpoint hangs on the page of its last token, and goes when that page is reused.

    One that ends in mid-page has that page to itself, so whoever starts from it takes a copy.
    """

    def __init__(self, memory: StateMemory, paged: PagedStates) -> None:
        capacity = memory.capacity
        self._memory, self._paged = memory, paged
        self._slots = list(reversed(range(capacity.states)))
        spare = range(capacity.states, capacity.states + capacity.checkpoints)
        self._checkpoints = Checkpoints(spare, self._evict)
        paged.on_eviction.append(self._checkpoints.forget)

    @property
    def is_full(self) -> bool:
        return not self._slots

    def along(self, tokens: list[int], pages: Sequence[int], limit: int) -> list[Checkpoint]:
        """Those of `tokens[:limit]`, whose known pages these are, from the shortest up."""

        def is_on_path(checkpoint: Checkpoint) -> bool:
            number = (checkpoint.length - 1) // PAGE_SIZE
            if checkpoint.length > limit or number > len(pages):
                return False
            own = tuple(tokens[number * PAGE_SIZE : checkpoint.length])
            page = self._paged.index.find(page_before(pages, number), own)
            return page == checkpoint.page and self._paged.resumes(
                (*pages[:number], checkpoint.page), checkpoint.length
            )

        return sorted(filter(is_on_path, self._checkpoints), key=lambda each: each.length)

    def match(self, state: SequenceState, pages: Sequence[int], limit: int) -> int:
        """How many tokens it can start after. Plans its checkpoints from there."""
        found = self.along(state.tokens, pages, limit)
        state.checkpoint = self._checkpoints.pinned = found[-1] if found else None
        start, end = found[-1].length if found else 0, len(state.tokens)
        state.due = {}
        if end - start > SLACK:
            turn = (end - GENERATION_PROMPT) // PAGE_SIZE * PAGE_SIZE
            if start + SLACK <= (fork := len(pages) * PAGE_SIZE) <= turn:
                state.due[fork] = Occasion.FORK
            state.due.setdefault(turn, Occasion.PROMPT)
        elif found and found[-1].occasion is not Occasion.FORK:
            mark(found[-1], Occasion.PROMPT)
        return start

    def allocate(self, state: SequenceState) -> None:
        """Gives a matched sequence a slot, and in it the states that it starts from."""
        state.slot, start = self._slots.pop(), state.checkpoint
        self._checkpoints.pinned = None
        passed = self.along(state.tokens, state.pages, state.computed) if start else []
        self._checkpoints.count_request(passed)
        if state.computed:
            self._memory.copy_state(state.slot, start.slot if start else None)
        if start is not None and (tail := start.length % PAGE_SIZE):
            self._paged.fork(state, start.page, tail)

    def expect(self, state: SequenceState, end: int) -> tuple[tuple[int, int], ...]:
        """The checkpoints that a chain to `end` is to write, as `Span` takes them."""
        start = state.computed
        if not state.reusable or (not state.due and start // INTERVAL == end // INTERVAL):
            return ()
        regular = range((start // INTERVAL + 1) * INTERVAL, end + 1, INTERVAL)
        occasions = dict.fromkeys(regular, Occasion.PASSING)
        occasions |= {n: state.due.pop(n) for n in list(state.due) if n <= end}
        wanted, parent = [], state.checkpoint
        for length in sorted(n for n in occasions if n > start):
            wanted.append(parent := Checkpoint(length, occasions[length], parent))
        # The latest first, in case there are slots for only some.
        for checkpoint in reversed(wanted):
            checkpoint.dropped = not self._checkpoints.allocate(checkpoint)
        state.unfiled = [each for each in wanted if not each.dropped]
        return tuple((each.length, each.slot) for each in state.unfiled)

    def replay(self, paths: Sequence[tuple[SequenceState, Sequence[int]]]) -> None:
        replays = []
        for state, nodes in paths:
            assert state.slot is not None
            rows, done = tuple(state.journal + node for node in nodes), 0
            for length, checkpoint in self.expect(state, state.computed + len(rows)):
                self._memory.replay([Replay(state.slot, rows[done : length - state.computed])])
                self._memory.copy_state(checkpoint, state.slot)
                done = length - state.computed
            if rows[done:]:
                replays.append(Replay(state.slot, rows[done:]))
        if replays:
            self._memory.replay(replays)

    def commit(self, state: SequenceState) -> None:
        """Once the pages are published."""
        for checkpoint in state.unfiled:
            page = state.pages[(checkpoint.length - 1) // PAGE_SIZE]
            state.checkpoint = self._checkpoints.file(checkpoint, page)
        state.unfiled = []

    def leave_checkpoint(self, state: SequenceState, slack: int) -> None:
        """At the very token that it has reached, unless the last is within `slack` and serves."""
        last = latest(state.checkpoint)
        if state.slot is None:
            return
        if state.computed - (last.length if last else 0) <= slack:
            if last is not None and last.occasion is Occasion.PASSING:
                mark(last, Occasion.REPLY)
            return
        new = Checkpoint(state.computed, Occasion.REPLY, last)
        if self._checkpoints.allocate(new):
            self._memory.copy_state(new.slot, state.slot)
            self._checkpoints.file(new, self._paged.publish(state, (new.length - 1) // PAGE_SIZE))

    def restore(self, state: SequenceState, data: bytes) -> None:
        """Makes a checkpoint of the states after its computed tokens, which fill their pages."""
        new = Checkpoint(state.computed, Occasion.FORK, None)
        if self._checkpoints.allocate(new):
            self._memory.write_state(new.slot, data)
            self._checkpoints.file(new, state.pages[-1])

    def free(self, state: SequenceState) -> None:
        for checkpoint in state.unfiled:
            self._checkpoints.drop(checkpoint)
        if state.slot is not None:
            self._slots.append(state.slot)

    def _evict(self, checkpoint: Checkpoint) -> None:
        self._paged.announce(checkpoint.page)
        if checkpoint.length % PAGE_SIZE:
            self._paged.discard(checkpoint.page)
