"""Turns rows of any supported type into a type with fewer bits, on the pool."""

import ctypes
from ctypes import c_int32, c_int64, c_void_p

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.cpu import library
from ntransformer.devices.cpu.pool import Pool
from ntransformer.formats.quant import Q2_K, Q3_K, Q4_0, Q4_K, QuantType
from ntransformer.formats.tensor import Tensor

TARGETS = (Q4_K, Q3_K, Q2_K, Q4_0)

ROWS_PER_THREAD = 32
"""Rows pass through F32 this many at a time, which bounds the memory and keeps them in cache."""


class _Requantize(ctypes.Structure):
    """As in kernels/requantize.c."""

    _fields_ = (
        *((name, c_void_p) for name in ("dst", "src", "importance")),
        ("row_bytes", c_int64),
        *((name, c_int32) for name in ("type", "rows", "columns")),
    )


class Quantizer:
    def __init__(self, threads: int, isa: str | None = None) -> None:
        self._pool = Pool(threads, isa or library.supported_isas()[-1])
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
        # Looking up embeddings is just decoding rows, so that kernel serves for every source type.
        decode = library.Embed(floats.ctypes.data, source.row_bytes, source.type.code, columns)
        encode = _Requantize(
            0, floats.ctypes.data, costs.ctypes.data, result.shape[1], type.code, 0, columns
        )
        calls = self._pool.prepare([("embed", decode), ("requantize", encode)])
        step = library.Step(pool=self._pool.handle)
        for first in range(0, rows, len(floats)):
            step.rows = encode.rows = min(len(floats), rows - first)
            step.embeddings = address + first * source.row_bytes
            encode.dst = result[first].ctypes.data
            self._pool.run(step, calls)
        return result

    def close(self) -> None:
        self._pool.close()
