"""From ops to kernel launches, for one shape of batch. Pure."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from ntransformer.devices.cuda import linear
from ntransformer.devices.cuda.gpu import Kernel, Launch, Traits
from ntransformer.devices.cuda.step import NARROW_ROWS, WIDE_ROWS, Sections, Shape
from ntransformer.devices.cuda.workspace import SPLIT_COUNTERS, SPLIT_QUERY_ROWS, lay_out
from ntransformer.program.batch import PAGE_SIZE, Capacity
from ntransformer.program.memory import align, cell_bytes, lay_out_scratch
from ntransformer.program.ops import Angles, Attention, Embed, Linear, Op, Pick, Program, Value

ANGLES, COPY, PICK, SAMPLE = Kernel("angles"), Kernel("copy"), Kernel("pick"), Kernel("sample")
MOVE_CELLS, READ_ALL = Kernel("move_cells"), Kernel("read_all")

LEAST_RANGE = 256
"""Keys are not split more finely: merging ranges costs as much as attending to this many."""

MOST_RANGES = 32
SAMPLE_THREADS = 1024
SAMPLE_SHARED_BYTES = 8 * 32 + 16 + 8 * 4096


def kernels_for(program: Program, capacity: Capacity, traits: Traits) -> set[Kernel]:
    """What batches within the capacity need, so that it can all be compiled at load."""
    found = {ANGLES, COPY, PICK, SAMPLE}
    linears = {}
    for op in program.ops:
        match op:
            case Embed():
                found.add(_embed_kernel(op))
            case Attention():
                found.add(_store_kernel(op, capacity))
                found |= {_attention_kernel(op, capacity, narrow) for narrow in (False, True)}
            case Linear():
                linears[op.gated, *((weight.type, weight.shape) for weight in op.weights)] = op
    for op in linears.values():
        found |= linear.kernels(
            op, capacity.outputs if op.src.per_output else capacity.rows, traits
        )
    return found


def copy(dst: int, src: int, nbytes: int) -> Launch:
    words = -(-nbytes // 4)
    return Launch(COPY, (-(-words // 256), 1, 1), 256, 0, struct.pack("<3Q", src, dst, words))


class Lowering:
    """Knows where everything lies in the workspace at `base`."""

    def __init__(self, program: Program, capacity: Capacity, traits: Traits, base: int) -> None:
        self._program, self._capacity, self._traits = program, capacity, traits
        self._base, self._workspace = base, lay_out(program, capacity)
        self._scratch = lay_out_scratch(program, capacity).offsets
        self._cells = capacity.pages * PAGE_SIZE
        sizes = (align(self._cells * cell_bytes(s, capacity.kv_type)) for s in program.states)
        self._caches = list(accumulate(sizes, initial=base + self._workspace.kv))
        self.step = base + self._workspace.step

    def address(self, value: Value) -> int:
        return self._base + self._workspace.scratch + self._scratch[value]

    def planes(self, state: int) -> list[tuple[int, int]]:
        """The address and the bytes a cell of each plane of a layer's cache: see attention.cuh."""
        kv, start = self._program.states[state], self._caches[state]
        values = 2 * kv.heads * kv.head_size
        if self._capacity.kv_type == "f16":
            return [(start, 2 * values)]
        return [(start, values), (start + self._cells * values, values // 16)]

    def launches(
        self, ops: Sequence[Op], addresses: Mapping[str, int], shape: Shape, sections: Sections
    ) -> Iterator[Launch]:
        for op in ops:
            rows = shape.outputs if op.dst.per_output else shape.rows
            if not rows:
                continue
            match op:
                case Embed():
                    yield self._embed(op, rows, sections)
                case Angles():
                    yield self._angles(op, rows, sections, addresses)
                case Linear():
                    yield from self._linear(op, rows, addresses)
                case Attention():
                    yield from self._attention(op, shape, sections)
                case Pick():
                    yield self._pick(op, rows, sections)

    def sample(self, outputs: int, ranked: int, sections: Sections, choices: int) -> Launch:
        logits = self._program.logits
        arguments = struct.pack(
            "<3Q2i", self.address(logits), self.step + sections.draws, choices, logits.width, ranked
        )
        return Launch(SAMPLE, (outputs, 1, 1), SAMPLE_THREADS, SAMPLE_SHARED_BYTES, arguments)

    def _embed(self, op: Embed, rows: int, sections: Sections) -> Launch:
        eighths = rows * op.dst.width // 8
        source = self.step + sections.embeddings
        arguments = struct.pack("<2Q2i", source, self.address(op.dst), eighths, 0)
        shared = 4 * linear.TABLE_WORDS.get(op.table.type, 0)
        return Launch(_embed_kernel(op), (-(-eighths // 256), 1, 1), 256, shared, arguments)

    def _angles(
        self, op: Angles, rows: int, sections: Sections, addresses: Mapping[str, int]
    ) -> Launch:
        rope, pairs = op.rope, op.rope.dims // 2
        arguments = struct.pack(
            "<3Q2d2i",
            self.step + sections.positions,
            addresses[rope.factors.name] if rope.factors else 0,
            self.address(op.dst),
            rope.scale / math.tau,
            -math.log2(rope.base) / pairs,
            pairs,
            rows,
        )
        return Launch(ANGLES, (-(-rows * pairs // 128), 1, 1), 128, 0, arguments)

    def _linear(self, op: Linear, rows: int, addresses: Mapping[str, int]) -> Iterator[Launch]:
        buffers = linear.Buffers(
            src=self.address(op.src),
            norm=addresses[op.norm.weight.name] if op.norm else 0,
            residual=self.address(op.residual) if op.residual else 0,
            dst=self.address(op.dst),
            staged=self._base + self._workspace.staged,
        )
        return linear.launches(op, rows, buffers, addresses, self._traits)

    def _attention(self, op: Attention, shape: Shape, sections: Sections) -> Iterator[Launch]:
        planes = self.planes(op.state)
        arguments = struct.pack(
            "<9Q2ifi",
            self.address(op.qkv),
            self.address(op.angles),
            self.address(op.dst),
            planes[0][0],
            planes[-1][0],
            self.step + sections.tiles,
            self.step + sections.tables,
            self._base + self._workspace.partials,
            self._base + self._workspace.counters,
            op.heads,
            op.kv.heads,
            op.scale,
            0,
        )
        if not shape.narrow:
            grid = (shape.tiles, op.kv.heads, 1)
            yield Launch(_store_kernel(op, self._capacity), grid, 256, 0, arguments)

        kernel = _attention_kernel(op, self._capacity, shape.narrow)
        sizes = {name: int(value) for name, value in kernel.defines}
        warps, jobs = sizes["QUERY_WARPS"] * sizes["KEY_WARPS"], shape.tiles * op.kv.heads
        # Only decoding splits the keys. A prompt's bits then do not depend on how it is chunked.
        ranges = 1
        if shape.narrow and jobs <= SPLIT_COUNTERS:
            ranges = min(
                MOST_RANGES,
                2 * self._traits.multiprocessors // jobs,
                SPLIT_QUERY_ROWS // (jobs * NARROW_ROWS),
                -(-self._capacity.context // LEAST_RANGE),
            )
        rows = sizes["STAGES"] * 2 * sizes["KEYS"] + 16 * sizes["QUERY_WARPS"]
        stages = rows * (2 * op.kv.head_size + 16)
        results = 16 * warps * 4 * (op.kv.head_size + 4)
        grid = (shape.tiles, op.kv.heads, max(1, ranges))
        yield Launch(kernel, grid, 32 * warps, max(stages, results), arguments)

    def _pick(self, op: Pick, rows: int, sections: Sections) -> Launch:
        wanted, width = self.step + sections.outputs, op.src.width
        arguments = struct.pack(
            "<3Q2i", self.address(op.src), wanted, self.address(op.dst), width, 0
        )
        return Launch(PICK, (-(-width // 256), rows, 1), 256, 0, arguments)


def _embed_kernel(op: Embed) -> Kernel:
    type = op.table.type
    return Kernel("embed", (("TYPE", type.name), ("IS_FLOAT", int(type.is_float))))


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
    )
    return replace(store, name="attention", defines=store.defines + defines)
