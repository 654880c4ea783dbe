"""Picks and sizes the kernels of Attention and StoreKv. The sizes mirror attention.cu."""

from collections.abc import Iterator
from dataclasses import replace

from ntransformer.devices.cuda.gpu import STRUCTS, Kernel, Launch, Traits
from ntransformer.devices.cuda.step import TILE_ROWS, WIDE_ROWS, Shape
from ntransformer.devices.cuda.workspace import SPLIT_COUNTERS, SPLIT_QUERY_ROWS
from ntransformer.program.batch import Capacity
from ntransformer.program.frames import Place
from ntransformer.program.ops import Attention, StoreKv

LEAST_RANGE = 256
"""Keys are not split more finely: merging ranges costs as much as attending to this many."""

MOST_RANGES = 32
MOST_WARPS = 4

STAGE_KV, STAGING_BLOCKS = Kernel("stage_kv"), 64


def kernels(op: Attention, capacity: Capacity) -> set[Kernel]:
    rows = (rows for rows in TILE_ROWS if rows >= op.heads // op.kv.heads)
    return {store_kernel(op, capacity), *(_attention_kernel(op, capacity, each) for each in rows)}


def launches(
    op: Attention | StoreKv, shape: Shape, arguments: bytes, capacity: Capacity, traits: Traits
) -> Iterator[Launch]:
    if isinstance(op, StoreKv) or shape.tile_rows == WIDE_ROWS:
        yield Launch(store_kernel(op, capacity), (shape.tiles, op.kv.heads, 1), 256, 0, arguments)
    if isinstance(op, StoreKv):
        return

    kernel = _attention_kernel(op, capacity, shape.tile_rows)
    sizes = {name: int(value) for name, value in kernel.defines}
    warps, jobs = sizes["QUERY_WARPS"] * sizes["KEY_WARPS"], shape.tiles * op.kv.heads
    # Only decoding splits the keys. A prompt's bits then do not depend on how it is chunked.
    ranges = 1
    if shape.decoding and jobs <= SPLIT_COUNTERS:
        ranges = min(
            MOST_RANGES,
            2 * traits.multiprocessors // jobs,
            SPLIT_QUERY_ROWS // (jobs * shape.tile_rows),
            -(-capacity.context // LEAST_RANGE),
        )
    rows = sizes["STAGES"] * 2 * sizes["KEYS"] + 16 * sizes["QUERY_WARPS"]
    stages = rows * (2 * op.kv.head_size + 16)
    results = 16 * warps * 4 * (op.kv.head_size + 4)
    grid = (shape.tiles, op.kv.heads, max(1, ranges))
    yield Launch(kernel, grid, 32 * warps, max(stages, results), arguments)


def stage(tables: int, place: Place) -> Launch:
    arguments = STRUCTS.StageKv(
        tables=tables, part=place.part, in_frame=place.offset, pieces=place.nbytes // 16
    )
    threads = STRUCTS.constants["STAGE_KV_THREADS"]
    return Launch(STAGE_KV, (STAGING_BLOCKS, 1, 1), threads, 0, bytes(arguments))


def store_kernel(op: Attention | StoreKv, capacity: Capacity) -> Kernel:
    int8 = int(capacity.kv_type == "q8_0")
    sizes = (("HEAD_SIZE", op.kv.head_size), ("ROTATED_PAIRS", op.angles.width // 2))
    return Kernel("store_kv", (*sizes, ("KV_INT8", int8)))


def _attention_kernel(op: Attention, capacity: Capacity, tile_rows: int) -> Kernel:
    # Two stages of keys and values must fit in a GeForce card's shared memory.
    keys = 64 if op.kv.head_size <= 128 else 32
    query_warps = tile_rows // 16
    store = store_kernel(op, capacity)
    defines = (
        ("GROUP", op.heads // op.kv.heads),
        ("STAGES", 2),
        ("KEYS", keys),
        ("QUERY_WARPS", query_warps),
        ("KEY_WARPS", min(keys // 16, MOST_WARPS // query_warps)),
        ("STORES", int(tile_rows < WIDE_ROWS)),
        ("LEAST_RANGE", LEAST_RANGE),
        ("GROWS", int(op.growth != 0)),
        ("WINDOW", op.kv.window or 0),
    )
    return replace(store, name="attention", defines=store.defines + defines)
