"""Picks and sizes the kernels of an Attention op. The sizes mirror attention.cu."""

from collections.abc import Iterator
from dataclasses import replace

from ntransformer.devices.cuda.gpu import Kernel, Launch, Traits
from ntransformer.devices.cuda.step import NARROW_ROWS, WIDE_ROWS, Shape
from ntransformer.devices.cuda.workspace import SPLIT_COUNTERS, SPLIT_QUERY_ROWS
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Attention

LEAST_RANGE = 256
"""Keys are not split more finely: merging ranges costs as much as attending to this many."""

MOST_RANGES = 32


def kernels(op: Attention, capacity: Capacity) -> set[Kernel]:
    both = (_attention_kernel(op, capacity, narrow) for narrow in (False, True))
    return {_store_kernel(op, capacity), *both}


def launches(
    op: Attention, shape: Shape, arguments: bytes, capacity: Capacity, traits: Traits
) -> Iterator[Launch]:
    if not shape.narrow:
        grid = (shape.tiles, op.kv.heads, 1)
        yield Launch(_store_kernel(op, capacity), grid, 256, 0, arguments)

    kernel = _attention_kernel(op, capacity, shape.narrow)
    sizes = {name: int(value) for name, value in kernel.defines}
    warps, jobs = sizes["QUERY_WARPS"] * sizes["KEY_WARPS"], shape.tiles * op.kv.heads
    # Only decoding splits the keys. A prompt's bits then do not depend on how it is chunked.
    ranges = 1
    if shape.narrow and jobs <= SPLIT_COUNTERS:
        ranges = min(
            MOST_RANGES,
            2 * traits.multiprocessors // jobs,
            SPLIT_QUERY_ROWS // (jobs * NARROW_ROWS),
            -(-capacity.context // LEAST_RANGE),
        )
    rows = sizes["STAGES"] * 2 * sizes["KEYS"] + 16 * sizes["QUERY_WARPS"]
    stages = rows * (2 * op.kv.head_size + 16)
    results = 16 * warps * 4 * (op.kv.head_size + 4)
    grid = (shape.tiles, op.kv.heads, max(1, ranges))
    yield Launch(kernel, grid, 32 * warps, max(stages, results), arguments)


def _store_kernel(op: Attention, capacity: Capacity) -> Kernel:
    int8 = int(capacity.kv_type == "q8_0")
    sizes = (("HEAD_SIZE", op.kv.head_size), ("ROTATED_PAIRS", op.angles.width // 2))
    return Kernel("store_kv", (*sizes, ("KV_INT8", int8)))


def _attention_kernel(op: Attention, capacity: Capacity, narrow: bool) -> Kernel:
    # Two stages of keys and values must fit in a GeForce card's shared memory.
    keys = 64 if op.kv.head_size <= 128 else 32
    store = _store_kernel(op, capacity)
    defines = (
        ("GROUP", op.heads // op.kv.heads),
        ("STAGES", 2),
        ("KEYS", keys),
        ("QUERY_WARPS", (NARROW_ROWS if narrow else WIDE_ROWS) // 16),
        ("KEY_WARPS", keys // 16 if narrow else 1),
        ("STORES", int(narrow)),
        ("LEAST_RANGE", LEAST_RANGE),
        ("WINDOW", op.kv.window or 0),
    )
    return replace(store, name="attention", defines=store.defines + defines)
