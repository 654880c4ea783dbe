"""Whether one more sequence makes a step better, given that its state takes memory from weights."""

from ntransformer.cache.state import SequenceState
from ntransformer.decoding.shares import Predict
from ntransformer.program.batch import PAGE_SIZE, Capacity, pages_for

LONG_TOKENS = 1024
"""The state of a shorter one costs less than its share of any pass."""

NOISE = 1.05


class Crowd:
    """The sequences that have a place in a step. One that is left out keeps its state."""

    def __init__(self, capacity: Capacity, predict: Predict) -> None:
        self._capacity, self._predict = capacity, predict
        self._states: list[SequenceState] = []
        self._listed = self._counted = 0
        self._pages = set[int]()

    def add(self, state: SequenceState) -> None:
        self._states.append(state)
        self._listed += len(state.pages)

    def admits(self, state: SequenceState) -> bool:
        """Unless the step would then give fewer tokens a second, so that turns are quicker."""
        capacity, count, pages = self._capacity, len(self._states), pages_for(len(state.tokens))
        if not count:
            return True
        if self._listed + pages > capacity.listed_pages:
            return False
        if len(state.tokens) < LONG_TOKENS or self._listed + pages <= (capacity.frames or 0):
            return True
        for each in self._states[self._counted :]:
            self._pages.update(each.pages)
        self._counted, before = count, len(self._pages)
        after = before + pages - len(self._pages.intersection(state.pages))
        return self._each(count + 1, after) <= NOISE * self._each(count, before)

    def _each(self, sequences: int, pages: int) -> float:
        return self._predict(sequences, pages * PAGE_SIZE // sequences, sequences) / sequences
