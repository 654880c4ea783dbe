"""Picks and sizes the kernels that read or write KV. The sizes mirror attention.cu."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ntransformer.devices.cuda.gpu import STRUCTS, Kernel, Launch, Traits
from ntransformer.devices.cuda.step import (
    NARROW_ROWS,
    TALL_DEPTH,
    TALL_ROWS,
    TILE_ROWS,
    WIDE_ROWS,
    Shape,
)
from ntransformer.devices.cuda.workspace import SPLIT_COUNTERS, SPLIT_QUERY_ROWS
from ntransformer.program.batch import Capacity
from ntransformer.program.frames import Place
from ntransformer.program.ops import Attention, Index, Program, StoreKv
from ntransformer.program.states import KvState

LEAST_RANGE = 256
"""Keys are not split more finely: merging ranges costs as much as attending to this many."""

WARP_HEAD_SIZE = 256
"""The widest head that one warp has the registers for."""

MOST_RANGES = 128
MERGED_AT_ONCE = STRUCTS.constants["MERGED_AT_ONCE"]

STAGE_KV, STAGING_BLOCKS = Kernel("stage_kv"), 256
"""Fewer would fill the link too, but leave half of it to the weights, which are not needed yet."""


class Tiling(NamedTuple):
    keys: int
    stages: int
    query_warps: int
    key_warps: int
    blocks: int
    """That a multiprocessor should have registers for."""
    column_warps: int = 1


def tiling(kv: KvState, tile_rows: int, int8: bool) -> Tiling:
    """The stages fit in a GeForce card's shared memory. Wide and tall tiles take as many keys at a
    time, so a prompt gets the same bits in either."""
    head_size = kv.head_size
    keys, warps = 64 if head_size <= 128 else 32, tile_rows // 16
    if head_size > WARP_HEAD_SIZE:
        return Tiling(32 // kv.sides, 2, max(warps, 2), 1, 1, column_warps=2)
    if tile_rows < WIDE_ROWS:
        # Warps that are left with no rows still help to fetch, and to merge.
        warps = max(warps, 64 // keys)
        return Tiling(keys, 2, warps, 4 // warps, 3 if int8 and head_size <= 128 else 2)
    if head_size <= 64:
        return Tiling(keys, 2, warps, 1, 16 // warps)
    return Tiling(keys, 2, warps, 1, 8 // warps)


def widest_group(program: Program) -> int:
    """Of query heads that share a KV head. Tiles are cut for it."""
    attentions = (op for op in program.every_op if isinstance(op, Attention | StoreKv))
    return max(map(_group, attentions), default=1)


def takes_tall_tiles(program: Program) -> bool:
    return all(state.head_size <= WARP_HEAD_SIZE for state in program.states)


def _group(op: Attention | StoreKv) -> int:
    """All heads share a latent, and they are taken so many at a time as fit in a narrow tile."""
    sharing = op.heads // op.kv.heads
    if op.kv.latent:
        return max(size for size in range(1, NARROW_ROWS + 1) if sharing % size == 0)
    return sharing


def kernels(op: Attention, capacity: Capacity) -> set[Kernel]:
    rows = (_own_rows(op, rows) for rows in TILE_ROWS if rows >= _group(op))
    is_tall = capacity.context > TALL_DEPTH and op.kv.head_size <= WARP_HEAD_SIZE
    rows = (each for each in rows if each < TALL_ROWS or is_tall)
    return {store_kernel(op, capacity), *(_attention_kernel(op, capacity, each) for each in rows)}


def launches(
    op: Attention | StoreKv | Index,
    shape: Shape,
    tile_tokens: int,
    arguments: bytes,
    capacity: Capacity,
    traits: Traits,
) -> Iterator[Launch]:
    if isinstance(op, Index):
        threads, room = (STRUCTS.constants[f"INDEX_{name}"] for name in ("THREADS", "ROOM"))
        shared = 4 * (op.heads * op.kv.head_size + 2 * room + threads // 16)
        tokens = shape.tiles * tile_tokens
        grid = (tokens, _index_ranges(op, shape.rows, tokens, capacity, traits), 1)
        yield Launch(index_kernel(op, capacity), grid, threads, shared, arguments)
        return
    # What attention stores in a stage never reaches its page.
    stores_itself = isinstance(op, Attention) and _stores(op, shape.tile_rows) and not shape.staged
    if isinstance(op, StoreKv) or (op.stores and not stores_itself):
        yield Launch(store_kernel(op, capacity), (shape.tiles, op.kv.heads, 1), 256, 0, arguments)
    if isinstance(op, StoreKv):
        return

    tiles, rows = shape.tiles * (tile_tokens if op.chosen else 1), _own_rows(op, shape.tile_rows)
    int8 = capacity.kv_type == "q8_0"
    groups = op.heads // _group(op) if op.kv.latent else op.kv.heads
    sizes, jobs = tiling(op.kv, rows, int8), tiles * groups
    seen = op.chosen.width if op.chosen else op.kv.window or capacity.context
    # Only decoding splits the keys. A prompt's bits then do not depend on how it is chunked.
    ranges = 1
    if shape.decoding and _splits(op.kv, rows):
        places = min(SPLIT_QUERY_ROWS // (16 * sizes.query_warps), SPLIT_COUNTERS) // jobs
        ranges = min(
            MOST_RANGES,
            sizes.blocks * traits.multiprocessors // jobs,
            places * MERGED_AT_ONCE // (MERGED_AT_ONCE + 1) - 1,
            -(-min(capacity.context, seen) // LEAST_RANGE),
        )
    grid, warps = (tiles, groups, max(1, ranges)), sizes.query_warps * sizes.key_warps
    shared, warps = _shared_bytes(op, rows, int8), warps * sizes.column_warps
    yield Launch(_attention_kernel(op, capacity, rows), grid, 32 * warps, shared, arguments)


def _index_ranges(op: Index, rows: int, tokens: int, capacity: Capacity, traits: Traits) -> int:
    """Enough to keep the card busy, if there is room for the scores of all `tokens` of the tiles.

    A score is the same bits wherever it is computed, so a prompt may be split too.
    """
    blocks = capacity.context // op.block
    if blocks <= op.kept or tokens * blocks > _split_scores(op):
        return 1
    return min(-(-traits.multiprocessors // rows), -(-blocks // STRUCTS.constants["INDEX_THREADS"]))


def _split_scores(op: Index) -> int:
    return SPLIT_QUERY_ROWS * op.kv.head_size


def _own_rows(op: Attention, tile_rows: int) -> int:
    """Tokens that each read other keys cannot share a tile."""
    return next(rows for rows in TILE_ROWS if rows >= _group(op)) if op.chosen else tile_rows


def _stores(op: Attention, tile_rows: int) -> bool:
    """Whether the kernel that attends stores the new keys too."""
    is_plain = op.stores and not (op.chosen or op.kv.latent)
    return tile_rows < WIDE_ROWS and is_plain and op.kv.head_size <= WARP_HEAD_SIZE


def _splits(kv: KvState, tile_rows: int) -> bool:
    """Whether shared memory holds the results of a tile, for merging."""
    return tile_rows < (TALL_ROWS if kv.head_size <= WARP_HEAD_SIZE else WIDE_ROWS)


def _shared_bytes(op: Attention, tile_rows: int, int8: bool) -> int:
    kv, sizes = op.kv, tiling(op.kv, tile_rows, int8)
    stride, rows = 2 * kv.head_size + 16, 16 * sizes.query_warps
    stages = sizes.stages * kv.head_size + stride if int8 else sizes.stages * stride
    stages *= kv.sides * sizes.keys
    queries, results = rows * stride, rows * sizes.key_warps * 4 * (kv.value_size + 4)
    if _stores(op, tile_rows):
        return max(stages + queries, results)
    parts = 4 * rows * sizes.keys * sizes.column_warps * (sizes.column_warps > 1)
    return max(stages + parts, queries, results * _splits(kv, tile_rows))


def reads_stages(op: Attention | StoreKv | Index, shape: Shape) -> bool:
    """A few rows that choose their keys want too little of a page for it to be copied."""
    if not shape.staged or isinstance(op, StoreKv):
        return False
    are_many = shape.tile_rows >= WIDE_ROWS and shape.rows > NARROW_ROWS
    return are_many or not (isinstance(op, Index) or op.chosen)


def stage(tables: int, place: Place, kv: KvState, kv_type: str) -> Launch:
    slot_bytes = kv.sides * kv.heads * kv.head_size * (1 if kv_type == "q8_0" else 2)
    arguments = STRUCTS.StageKv(
        tables=tables,
        part=place.part,
        in_frame=place.offset,
        pieces=place.nbytes // 16,
        slot_pieces=slot_bytes // 16,
    )
    threads = STRUCTS.constants["STAGE_KV_THREADS"]
    return Launch(STAGE_KV, (STAGING_BLOCKS, 1, 1), threads, 0, bytes(arguments))


def store_kernel(op: Attention | StoreKv | Index, capacity: Capacity) -> Kernel:
    int8 = int(capacity.kv_type == "q8_0")
    sizes = (("HEAD_SIZE", op.kv.head_size), ("ROTATED_PAIRS", op.angles.width // 2))
    return Kernel("store_kv", (*sizes, ("LATENT", op.kv.latent), ("KV_INT8", int8)))


def index_kernel(op: Index, capacity: Capacity) -> Kernel:
    sizes = (("HEADS", op.heads), ("BLOCK", op.block), ("KEPT", op.kept))
    room = ("SPLIT_SCORES", _split_scores(op))
    return Kernel("choose_blocks", (*store_kernel(op, capacity).defines, *sizes, room))


def _attention_kernel(op: Attention, capacity: Capacity, tile_rows: int) -> Kernel:
    sizes = tiling(op.kv, tile_rows, capacity.kv_type == "q8_0")
    store = store_kernel(op, capacity)
    defines = (
        ("GROUP", _group(op)),
        *zip(map(str.upper, Tiling._fields), sizes, strict=True),
        ("STORES", int(_stores(op, tile_rows))),
        ("SPARSE", int(op.chosen is not None)),
        ("SPLITS", int(_splits(op.kv, tile_rows))),
        ("LEAST_RANGE", LEAST_RANGE),
        ("GROWS", int(op.growth != 0)),
        ("WINDOW", op.kv.window or 0),
        ("EXTENT", op.extent),
    )
    return replace(store, name="attention", defines=store.defines + defines)
