"""Where a draft finds the text so far: in the model's own state, or in one that it keeps itself."""

from collections.abc import Iterator
from collections.abc import Sequence as Listing
from contextlib import contextmanager
from typing import Protocol

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.cache.state import SequenceState, StateMemory
from ntransformer.decoding.sequence import Sequence
from ntransformer.program.batch import Batch, Span, StepResult

SHORT_LAG = 2
"""Tokens that a draft model lacks after a round: the one drawn, and a leaf that it never ran."""

SINKS = 4
"""Attention leans on a text's first tokens, however far back they are."""


class Draft(StateMemory, Protocol):
    """A cheaper program with the model's vocabulary."""

    @property
    def shares_state(self) -> bool:
        """It reads the model's state, and verification overwrites what it writes."""

    def step(self, batch: Batch) -> StepResult: ...


class SharedStates:
    """For a draft head, or the model's own resident part. It is never behind."""

    root = 0
    """The root's number in the draft's tree."""

    def __init__(self, cache: SequenceCache) -> None:
        self.cache = cache

    def unread(self, sequences: list[Sequence]) -> int:
        return 0

    def catch_up(self, sequences: list[Sequence]) -> None:
        """Each of the model's passes has done so."""

    def of(self, sequence: Sequence) -> SequenceState:
        return sequence.state

    def start(self, states: list[SequenceState]) -> list[Span]:
        """Opens the trees, and gives the spans that end in their roots."""
        self.cache.open_trees([(state, self.cache.tree_rows // len(states)) for state in states])
        return [self.cache.branch(state, state.tokens[-1:], (-1,)) for state in states]

    def started(self, states: list[SequenceState]) -> None:
        """The roots stay tentative."""

    def keep(self, paths: Listing[tuple[SequenceState, list[int]]]) -> None:
        """The model has kept its own."""


class OwnStates:
    """For a draft model. It reads a text only once it is about to guess at it.

    Of one that is too long for it, it reads the first few tokens and the end.
    """

    root = -1

    def __init__(self, draft: Draft, context: int) -> None:
        self._draft, self.cache, own = draft, SequenceCache(draft), draft.capacity.context
        self._longest = own if own >= context else own - own // 16
        self._skipped: dict[Sequence, int] = {}
        self._states: dict[Sequence, SequenceState] = {}
        self._cached: dict[Sequence, int] = {}

    def unread(self, sequences: list[Sequence]) -> int:
        """The tokens that `catch_up` would have to run."""
        self._tidy()
        unread = 0
        for sequence in sequences:
            length = len((state := self.of(sequence)).tokens)
            if sequence not in self._cached:
                known = self.cache.cached(state.tokens, length - 1) if state.reusable else 0
                self._cached[sequence] = known
            unread += max(0, length - SHORT_LAG - (state.computed or self._cached[sequence]))
        return unread

    def catch_up(self, sequences: list[Sequence]) -> None:
        """One at a time, so that each can reuse what the others have read."""
        self._tidy()
        cache, rows = self.cache, self.cache.capacity.rows
        short = SHORT_LAG if SHORT_LAG * len(sequences) <= rows else 1
        for sequence in sequences:
            last = len((state := self.of(sequence)).tokens) - 1
            if not self._allocate(state, sequences) or last - state.computed < short:
                continue
            while state.computed < last:
                with self._bookkeeping():
                    span = cache.chain(state, min(state.computed + rows, last))
                self._draft.step(Batch((span,)))
                with self._bookkeeping():
                    cache.commit(state, span.end)

    def of(self, sequence: Sequence) -> SequenceState:
        text = sequence.tokens
        if sequence not in self._states:
            self._skipped[sequence] = skipped = self._to_skip(sequence)
            tokens = text[:SINKS] if skipped else text
            self._states[sequence] = SequenceState(tokens, sequence.request.reuse_prefix)
        state = self._states[sequence]
        if skipped := self._skipped[sequence]:
            del state.tokens[len(text) - skipped :]
            state.tokens += text[skipped + len(state.tokens) :]
        return state

    def start(self, states: list[SequenceState]) -> list[Span]:
        with self._bookkeeping():
            self.cache.open_trees([(each, self.cache.tree_rows // len(states)) for each in states])
            return [self.cache.chain(state, len(state.tokens)) for state in states]

    def started(self, states: list[SequenceState]) -> None:
        with self._bookkeeping():
            for state in states:
                self.cache.commit(state, len(state.tokens))

    def keep(self, paths: Listing[tuple[SequenceState, list[int]]]) -> None:
        with self._bookkeeping():
            self.cache.keep(paths)

    def _tidy(self) -> None:
        """A sequence that the model has let go of is let go of here too."""
        if self.cache.dirty:
            self.cache.reset()
        self.cache.roll_back()
        for sequence in list(self._states):
            if not sequence.state.is_held or self._to_skip(sequence) != self._skipped[sequence]:
                with self._bookkeeping():
                    self.cache.free(self._states[sequence])
                    self._cached.pop(sequence, None)
                    del self._states[sequence], self._skipped[sequence]

    def _to_skip(self, sequence: Sequence) -> int:
        """In long strides, so that a chat's next turn mostly finds what its last one has left."""
        stride = self._longest // 2
        return max(0, -(-(len(sequence.tokens) - self._longest) // stride)) * stride

    def _allocate(self, state: SequenceState, round: list[Sequence]) -> bool:
        cache = self.cache
        with self._bookkeeping():
            if state.computed >= len(state.tokens):  # The pass that it last guessed for failed.
                cache.free(state)
            if not state.is_held:
                cache.match(state, len(state.tokens) - 1)
            while not cache.reserve(state):
                idle = [s for key, s in self._states.items() if s.is_held and key not in round]
                if not idle:
                    cache.free(state)
                    return False
                cache.free(idle[0], will_resume=True)
        return True

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        self.cache.dirty = True
        yield
        self.cache.dirty = False
