"""A piece of a checkpoint's tensor, rearranged as it is read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ntransformer.formats.convert.checkpoint import Stored

Order = range | NDArray[np.intp]
Values = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Part:
    """The source of a tensor, or of one expert's share of it."""

    stored: Stored
    rows: Order
    columns: Order | None = None
    transposed: bool = False
    """The stored rows are the result's columns, so the part is read whole."""
    change: Callable[[Values], Values] | None = None
    scales: Stored | None = None
    """If `stored` holds MXFP4 codes."""
    beside: Stored | None = None
    """More columns of the same rows."""

    def values(self, rows: slice) -> Values:
        values = _gather(self.stored.read, self.rows[slice(None) if self.transposed else rows])
        if self.beside:
            values = np.hstack([values, _gather(self.beside.read, self.rows[rows])])
        if self.columns is not None:
            values = values[:, self.columns]
        values = values.T[rows] if self.transposed else values
        with np.errstate(over="ignore"):
            return self.change(values) if self.change else values

    def blocks(self, rows: slice) -> NDArray[np.uint8]:
        """A checkpoint's byte holds two neighbours; GGUF's holds values i and i + 16."""
        assert self.scales
        pairs = _gather(self.stored.read_raw, self.rows[rows]).reshape(-1, 16)
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, 32)
        scales = _gather(self.scales.read_raw, self.rows[rows]).reshape(-1, 1)
        return np.hstack([scales, codes[:, :16] | codes[:, 16:] << 4])


def _gather(read: Callable[[range], np.ndarray], order: Order) -> np.ndarray:
    if isinstance(order, range):
        return read(range(order[0], order[-1] + 1))[:: order.step]
    first = int(order.min())
    return np.take(read(range(first, int(order.max()) + 1)), order - first, axis=0)
