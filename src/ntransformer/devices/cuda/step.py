"""Describes a batch to the kernels, in the form of step.cuh.

Everything that a kernel is given the address of lies at an offset that depends on the `Shape`
alone, so a graph recorded for one batch serves every batch of that shape.
"""

from array import array
from collections.abc import Iterator, Sequence
from ctypes import sizeof
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.cuda.gpu import STRUCTS
from ntransformer.devices.cuda.states import RecurrentStates
from ntransformer.devices.cuda.walks import paths
from ntransformer.devices.pages import Addresses, PageTable
from ntransformer.program.batch import Batch, SamplingParams, Span
from ntransformer.program.memory import align

NARROW_ROWS, MIDDLE_ROWS, WIDE_ROWS, TALL_ROWS = TILE_ROWS = (16, 32, 64, 128)
"""Query rows in a tile of attention: tokens times the heads that share a KV head. Below the wide,
every sequence is a single tile. A tall one halves what a long prompt reads of the keys."""

TALL_DEPTH = 2048

_SMALLEST_FLOAT, _LARGEST_FLOAT = 1e-30, 1e30


class Shape(NamedTuple):
    rows: int = 0
    outputs: int = 0
    tiles: int = 0
    tile_rows: int = NARROW_ROWS
    decoding: bool = True
    """Every sequence is a tree, or fits in one narrow tile."""
    walks: int = 0
    """At least as many as the batch has."""
    imposed: int = 0
    """The numbers in the batch's `Routing.chosen`. The first row of `foreseen` follows them."""
    staged: bool = False
    """Some of its pages lie in RAM, and are copied to VRAM a layer at a time."""


@dataclass(frozen=True, slots=True)
class Sections:
    """Offsets in bytes."""

    tiles: int
    walks: int
    draws: int
    positions: int
    outputs: int
    routing: int
    embeddings: tuple[int, ...]
    """For each of `Program.tables`."""
    tables: int

    @classmethod
    def of(cls, shape: Shape, embedding_bytes: Sequence[int]) -> "Sections":
        walks = sizeof(STRUCTS.Tile) * shape.tiles
        draws = walks + sizeof(STRUCTS.Walk) * shape.walks
        positions = draws + sizeof(STRUCTS.SamplingParams) * shape.outputs
        outputs = positions + 4 * shape.rows
        routing = outputs + 4 * shape.outputs
        imposed = shape.imposed + shape.imposed // max(1, shape.rows)
        sizes = (align(shape.rows * nbytes, 16) for nbytes in embedding_bytes)
        *embeddings, tables = accumulate(sizes, initial=align(routing + 4 * imposed, 16))
        return cls(0, walks, draws, positions, outputs, routing, tuple(embeddings), tables)


class StepWriter:
    def __init__(
        self,
        buffer: memoryview,
        group: int,
        embedding_bytes: Sequence[int],
        states: RecurrentStates,
        pages: PageTable,
        tall_tiles: int,
    ) -> None:
        """Tiles are tall if there are at least so many, and keys enough for that to matter."""
        self._tall_tiles = tall_tiles
        self._buffer, self._group, self._states, self._pages = buffer, group, states, pages
        self._embedding_bytes = embedding_bytes
        self._columns = [slice(*ends) for ends in pairwise(accumulate(embedding_bytes, initial=0))]
        self._sections: dict[Shape, Sections] = {}

    def sections(self, shape: Shape) -> Sections:
        if (found := self._sections.get(shape)) is None:
            found = self._sections[shape] = Sections.of(shape, self._embedding_bytes)
        return found

    def write(self, batch: Batch, embeddings: NDArray[np.uint8]) -> tuple[Shape, int]:
        """Returns the batch's shape and the bytes written."""
        tile_rows, decoding = self._tiling(batch.spans)
        tile_tokens = tile_rows // self._group
        tiles: list[Any] = []
        positions: list[int] = []
        listed, staged = self._pages.listed(batch.spans), self._pages.staged is not None
        tables = [0] * (2 * self._pages.layout.parts) if staged else []
        for span, first_page in zip(batch.spans, listed.starts, strict=False):
            count, chain_length = len(span.tokens), span.chain_length
            for skip in range(0, count, tile_tokens):
                tile = STRUCTS.Tile(
                    first_token=len(positions) + skip,
                    tokens=min(tile_tokens, count - skip),
                    start=span.start + skip,
                    chain_length=chain_length,
                    tree_at=len(tables),
                    frames_at=first_page,
                    listed_pages=len(listed.pages),
                    number=skip // tile_tokens,
                )
                tiles.append(tile)
            if span.parents is not None:
                table, depths = _describe_tree(span.parents)
                tables += table
                positions += map(chain_length.__add__, depths[-count:])
            else:
                positions += range(span.start, span.start + count)

        walks = list(self._walks(batch.spans, tables)) if self._states.layout.slot_bytes else []
        if walks and decoding:
            # Two counts only, so that trees of one size share their graphs.
            most = len(tiles) if len(walks) <= len(tiles) else len(positions)
            walks += [STRUCTS.Walk()] * (most - len(walks))
        if tables:
            tables += [0] * (len(tables) % 2)
            for tile in tiles:
                tile.frames_at += len(tables) // 2
        frames = [self._pages.addresses(listed)]
        if staged:
            self._add_stages(batch.spans, frames, tables)
        imposed = foreseen = b""
        if routing := batch.routing:
            imposed, foreseen = routing.chosen.tobytes(), routing.foreseen[:, 0].tobytes()
        counts = (len(positions), len(batch.outputs), len(tiles))
        shape = Shape(*counts, tile_rows, decoding, len(walks), len(imposed) // 4, staged)
        at = self.sections(shape)
        numbers = array("I", [*positions, *batch.outputs])
        self._put(at.tiles, *tiles, *walks, *map(_draw, batch.draws), numbers, imposed, foreseen)
        for offset, columns in zip(at.embeddings, self._columns, strict=True):
            self._put(offset, embeddings[:, columns].tobytes())
        return shape, self._put(at.tables, array("I", tables), *frames)

    def _add_stages(
        self, spans: tuple[Span, ...], frames: list[Addresses], tables: list[int]
    ) -> None:
        """As stage_kv.cu reads them."""
        instead, copies = self._pages.through_stages(spans)
        frames.append(instead)
        for part, pairs in enumerate(copies):
            first = len(tables) + 2 * sum(each.size for each in frames)
            tables[2 * part : 2 * part + 2] = first, len(pairs)
            frames.append(pairs)

    def _put(self, offset: int, *parts: Any) -> int:
        data = b"".join(parts)
        self._buffer[offset : offset + len(data)] = data
        return offset + len(data)

    def _tiling(self, spans: Sequence[Span]) -> tuple[int, bool]:
        longest = NARROW_ROWS // self._group
        longer = [span for span in spans if len(span.tokens) > longest]
        if not longer:
            return NARROW_ROWS, True
        if any(span.parents is None for span in longer):
            deep = (len(span.tokens) for span in longer if span.start >= TALL_DEPTH)
            is_tall = sum(deep) * self._group >= self._tall_tiles * TALL_ROWS
            return TALL_ROWS if is_tall else WIDE_ROWS, False
        fits = all(len(span.tokens) * self._group <= MIDDLE_ROWS for span in longer)
        return MIDDLE_ROWS if fits else WIDE_ROWS, True

    def _walks(self, spans: Sequence[Span], tables: list[int]) -> Iterator[Any]:
        """Adds to the tables what the walks find there."""
        states, row = self._states, 0
        due = [slot for span in spans for _, slot in span.checkpoints]
        addresses = states.addresses(due) if due else {}
        for span in spans:
            slot, count = states.live(span.recurrent), len(span.tokens)
            if span.parents is None:
                yield STRUCTS.Walk(
                    source=slot if span.start else None,
                    target=slot,
                    length=count,
                    first_token=row,
                    nodes_at=-1,
                    checkpoints_at=len(tables),
                    checkpoints=len(span.checkpoints),
                )
                for length, checkpoint in span.checkpoints:
                    high, low = divmod(addresses[checkpoint], 1 << 32)
                    stop = STRUCTS.Checkpoint(length=length - span.start, low=low, high=high)
                    tables += array("I", bytes(stop))
            else:
                first_new = len(span.parents) - count
                for nodes, journaled, borrowed in paths(span.parents, first_new):
                    listed = nodes[-1] >= len(nodes)
                    yield STRUCTS.Walk(
                        source=slot,
                        journal=states.journal_row(span.journal),
                        length=len(nodes),
                        journaled=journaled,
                        borrowed=borrowed,
                        first_token=row - first_new,
                        nodes_at=len(tables) if listed else -1,
                    )
                    tables += nodes if listed else ()
            row += count


@lru_cache(256)
def _describe_tree(parents: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each node's interval and depth as the kernels read them, and the depths alone."""
    span = Span((), 0, (), parents)
    nodes = zip(span.intervals(), depths := span.depths(), strict=True)
    return tuple(n for interval, depth in nodes for n in (*interval, depth)), tuple(depths)


def _draw(draw: SamplingParams) -> Any:
    """Sets only what the kernel will read, since a large batch has hundreds."""
    filled = STRUCTS.SamplingParams()
    if draw.temperature > 0:
        filled.key, filled.temperature = draw.key, _in_range(draw.temperature)
        filled.top_k, filled.top_p, filled.min_p = min(draw.top_k, 1 << 30), draw.top_p, draw.min_p
    if count := len(draw.penalized):
        filled.penalty, filled.penalized_count = _in_range(draw.penalty), count
        filled.penalized[:count] = draw.penalized
    return filled


def _in_range(value: float) -> float:
    return min(max(value, _SMALLEST_FLOAT), _LARGEST_FLOAT)
