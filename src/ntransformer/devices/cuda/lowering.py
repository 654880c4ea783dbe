"""From ops to kernel launches, for one shape of batch. Pure."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ntransformer.devices.cuda import attention, experts, linear
from ntransformer.devices.cuda.gpu import Kernel, Launch, Traits
from ntransformer.devices.cuda.step import Sections, Shape
from ntransformer.devices.cuda.tilings import TABLE_WORDS
from ntransformer.devices.cuda.workspace import lay_out
from ntransformer.formats.tensor import Tensor
from ntransformer.program import ops
from ntransformer.program.batch import PAGE_SIZE, Capacity
from ntransformer.program.mailbox import CHOICES, FLAGS, INPUTS, RESULTS
from ntransformer.program.memory import align, lay_out_scratch
from ntransformer.program.ops import Norm, Op, Program, Value, pointer_table

COPY, SAMPLE = Kernel("copy"), Kernel("sample")
MOVE_CELLS, READ_ALL = Kernel("move_cells"), Kernel("read_all")

SAMPLE_THREADS = 1024
SAMPLE_SHARED_BYTES = 8 * 32 + 16 + 8 * 4096
ROUTE_THREADS = 512


def kernels_for(program: Program, capacity: Capacity, traits: Traits) -> set[Kernel]:
    """What batches within the capacity need, so that it can all be compiled at load."""
    found = {COPY, SAMPLE}
    linears, mixtures = {}, {}
    for op in program.ops:
        match op:
            case ops.Attention():
                found |= attention.kernels(op, capacity)
            case ops.Linear():
                linears[op.gated, *((weight.type, weight.shape) for weight in op.weights)] = op
            case ops.Experts():
                mixtures[*((stack.tensor.type, stack.tensor.shape) for stack in op.stacks)] = op
            case _:
                found.add(_kernel(op))
    for op in linears.values():
        found |= linear.kernels(
            op, capacity.outputs if op.src.per_output else capacity.rows, traits
        )
    for op in mixtures.values():
        found |= experts.kernels(op, capacity.rows, traits)
    return found


def copy(dst: int, src: int, nbytes: int) -> Launch:
    words = -(-nbytes // 4)
    return Launch(COPY, (-(-words // 256), 1, 1), 256, 0, struct.pack("<3Q", src, dst, words))


class Lowering:
    """Knows where everything lies in the workspace at `base`."""

    def __init__(self, program: Program, capacity: Capacity, traits: Traits, base: int) -> None:
        self.program, self.capacity, self.traits = program, capacity, traits
        self.base, self.workspace = base, lay_out(program, capacity)
        self._scratch = lay_out_scratch(program, capacity).offsets
        self._cells = capacity.pages * PAGE_SIZE
        sizes = (align(self._cells * s.token_bytes(capacity.kv_type)) for s in program.states)
        self._caches = list(accumulate(sizes, initial=base + self.workspace.kv))
        first = base + self.workspace.recurrents
        self.recurrents = list(
            accumulate(
                (align(4 * s.values) * capacity.states for s in program.recurrents), initial=first
            )
        )
        self.step = base + self.workspace.step

    def address(self, value: Value) -> int:
        return self.base + self.workspace.scratch + self._scratch[value]

    def planes(self, state: int) -> list[tuple[int, int]]:
        """The address and the bytes a cell of each plane of a layer's cache: see attention.cuh."""
        kv, start = self.program.states[state], self._caches[state]
        values = 2 * kv.heads * kv.head_size
        if self.capacity.kv_type == "f16":
            return [(start, 2 * values)]
        return [(start, values), (start + self._cells * values, values // 16)]

    def launches(
        self, run: Sequence[Op], addresses: Mapping[str, int], shape: Shape, sections: Sections
    ) -> Iterator[Launch]:
        step = _Step(self, addresses, shape, sections)
        for op in run:
            if rows := shape.outputs if op.dst.per_output else shape.rows:
                yield from step.launches(op, rows)

    def sample(self, outputs: int, ranked: int, sections: Sections, choices: int) -> Launch:
        logits = self.program.logits
        arguments = struct.pack(
            "<3Q2i", self.address(logits), self.step + sections.draws, choices, logits.width, ranked
        )
        return Launch(SAMPLE, (outputs, 1, 1), SAMPLE_THREADS, SAMPLE_SHARED_BYTES, arguments)


Operand = Value | Tensor | Norm | int | None


@dataclass(frozen=True, slots=True)
class _Step:
    """A method for each op, which packs the struct that its kernel declares."""

    within: Lowering
    addresses: Mapping[str, int]
    shape: Shape
    sections: Sections

    def launches(self, op: Op, rows: int) -> Iterator[Launch]:
        match op:
            case ops.Embed():
                yield self._embed(op, rows)
            case ops.RopeTable():
                yield self._angles(op, rows)
            case ops.Linear():
                yield from self._linear(op, rows)
            case ops.QkNorm():
                yield self._heads(op, rows)
            case ops.Attention():
                yield from self._attention(op)
            case ops.Gate():
                yield self._gate(op, rows)
            case ops.Convolve():
                yield self._convolve(op)
            case ops.DeltaRule():
                yield self._delta_rule(op)
            case ops.Route():
                yield self._route(op, rows)
            case ops.Experts():
                yield from self._experts(op, rows)
            case ops.CombineExperts():
                yield self._mix(op, rows)
            case ops.GatherRows():
                yield self._pick(op, rows)

    def _address(self, operand: Operand) -> int:
        match operand:
            case Value():
                return self.within.address(operand)
            case Norm():
                return self.addresses[operand.weight.name]
            case Tensor():
                return self.addresses[operand.name]
            case _:
                return operand or 0

    def _pack(self, pointers: Sequence[Operand], form: str, *numbers: float) -> bytes:
        return struct.pack(f"<{len(pointers)}Q{form}", *map(self._address, pointers), *numbers)

    @property
    def _tiles(self) -> int:
        return self.within.step + self.sections.tiles

    def _embed(self, op: ops.Embed, rows: int) -> Launch:
        eighths = rows * op.dst.width // 8
        source = self.within.step + self.sections.embeddings
        arguments = self._pack((source, op.dst), "if", eighths, op.scale)
        shared = 4 * TABLE_WORDS.get(op.table.type, 0)
        return Launch(_kernel(op), (-(-eighths // 256), 1, 1), 256, shared, arguments)

    def _angles(self, op: ops.RopeTable, rows: int) -> Launch:
        rope, pairs = op.rope, op.rope.dims // 2
        start, end = rope.ramp or (-2, -1)
        arguments = self._pack(
            (self.within.step + self.sections.positions, rope.factors, op.dst),
            "4df3i",
            *(rope.scale, -math.log2(rope.base) / pairs, start, max(end - start, 1e-9)),
            *(rope.magnitude, 0, pairs, rows),
        )
        return Launch(_kernel(op), (-(-rows * pairs // 128), 1, 1), 128, 0, arguments)

    def _linear(self, op: ops.Linear, rows: int) -> Iterator[Launch]:
        staged = self.within.base + self.within.workspace.staged
        buffers = linear.Buffers(
            *map(self._address, (op.src, op.norm, op.residual, op.dst, staged))
        )
        return linear.launches(op, rows, buffers, self.addresses, self.within.traits)

    def _heads(self, op: ops.QkNorm, rows: int) -> Launch:
        norms = (op.query_norm, op.key_norm)
        arguments = self._pack(
            (op.src, op.dst, *norms),
            "5i2fi",
            *(op.heads, op.kv.heads, op.kv.head_size, op.halves, op.gated),
            *(norm.epsilon if norm else 0 for norm in norms),
            0,
        )
        return Launch(
            _kernel(op), (-(-(op.heads + 2 * op.kv.heads) // 4), rows, 1), 128, 0, arguments
        )

    def _attention(self, op: ops.Attention) -> Iterator[Launch]:
        within = self.within
        planes, workspace = within.planes(op.state), within.workspace
        pointers = (
            *(op.qkv, op.angles, op.dst, planes[0][0], planes[-1][0]),
            *(self._tiles, within.step + self.sections.tables),
            *(within.base + workspace.partials, within.base + workspace.counters, op.sinks),
        )
        arguments = self._pack(pointers, "2ifi", op.heads, op.kv.heads, op.scale, 0)
        return attention.launches(op, self.shape, arguments, within.capacity, within.traits)

    def _gate(self, op: ops.Gate, rows: int) -> Launch:
        sizes = (op.src.width, op.gates.width, op.head_size, 0)
        arguments = self._pack((op.src, op.gates, op.dst), "4i", *sizes)
        return Launch(_kernel(op), (-(-op.src.width // 256), rows, 1), 256, 0, arguments)

    def _convolve(self, op: ops.Convolve) -> Launch:
        pointers = (op.src, op.weight, op.dst, self.within.recurrents[op.state], self._tiles)
        arguments = self._pack(pointers, "2i", op.src.width, op.dst.width)
        grid = (-(-op.dst.width // 128), self.shape.tiles, 1)
        return Launch(_kernel(op), grid, 128, 0, arguments)

    def _delta_rule(self, op: ops.DeltaRule) -> Launch:
        z = self._address(op.gates) + 4 * (op.gates.width - op.dst.width - 2 * op.heads)
        held = (op.decay, op.decay_bias, op.norm, self.within.recurrents[op.state], self._tiles)
        sizes = (op.key_heads, op.heads, op.gates.width, op.norm.epsilon)
        arguments = self._pack((op.qkv, z, op.dst, *held), "3if", *sizes)
        grid, size = (op.heads, self.shape.tiles, 1), op.head_size
        return Launch(_kernel(op), grid, max(32, size), 8 * size + 16, arguments)

    def _route(self, op: ops.Route, rows: int) -> Launch:
        imposed = self.within.step + self.sections.routing + 4 * op.layer * rows * op.used
        posted = [0, 0, 0]
        if FLAGS in self.addresses:
            posted = [self.addresses[part] for part in (FLAGS, CHOICES, INPUTS)]
        arguments = self._pack(
            (op.logits, op.bias, imposed if self.shape.imposed else 0, op.dst, op.src, *posted),
            "5if",
            *(op.logits.width, op.used, op.src.width, op.sigmoid, op.normalized, op.scale),
        )
        return Launch(_kernel(op), (rows, 1, 1), ROUTE_THREADS, 8 * ROUTE_THREADS + 128, arguments)

    def _experts(self, op: ops.Experts, rows: int) -> Iterator[Launch]:
        base, workspace = self.within.base, self.within.workspace
        buffers = experts.Buffers(
            src=self._address(op.src),
            choices=self._address(op.choices),
            hidden=base + workspace.hidden,
            dst=self._address(op.dst),
            staged=base + workspace.staged,
            sorted=base + workspace.sorted,
        )
        return experts.launches(op, rows, buffers, self.addresses, self.within.traits)

    def _mix(self, op: ops.CombineExperts, rows: int) -> Launch:
        posted = [0, 0]
        if FLAGS in self.addresses:
            posted = [self.addresses[RESULTS], self.addresses[pointer_table(op.layer)]]
        pointers = (op.results, *posted, op.choices, op.shared, op.shared_gate, op.residual, op.dst)
        arguments = self._pack(pointers, "if", op.dst.width // 4, op.scale)
        return Launch(_kernel(op), (-(-op.dst.width // 256), rows, 1), 64, 0, arguments)

    def _pick(self, op: ops.GatherRows, rows: int) -> Launch:
        wanted, width = self.within.step + self.sections.outputs, op.src.width
        arguments = self._pack((op.src, wanted, op.dst), "2i", width, 0)
        return Launch(_kernel(op), (-(-width // 256), rows, 1), 256, 0, arguments)


def _kernel(op: Op) -> Kernel:
    """Of an op that has only one."""
    match op:
        case ops.Embed():
            stored = op.table.type
            return Kernel("embed", (("TYPE", stored.name), ("IS_FLOAT", int(stored.is_float))))
        case ops.Convolve():
            return Kernel("convolve", (("TAPS", op.weight.columns),))
        case ops.DeltaRule():
            return Kernel("delta_rule", (("HEAD_SIZE", op.head_size),))
        case ops.CombineExperts():
            return Kernel("mix", (("USED", op.choices.width // 2),))
        case ops.RopeTable():
            return Kernel("angles")
        case ops.QkNorm():
            return Kernel("heads")
        case ops.GatherRows():
            return Kernel("pick")
        case _:
            return Kernel(type(op).__name__.lower())
