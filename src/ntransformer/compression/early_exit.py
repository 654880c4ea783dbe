"""Early exit: a token whose hidden state has settled goes straight on to the last layer."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Executor
from ntransformer.planning.losses import passable_layers
from ntransformer.program.ops import Attention, DeltaRule, Program
from ntransformer.program.rewrites import layers_of


def cosines(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float64]:
    """Of each row with its fellow."""

    def dot(x: NDArray[np.float32], y: NDArray[np.float32]) -> NDArray[np.float64]:
        return np.asarray((x * y).sum(axis=1, dtype=np.float64))

    return np.asarray(dot(a, b) / np.sqrt(np.maximum(dot(a, a) * dot(b, b), 1e-300)))


class EarlyExit:
    """A `Hook`. A row has settled once a layer's input and output reach the threshold's cosine.

    From then on each layer is given the settled state, and works out its keys and values or its
    recurrent states from that, so none has a hole. Rows settle one by one and are held there while
    the others go on, so a row's result does not depend on its batch. Work is saved only once all
    rows have settled.
    """

    def __init__(self, program: Program, threshold: float) -> None:
        passable = passable_layers(program)
        watched = layers_of(program)[-len(passable) - 2 :] if passable else []
        self._threshold = threshold
        self._inputs = {layer.ops.start: layer.input for layer in watched}
        self._optional = [
            range(
                1 + max(i for i in ops if isinstance(program.ops[i], Attention | DeltaRule)),
                ops.stop,
            )
            for ops in (layer.ops for layer in watched[1:-1])
        ]
        self.cuts = frozenset((*self._inputs, *(ops.start for ops in self._optional)))
        self._first, self._last = min(self._inputs, default=0), max(self._inputs, default=0)
        self._state = np.empty((0, 0), np.float32)
        self._settled = np.empty(0, bool)
        self.rows = self.layers_passed_over = 0
        """Running counts: their ratio is how many layers a token passes over on average."""

    def before(self, op: int, executor: Executor) -> Collection[int]:
        value = self._inputs.get(op)
        if value is None:
            return ()
        if op == self._first:
            self._state = executor.read(value)
            self._settled = np.zeros(len(self._state), bool)
            self.rows += len(self._state)
            return ()
        were_all_settled = self._settled.all()
        if not were_all_settled:
            state = executor.read(value)
            state[self._settled] = self._state[self._settled]
            settled = self._settled | (cosines(self._state, state) >= self._threshold)
            self._state = state
        if self._settled.any():
            executor.write(value, self._state)
        if not were_all_settled:
            self._settled = settled
        if op != self._last:
            self.layers_passed_over += int(self._settled.sum())
        if were_all_settled or not self._settled.all():
            return ()
        return frozenset(index for ops in self._optional if ops.start > op for index in ops)
