"""Whether one more sequence makes a step better, given that its state takes memory from weights."""

import math

from ntransformer.cache.state import SequenceState
from ntransformer.decoding.shares import Predict
from ntransformer.program.batch import PAGE_SIZE, Capacity, pages_for

SLOWER, CROWDED = 1.1, 1.5
"""One is left out if a token would take this much longer than in the best smaller step, and the
step this much longer than if its state took nothing from the weights."""


class Crowd:
    """The sequences that have a place in a step. One that is left out keeps its state."""

    def __init__(self, capacity: Capacity, predict: Predict) -> None:
        self._capacity, self._predict = capacity, predict
        self._states: list[SequenceState] = []
        self._listed = self._counted = 0
        self._pages, self._best = set[int](), math.inf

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
        if capacity.frames is None or self._listed + pages <= capacity.frames:
            return True
        for each in self._states[self._counted :]:
            self._pages.update(each.pages)
        self._counted, before = count, len(self._pages)
        after = before + pages - len(self._pages.intersection(state.pages))
        self._best = min(self._best, self._seconds(count, before) / count)
        seconds = self._seconds(count + 1, after)
        return seconds <= max(
            SLOWER * self._best * (count + 1), CROWDED * self._seconds(count + 1, capacity.frames)
        )

    def _seconds(self, sequences: int, pages: int) -> float:
        return self._predict(sequences, pages * PAGE_SIZE // sequences, sequences)
