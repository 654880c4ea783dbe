"""A tensor of a model file, described but not read."""

import math
from dataclasses import dataclass
from functools import cached_property

from ntransformer.formats.quant import QuantType


@dataclass(frozen=True)
class Tensor:
    """`shape` is in NumPy's order, so a matrix is (outputs, inputs) and its rows are contiguous."""

    name: str
    type: QuantType
    shape: tuple[int, ...]
    offset: int = 0
    """Of the first byte, from the start of its file."""
    shard: int = 0
    """Which of the model's files holds it."""

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @cached_property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.columns)

    @cached_property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes
