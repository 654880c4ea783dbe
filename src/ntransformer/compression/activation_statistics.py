"""Watches passes to learn how much each layer, group and matrix column matters."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from ntransformer.compression.early_exit import cosines
from ntransformer.devices.base import Executor
from ntransformer.program.ops import Linear, Program, Value
from ntransformer.program.rewrites import layers_of, residual_stream


def measured_ops(program: Program) -> dict[int, Linear]:
    """By index. Only the layers', so that one calibration serves with or without a draft head."""
    indices = (index for group in program.groups if group.layer is not None for index in group.ops)
    return {index: op for index in indices if isinstance(op := program.ops[index], Linear)}


class ActivationStatistics:
    """A `Hook`. Its arrays are sums over `rows` tokens. `norms` has the norms' weights."""

    def __init__(self, program: Program, norms: Mapping[str, NDArray[np.float32]]) -> None:
        self._ops, self._norms = program.ops, norms
        self.cuts = range(1, len(program.ops))
        self._layers = [(layer.input, layer.output) for layer in layers_of(program)]
        groups = (group for group in program.groups if group.layer is not None)
        self._groups = [residual_stream(program, group) for group in groups]
        self._stream = {value for pair in self._groups for value in pair}
        self._held: dict[Value, NDArray[np.float32]] = {}
        self.rows = 0
        self.cosines = np.zeros(len(self._layers))
        """Between each layer's input and its output."""
        self.changes = np.zeros(len(self._groups))
        """The square of what each group adds, over that of the larger of its input and output."""
        self.squares = {i: np.zeros(op.src.width) for i, op in measured_ops(program).items()}
        """By op, of each value that its matrices multiply."""

    def before(self, op: int, executor: Executor) -> Collection[int]:
        if (written := self._ops[op - 1].dst) in self._stream:
            self._follow(written, executor.read(written))
        if op in self.squares and isinstance(linear := self._ops[op], Linear):
            squares = np.square(executor.read(linear.src))
            if norm := linear.norm:
                squares /= squares.mean(axis=1, keepdims=True) + norm.epsilon
                squares *= np.square(self._norms[norm.weight.name])
            self.squares[op] += squares.sum(axis=0, dtype=np.float64)
        return ()

    def _follow(self, value: Value, rows: NDArray[np.float32]) -> None:
        self._held[value] = rows
        if value == self._layers[0][0]:
            self.rows += len(rows)
        for index, (before, after) in enumerate(self._groups):
            if after == value:
                pair = (rows - self._held[before], rows, self._held[before])
                added, new, old = (np.square(x).sum(axis=1, dtype=np.float64) for x in pair)
                self.changes[index] += (added / np.maximum(np.maximum(new, old), 1e-300)).sum()
        for index, (before, after) in enumerate(self._layers):
            if after == value:
                self.cosines[index] += cosines(self._held[before], rows).sum()
                self._held = {value: rows}
