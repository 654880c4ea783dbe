"""Describes a batch to the kernels, in the form of step.cuh.

Everything that a kernel is given the address of lies at an offset that depends on the `Shape`
alone, so a graph recorded for one batch serves every batch of that shape.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.cuda.workspace import DRAW_WORDS, TILE_WORDS
from ntransformer.program.batch import PAGE_SIZE, Batch
from ntransformer.program.memory import align

NARROW_ROWS, WIDE_ROWS = 16, 64
"""Query rows in a tile of attention: tokens times the heads that share a KV head."""

_DRAW = struct.Struct("<Qfifffi")
_KEY_MASK = (1 << 64) - 1
_SMALLEST_FLOAT, _LARGEST_FLOAT = 1e-30, 1e30


class Shape(NamedTuple):
    rows: int
    outputs: int
    tiles: int
    narrow: bool
    """Every sequence fits in one narrow tile."""
    imposed: int = 0
    """The numbers in the batch's `Routing.chosen`."""


@dataclass(frozen=True, slots=True)
class Sections:
    """Offsets in bytes."""

    tiles: int
    positions: int
    outputs: int
    draws: int
    routing: int
    embeddings: int
    tables: int

    @classmethod
    def of(cls, shape: Shape, embedding_bytes: int) -> "Sections":
        positions = 4 * TILE_WORDS * shape.tiles
        outputs = positions + 4 * shape.rows
        draws = align(outputs + 4 * shape.outputs, 16)
        routing = draws + 4 * DRAW_WORDS * shape.outputs
        embeddings = align(routing + 4 * shape.imposed, 16)
        tables = align(embeddings + shape.rows * embedding_bytes, 16)
        return cls(0, positions, outputs, draws, routing, embeddings, tables)


class StepWriter:
    def __init__(self, buffer: memoryview, group: int, embedding_bytes: int) -> None:
        self._buffer, self._group, self._embedding_bytes = buffer, group, embedding_bytes
        self._sections: dict[Shape, Sections] = {}

    def sections(self, shape: Shape) -> Sections:
        if shape not in self._sections:
            self._sections[shape] = Sections.of(shape, self._embedding_bytes)
        return self._sections[shape]

    def write(self, batch: Batch, embeddings: NDArray[np.uint8]) -> tuple[Shape, int]:
        """Returns the batch's shape and the bytes written."""
        narrow = all(len(span.tokens) * self._group <= NARROW_ROWS for span in batch.spans)
        tile_tokens = (NARROW_ROWS if narrow else WIDE_ROWS) // self._group
        tiles: list[int] = []
        positions: list[int] = []
        tables: list[int] = []
        for span in batch.spans:
            pages_at, count = len(tables), len(span.tokens)
            tables += span.pages[: -(-span.end // PAGE_SIZE)]
            shared = (span.chain_length, pages_at, len(tables))
            if span.parents is not None:
                for interval, depth in zip(span.intervals(), span.depths(), strict=True):
                    tables += (*interval, depth)
            for skip in range(0, count, tile_tokens):
                tokens = min(tile_tokens, count - skip)
                tiles += (len(positions) + skip, tokens, span.start + skip, *shared)
                tiles += (0 if skip else count, span.recurrent)
            positions += span.positions()

        imposed = batch.routing.chosen.tobytes() if batch.routing else b""
        counts = (len(positions), len(batch.outputs), len(tiles) // TILE_WORDS)
        shape = Shape(*counts, narrow, len(imposed) // 4)
        at, buffer = self.sections(shape), self._buffer
        buffer[at.routing : at.routing + len(imposed)] = imposed
        _write_ints(buffer, at.tiles, [*tiles, *positions, *batch.outputs])
        for index, draw in enumerate(batch.draws):
            offset = at.draws + 4 * DRAW_WORDS * index
            _DRAW.pack_into(
                buffer,
                offset,
                draw.key & _KEY_MASK,
                _in_range(draw.temperature) if draw.temperature > 0 else 0,
                min(draw.top_k, 1 << 30),
                draw.top_p,
                draw.min_p,
                _in_range(draw.penalty),
                len(draw.penalized),
            )
            _write_ints(buffer, offset + _DRAW.size, [*draw.penalized])
        buffer[at.embeddings : at.embeddings + embeddings.nbytes] = embeddings.tobytes()
        _write_ints(buffer, at.tables, tables)
        return shape, at.tables + 4 * len(tables)


def _in_range(value: float) -> float:
    return min(max(value, _SMALLEST_FLOAT), _LARGEST_FLOAT)


def _write_ints(buffer: memoryview, offset: int, values: list[int]) -> None:
    struct.pack_into(f"<{len(values)}i", buffer, offset, *values)
