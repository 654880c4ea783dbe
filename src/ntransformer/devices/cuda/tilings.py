"""Ways to split a matmul, and the shared memory of each, as its kernel lays that out."""

import ctypes
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from ntransformer.devices.cuda.gpu import STRUCTS
from ntransformer.formats import quant
from ntransformer.formats.quant import QuantType
from ntransformer.program.memory import align

NARROW_TOKENS = 8
"""Up to this many rows, a pass costs little more than reading its weights."""

NARROW_STEP_COLUMNS = STRUCTS.constants["NARROW_STEP_COLUMNS"]

CHUNK_BYTES = 1280
"""Of each row, the most that a warp copies in one step."""

MATVEC_PIPELINES = ((16, 4), (16, 2), (12, 2), (8, 2))
"""Warps and stages, from the deepest to the smallest."""

CODEBOOK_PIPELINES = ((16, 2, 32), (16, 2, 16), (16, 2, 1))
"""With copies of the table as well. Decoding bounds these types, and more stages only delay it."""

NARROW_PIPELINES = ((4, 3), (3, 3), (2, 3), (3, 2), (1, 4), (2, 2))
"""Tiles of 16 rows and stages, the quickest first."""

NARROW_CODEBOOK_PIPELINES = ((4, 3, 32), (4, 3, 16), (3, 3, 32), (3, 3, 16))
"""With copies of the table as well."""

NARROW_TILES_FOR_8 = 3
"""With more tiles, the sums of 8 tokens would not fit in registers."""

FLOAT_MATVEC_PAIRS = 4
FLOAT_MATMUL_ROWS, FLOAT_MATMUL_TOKENS = 128, 64
ROUTER_BLOCKS = 4

TABLE_WORDS: Mapping[QuantType, int] = MappingProxyType(
    {
        quant.IQ1_S: 2048,
        quant.IQ1_M: 2048,
        quant.IQ2_XXS: 256 + 128,
        quant.IQ2_XS: 512 + 128,
        quant.IQ2_S: 1024 + 256,
        quant.IQ3_XXS: 256 + 128,
        quant.IQ3_S: 512 + 256,
    }
)
OFFSETS: Mapping[QuantType, int] = MappingProxyType(
    {quant.Q4_1: 1, quant.Q5_1: 1, quant.Q4_K: 1, quant.Q5_K: 1, quant.Q2_K: 2}
)


@dataclass(frozen=True, slots=True)
class Tiling:
    row_warps: int
    token_warps: int
    row_tiles: int
    token_tiles: int
    stages: int
    blocks_per_sm: int
    teams: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.row_warps * self.row_tiles

    @property
    def tokens(self) -> int:
        return 16 * self.token_warps * self.token_tiles

    @property
    def warps(self) -> int:
        return self.row_warps * self.token_warps * self.teams


TILINGS = (
    Tiling(4, 1, 1, 8, stages=2, blocks_per_sm=3),
    Tiling(4, 1, 1, 4, stages=2, blocks_per_sm=4),
    Tiling(2, 1, 1, 2, stages=2, blocks_per_sm=2, teams=4),
    Tiling(2, 1, 1, 1, stages=3, blocks_per_sm=2, teams=4),
)
"""From the most efficient to the one that makes the most warps."""

EXPERT_TILINGS = (TILINGS[1], Tiling(4, 1, 1, 2, stages=2, blocks_per_sm=4))
"""Each expert's tokens fill whole tiles, so a small one wastes the least."""

BUSY_WARPS = 7
"""On each SM. With fewer, a less efficient tiling is the quicker."""


@dataclass(frozen=True, slots=True)
class NarrowTiling:
    tokens: int
    row_tiles: int
    stages: int
    table_copies: int

    @property
    def warps(self) -> int:
        """Four to multiply each tile, and four to copy."""
        return 4 * self.row_tiles + 4


def narrow_padding(tokens: int) -> int:
    """The tensor cores take tokens in twos, and powers of two need the fewest kernels."""
    return max(2, 1 << (tokens - 1).bit_length())


def narrow_tilings(types: Iterable[QuantType], tokens: int) -> list[NarrowTiling]:
    """The quickest first."""
    copied = NARROW_CODEBOOK_PIPELINES if any(type in TABLE_WORDS for type in types) else ()
    pipelines = [*copied, *((tiles, stages, 1) for tiles, stages in NARROW_PIPELINES)]
    padded = narrow_padding(tokens)
    found = (NarrowTiling(padded, *pipeline) for pipeline in pipelines)
    return [each for each in found if padded < 8 or each.row_tiles <= NARROW_TILES_FOR_8]


def matvec_pipelines(types: Iterable[QuantType]) -> list[tuple[int, int, int]]:
    """Warps, stages and copies of the table, the quickest first."""
    copied = CODEBOOK_PIPELINES if any(type in TABLE_WORDS for type in types) else ()
    return [*copied, *((warps, stages, 1) for warps, stages in MATVEC_PIPELINES)]


def matvec_shared(type: QuantType, columns: int, warps: int, stages: int, copies: int) -> int:
    warp_bytes = type.row_bytes(32 * 32)
    chunk = min(4, max(1, CHUNK_BYTES // warp_bytes)) * warp_bytes
    room = align(chunk + 16 - math.gcd(chunk, type.row_bytes(columns), 16), 16)
    room += 16 if type.block_bytes % 4 else 0
    squares, inputs = 4 * 32, align(40 * columns // 32, 16)
    return 4 * copies * TABLE_WORDS.get(type, 0) + squares + warps * stages * 2 * room + inputs


def narrow_shared(type: QuantType, columns: int, tiling: NarrowTiling) -> int:
    step = type.row_bytes(NARROW_STEP_COLUMNS)
    pieces = -(-(step + 16 - math.gcd(step, type.row_bytes(columns), 16)) // 16)
    stride = 16 * (pieces | (type.block_bytes % 16 > 0))
    gap = 128 if type.block_bytes % 4 else 0
    weights = gap + tiling.stages * (16 * tiling.row_tiles * stride + gap)
    inputs = tiling.stages * tiling.tokens * 4 * ctypes.sizeof(STRUCTS.StagedSlice)
    zeros, sums = 256, 256 * tiling.row_tiles * tiling.tokens
    return 4 * tiling.table_copies * TABLE_WORDS.get(type, 0) + zeros + sums + inputs + weights


def matmul_shared(type: QuantType, tiling: Tiling, word_aligned: bool) -> int:
    slice_bytes = type.row_bytes(max(128, type.block_size))
    slices = tiling.stages if type.block_size < 256 else tiling.stages // 2 + 1
    alignment = max(
        4 if word_aligned and slice_bytes % 4 == 0 else 1, math.gcd(type.block_bytes, 16)
    )
    stride = 16 * (-(-(slice_bytes + 16 - alignment) // 16) | 1)
    inputs = tiling.stages * tiling.tokens * (144 + 16 * OFFSETS.get(type, 0))
    gap = 128 if type.block_bytes % 4 else 0
    team = gap + slices * (tiling.rows * stride + gap) + inputs
    return 4 * TABLE_WORDS.get(type, 0) + tiling.teams * team
