"""Turns rows of any supported type into a type with fewer bits, on the pool."""

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.cpu.library import C, supported_isas
from ntransformer.devices.cpu.pool import Pool
from ntransformer.formats.quant import Q2_K, Q3_K, Q4_0, Q4_K, QuantType
from ntransformer.formats.tensor import Tensor

TARGETS = (Q4_K, Q3_K, Q2_K, Q4_0)

ROWS_PER_THREAD = 32
"""Rows pass through F32 this many at a time, which bounds the memory and keeps them in cache."""


class Quantizer:
    def __init__(self, threads: int, isa: str | None = None) -> None:
        self._pool = Pool(threads, isa or supported_isas()[-1])
        self._rows_at_once = threads * ROWS_PER_THREAD

    def quantize(
        self,
        source: Tensor,
        address: int,
        type: QuantType,
        importance: NDArray[np.float32] | None = None,
    ) -> NDArray[np.uint8]:
        """[rows, row bytes] of `type`. `source` is at `address`, with `READ_PAST_END` to spare.

        `importance` weighs each column's squared error: the mean square of what it multiplies.
        """
        rows, columns = source.rows, source.columns
        if type not in TARGETS or columns % max(32, type.block_size):
            raise ValueError(f"cannot make {type.name} of {columns} columns")
        costs = np.ones(columns, np.float32)
        if importance is not None:
            costs *= importance
        result = np.empty((rows, type.row_bytes(columns)), np.uint8)
        floats = np.empty((min(rows, self._rows_at_once), columns), np.float32)
        at = floats.ctypes.data
        # Looking up embeddings is just decoding rows, so that kernel serves for every source type.
        decode = C.Embed(
            dst=at, stride=source.row_bytes, type=source.type.code, width=columns, scale=1
        )
        encode = C.Requantize(
            src=at,
            importance=costs.ctypes.data,
            row_bytes=result.shape[1],
            type=type.code,
            columns=columns,
        )
        calls = self._pool.prepare([("embed", decode), ("requantize", encode)])
        step = C.Step(pool=self._pool.handle)
        for first in range(0, rows, len(floats)):
            step.rows = encode.rows = min(len(floats), rows - first)
            step.embeddings = address + first * source.row_bytes
            encode.dst = result[first].ctypes.data
            self._pool.run(step, calls)
        return result

    def close(self) -> None:
        self._pool.close()
