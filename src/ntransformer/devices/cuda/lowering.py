"""From ops to kernel launches, for one shape of batch. Pure.

An op's kernel, its file and the struct of its arguments all have the op's name.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import sizeof
from dataclasses import dataclass, replace
from typing import Any

from ntransformer.devices.cuda import attention, experts, head_linear, linear, recurrent
from ntransformer.devices.cuda.gpu import STRUCTS, Kernel, Launch, Traits
from ntransformer.devices.cuda.states import REPLAY
from ntransformer.devices.cuda.step import Sections, Shape
from ntransformer.devices.cuda.tilings import TABLE_WORDS
from ntransformer.devices.cuda.workspace import (
    SPLIT_COUNTERS,
    lay_out,
    lay_out_rows,
    without_borrowing,
)
from ntransformer.formats.tensor import Tensor
from ntransformer.program import ops
from ntransformer.program.batch import Capacity
from ntransformer.program.frames import FrameLayout
from ntransformer.program.mailbox import (
    ANSWERED,
    CHOICES,
    FETCHED,
    FORESEEN,
    INPUTS,
    POSTED,
    RESULTS,
)
from ntransformer.program.memory import RecurrentLayout, lay_out_scratch
from ntransformer.program.ops import AT_HAND, FOR_CPU, Norm, Op, Program, Value, pointer_table

COPY, SAMPLE = Kernel("copy"), Kernel("sample")
READ_ALL = Kernel("read_all")

SIZES = STRUCTS.constants

FETCHING_BLOCKS = 32
"""Enough to keep the link full of reads."""


def kernels_for(program: Program, capacity: Capacity, traits: Traits) -> set[Kernel]:
    """What batches within the capacity need, so that it can all be compiled at load."""
    found = {COPY, SAMPLE, REPLAY} if capacity.journal else {COPY, SAMPLE}
    linears, mixtures = {}, {}
    for op in program.every_op:
        match op:
            case ops.Attention():
                found |= attention.kernels(op, capacity)
            case ops.StoreKv():
                found.add(attention.store_kernel(op, capacity))
            case ops.Index():
                found.add(attention.index_kernel(op, capacity))
            case ops.HeadLinear():
                found.update(head_linear.kernels(op))
            case ops.DeltaRule():
                found.update(recurrent.delta_kernels(op, traits))
            case ops.Linear():
                shapes = ((weight.type, weight.shape) for weight in op.weights)
                linears[op.activation, op.src.per_output, *map(bool, op.multipliers), *shapes] = op
            case ops.Experts():
                stacks = ((s.tensor.type, s.tensor.shape, bool(s.multiplier)) for s in op.stacks)
                mixtures[op.activation, *stacks] = op
            case _:
                found.add(_kernel(op))
    for op in linears.values():
        found |= linear.kernels(
            op, capacity.outputs if op.src.per_output else capacity.rows, traits
        )
    for op in mixtures.values():
        found |= experts.kernels(op, capacity.rows, traits)
    return found


def copy(dst: int, src: int | None, nbytes: int) -> Launch:
    """None is zeros."""
    words = -(-nbytes // 4)
    arguments = bytes(STRUCTS.Copy(src=src, dst=dst, words=words))
    return Launch(COPY, (-(-words // 256), 1, 1), 256, 0, arguments)


class Lowering:
    """Knows where everything lies in the workspace at `base`, or in memory that is `borrowed`.

    Kernels read weights from RAM no quicker than at the `link_rate`.
    """

    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        traits: Traits,
        base: int,
        link_rate: float = math.inf,
        borrowed: int = 0,
    ) -> None:
        self.program, self.capacity, self.traits = program, capacity, traits
        self.base, self.workspace = base, lay_out(program, capacity)
        self.tables, self.recurrents = program.tables, RecurrentLayout.of(program)
        held = capacity if borrowed else without_borrowing(capacity)
        self._scratch = lay_out_scratch(program, held).offsets
        self._values, room = borrowed or base, lay_out_rows(program, held)
        self.staged, self.hidden = self._values + room.staged, self._values + room.hidden
        self.sorted, self.link_rate = self._values + room.sorted, link_rate
        self.frames = FrameLayout.of(program, capacity.kv_type)
        self.group = attention.widest_group(program)
        self.step = base + self.workspace.step

    def address(self, value: Value) -> int:
        return self._values + self._scratch[value]

    def launches(
        self, run: Sequence[Op], addresses: Mapping[str, int], shape: Shape, sections: Sections
    ) -> Iterator[Launch]:
        step = _Step(self, addresses, shape, sections)
        for op in run:
            value = op.src if isinstance(op, ops.Send) else op.dst
            if rows := shape.outputs if value.per_output else shape.rows:
                yield from step.launches(op, rows)

    def sample(self, outputs: int, ranked: int, sections: Sections, choices: int) -> Launch:
        arguments = STRUCTS.Sample(
            logits=self.address(self.program.logits),
            draws=self.step + sections.draws,
            choices=choices,
            vocabulary=self.program.logits.width,
            ranked=ranked,
        )
        threads, shared = SIZES["SAMPLE_THREADS"], sizeof(STRUCTS.SampleShared)
        return Launch(SAMPLE, (outputs, 1, 1), threads, shared, bytes(arguments))


@dataclass(frozen=True, slots=True)
class _Step:
    within: Lowering
    addresses: Mapping[str, int]
    shape: Shape
    sections: Sections

    def launches(self, op: Op, rows: int) -> Iterable[Launch]:
        match op:
            case ops.Linear():
                return self._linear(op, rows)
            case ops.Experts():
                return self._experts(op, rows)
            case ops.Attention() | ops.StoreKv() | ops.Index():
                return self._attention(op)
            case ops.DeltaRule():
                return self._delta_rule(op, rows)
        return (self._only_launch(op, rows),)

    def _only_launch(self, op: Op, rows: int) -> Launch:
        match op:
            case ops.Embed():
                return self._embed(op, rows)
            case ops.RopeTable():
                return self._rope_table(op, rows)
            case ops.RmsNorm():
                warps = SIZES["RMS_NORM_WARPS"]
                is_whole = op.norm is not None and op.norm.weight.columns == op.dst.width
                fields = {
                    "weight": op.norm,
                    "epsilon": (op.norm or op).epsilon,
                    "width": op.dst.width // op.groups,
                    "weight_step": op.dst.width // op.groups * is_whole,
                }
                return self._launch(op, (rows, op.groups), 32 * warps, 4 * warps, **fields)
            case ops.Add() | ops.Scale() | ops.Cap() | ops.Activate() | ops.Blend():
                return self._by_value(op, rows)
            case ops.Concatenate():
                return self._by_value(op, rows, left_width=op.left.width)
            case ops.Slice():
                return self._by_value(op, rows, src_width=op.src.width)
            case ops.MixStreams():
                return self._by_value(op, rows, streams=op.src.width // op.dst.width)
            case ops.AddToStreams():
                widths = {"branch_width": op.branch.width, "gates_width": op.gates.width}
                return self._by_value(op, rows, **widths)
            case ops.GateByKey():
                warps, grid = SIZES["GATE_BY_KEY_WARPS"], (rows, op.dst.width // op.src.width)
                return self._launch(op, grid, 32 * warps, 4 * warps, width=op.src.width)
            case ops.MixBlocks():
                warps, fields = SIZES["MIX_WARPS"], {"width": op.dst.width, "count": op.count}
                shared = 4 * warps * (SIZES["MOST_BLOCKS"] + 2)
                return self._launch(op, (rows, 1), 32 * warps, shared, **fields)
            case ops.Gate():
                return self._by_value(op, rows, gates_width=op.gates.width)
            case ops.GatherRows():
                return self._by_value(op, rows, rows=self.within.step + self.sections.outputs)
            case ops.HeadLinear():
                return self._head_linear(op, rows)
            case ops.QkNorm():
                return self._qk_norm(op, rows)
            case ops.ClipHeads():
                return self._clip_heads(op, rows)
            case ops.DistanceBias():
                return self._distance_bias(op, rows)
            case ops.Convolve() | ops.PoolKey() | ops.Recall() | ops.Remember():
                return self._history(op)
            case ops.Route():
                return self._route(op, rows)
            case ops.CombineExperts():
                return self._combine_experts(op, rows)
            case ops.Send():
                fields = {"width": op.src.width, "posted": self.addresses[INPUTS]}
                return self._launch(op, (rows, 1), SIZES["SEND_THREADS"], 0, **fields)
            case ops.Receive():
                fields = {"quarters": op.dst.width // 4, "posted": self.addresses[RESULTS]}
                return self._launch(op, (-(-op.dst.width // 256), rows), 64, 0, **fields)
            case ops.AwaitHost():
                posted, answered = self.addresses[POSTED] * op.posts, self.addresses[ANSWERED]
                return self._launch(op, (1, 1), 32, 0, posted=posted, answered=answered)
            case ops.Deal():
                return self._deal(op, rows)
            case ops.Foresee():
                resident = self.addresses[pointer_table(op.layer)]
                fields = {"resident": resident, "foreseen": self.addresses[FORESEEN]}
                fields["places"] = self.addresses[ops.foreseen_places(op.layer)]
                if self.shape.imposed:
                    skipped = self.shape.imposed + op.layer * op.used
                    fields["imposed"] = self.within.step + self.sections.routing + 4 * skipped
                threads, experts = SIZES["FORESEE_THREADS"], op.logits.width
                return self._launch(op, (1, 1), threads, 4 * threads, experts=experts, **fields)
        raise TypeError(f"{op} takes several launches")

    def _address(self, operand: Any) -> Any:
        """Anything that has none is left as it is."""
        match operand:
            case Value():
                return self.within.address(operand)
            case Norm():
                return self.addresses[operand.weight.name]
            case Tensor():
                return self.addresses[operand.name]
        return operand

    def _arguments(self, struct: Any, op: Op, fields: Mapping[str, object]) -> bytes:
        """A member that is not among the `fields` is the op's operand of that name, or zero."""
        operands = {name: getattr(op, name) for name, _ in struct._fields_ if name in op.__slots__}
        return bytes(struct(**{k: self._address(v) for k, v in {**operands, **fields}.items()}))

    def _launch(
        self, op: Op, grid: tuple[int, ...], threads: int, shared: int, /, **fields: object
    ) -> Launch:
        arguments = self._arguments(getattr(STRUCTS, type(op).__name__), op, fields)
        x, y, z, *_ = (*grid, 1)
        return Launch(_kernel(op), (x, y, z), threads, shared, arguments)

    def _by_value(self, op: Op, rows: int, /, **fields: object) -> Launch:
        """A thread for each value of `dst`."""
        width = op.dst.width
        return self._launch(op, (-(-width // 256), rows), 256, 0, width=width, **fields)

    def _embed(self, op: ops.Embed, rows: int) -> Launch:
        eighths = rows * op.dst.width // 8
        source = self.within.step + self.sections.embeddings[self.within.tables.index(op.table)]
        shared = 4 * TABLE_WORDS.get(op.table.type, 0)
        return self._launch(op, (-(-eighths // 256), 1), 256, shared, rows=source, eighths=eighths)

    def _rope_table(self, op: ops.RopeTable, rows: int) -> Launch:
        rope, pairs = op.rope, op.rope.dims // 2
        start, end = rope.ramp or (-2, -1)
        fields = {
            "positions": self.within.step + self.sections.positions,
            "factors": rope.factors,
            "scale": rope.scale,
            "log2_step": -math.log2(rope.base) / pairs,
            "ramp_start": start,
            "ramp_length": max(end - start, 1e-9),
            "magnitude": rope.magnitude,
            "shift": rope.shift,
        }
        grid = (-(-rows * pairs // 128), 1)
        return self._launch(op, grid, 128, 0, pairs=pairs, tokens=rows, **fields)

    def _linear(self, op: ops.Linear, rows: int) -> Iterator[Launch]:
        operands = (op.src, op.norm, op.residual, op.dst, self.within.staged)
        buffers = linear.Buffers(*(self._address(operand) or 0 for operand in operands))
        return linear.launches(op, rows, buffers, self.addresses, self.within.traits)

    def _head_linear(self, op: ops.HeadLinear, rows: int) -> Launch:
        _, outputs, columns = op.weight.shape
        fields = {"rows": outputs, "columns": columns, "passed": op.passed, "tokens": rows}
        return head_linear.launch(op, rows, self._arguments(STRUCTS.HeadLinear, op, fields))

    def _qk_norm(self, op: ops.QkNorm, rows: int) -> Launch:
        fields = {
            "kv_heads": op.kv.heads,
            "head_size": op.kv.head_size,
            "sides": op.sides,
            "query_epsilon": op.query_norm.epsilon if op.query_norm else 0,
            "key_epsilon": op.key_norm.epsilon if op.key_norm else 0,
        }
        warps = SIZES["QK_NORM_WARPS"]
        grid = (-(-(op.heads + 2 * op.kv.heads) // warps), rows)
        return self._launch(op, grid, 32 * warps, 0, **fields)

    def _clip(self, op: ops.ClipHeads | ops.DistanceBias) -> Any:
        return STRUCTS.Clip(
            gains=self._address(op.gains),
            positions=self.within.step + self.sections.positions,
            heads=op.gains.rows,
            period=op.period,
            limit=op.limit,
            growth=op.growth,
        )

    def _clip_heads(self, op: ops.ClipHeads, rows: int) -> Launch:
        warps, size = SIZES["CLIP_WARPS"], op.gains.columns
        fields = {"queries_width": op.queries.width, "kv_heads": op.keys.width // size}
        grid = (-(-op.dst.width // (size * warps)), rows)
        return self._launch(op, grid, 32 * warps, 0, clip=self._clip(op), **fields)

    def _distance_bias(self, op: ops.DistanceBias, rows: int) -> Launch:
        threads, fields = SIZES["BIAS_THREADS"], {"src_width": op.src.width, "clip": self._clip(op)}
        grid = (-(-op.table.rows // threads), rows)
        return self._launch(op, grid, threads, op.gains.nbytes, extent=op.table.rows, **fields)

    def _attention(self, op: ops.Attention | ops.StoreKv | ops.Index) -> Iterator[Launch]:
        within = self.within
        place, tables = within.frames.places[op.state], within.step + self.sections.tables
        tile_tokens = self.shape.tile_rows // within.group
        chosen = op.chosen if isinstance(op, ops.Attention) else op.dst
        fields = {
            "chosen_width": chosen.width if chosen else 0,
            "tile_tokens": tile_tokens,
            "qkv_heads": op.qkv.width // op.kv.head_size,
            "positions": within.step + self.sections.positions,
            "tiles": within.step + self.sections.tiles,
            "tables": tables,
            "partials": within.base + within.workspace.partials,
            "counters": within.base + within.workspace.counters,
            "kv_heads": op.kv.heads,
            "part": place.part,
            "in_frame": place.offset,
        }
        arguments = self._arguments(STRUCTS.Attention, op, fields)
        *storing, last = attention.launches(
            op, self.shape, tile_tokens, arguments, within.capacity, within.traits
        )
        yield from storing
        if attention.reads_stages(op, self.shape):
            yield attention.stage(tables, place, op.kv, within.capacity.kv_type)
            fields |= {"part": within.frames.parts + place.part, "follows_staging": 1}
            last = replace(last, arguments=self._arguments(STRUCTS.Attention, op, fields))
        yield last

    def _recurrent(self, state: int) -> Any:
        layout = self.within.recurrents
        return STRUCTS.Recurrent(
            walks=self.within.step + self.sections.walks,
            tables=self.within.step + self.sections.tables,
            in_slot=layout.in_slot[state],
            in_journal_row=layout.in_journal_row[state],
            journal_row_bytes=layout.journal_row_bytes,
        )

    def _history(self, op: ops.Convolve | ops.PoolKey | ops.Recall | ops.Remember) -> Launch:
        width = (op.src if isinstance(op, ops.Remember) else op.dst).width
        src = self._address(op.src)
        if isinstance(op, ops.PoolKey):
            width = op.head_size
            src += 4 * (op.src.width - width)
        history = STRUCTS.History(
            state=self._recurrent(op.state),
            src=src,
            src_width=op.src.width if op.src else 0,
            width=width,
        )
        threads = SIZES["HISTORY_THREADS"]
        grid = (-(-width // threads), self.shape.walks, recurrent.segments(self.shape))
        return self._launch(op, grid, threads, 0, history=history)

    def _delta_rule(self, op: ops.DeltaRule, rows: int) -> Iterator[Launch]:
        fields = {
            "state": self._recurrent(op.state),
            "gates": self._address(op.gates) + 4 * (op.gates.width - op.dst.width - 2 * op.heads),
            "gates_width": op.gates.width,
            "epsilon": op.norm.epsilon,
        }
        arguments = self._arguments(STRUCTS.DeltaRule, op, fields | {"rows": rows})
        return recurrent.delta_launches(op, self.shape, arguments, self.within.traits)

    def _route(self, op: ops.Route, rows: int) -> Launch:
        fields = {"experts": op.logits.width, "used": op.used, "width": op.src.width}
        if self.shape.imposed:
            skipped = 4 * op.layer * rows * op.used
            fields["imposed"] = self.within.step + self.sections.routing + skipped
        parts = {"log": ops.choice_log(op.layer), "posted_inputs": INPUTS}
        fields |= {name: self.addresses.get(part, 0) for name, part in parts.items()}
        threads, shared = SIZES["ROUTE_THREADS"], sizeof(STRUCTS.RouteShared)
        return self._launch(op, (rows, 1), threads, shared, **fields)

    def _deal(self, op: ops.Deal, rows: int) -> Launch:
        parts = {
            "resident": pointer_table(op.layer),
            "in_ram": ops.ram_table(op.layer),
            "passing": ops.passing_slots(op.layer),
            "at_hand": AT_HAND,
            "for_cpu": FOR_CPU,
            "posted_choices": CHOICES,
            "posted": POSTED,
            "posted_fetched": FETCHED,
        }
        parts |= {"places": ops.foreseen_places(op.layer)} if op.foreseen else {}
        fields = {name: self.addresses[part] for name, part in parts.items()}
        fields["slot_nanoseconds"] = round(1e9 * op.slot_bytes / self.within.link_rate)
        fields["fetched"] = self.within.base + self.within.workspace.counters + 4 * SPLIT_COUNTERS
        fields |= {"rows": rows, "used": op.choices.width // 2}
        fetches = op.waves and fields["passing"]
        blocks = min(FETCHING_BLOCKS, self.within.traits.multiprocessors) if fetches else 1
        threads, shared = SIZES["DEAL_THREADS"], sizeof(STRUCTS.DealShared)
        return self._launch(op, (blocks, 1), threads, shared, **fields)

    def _experts(self, op: ops.Experts, rows: int) -> Iterator[Launch]:
        within, addresses = self.within, self.addresses
        buffers = experts.Buffers(
            src=self._address(op.src),
            choices=self._address(op.choices),
            hidden=within.hidden,
            dst=self._address(op.dst),
            staged=within.staged,
            sorted=within.sorted,
        )
        table = addresses.get(AT_HAND) or addresses[pointer_table(op.layer)]
        return experts.launches(op, rows, buffers, table, addresses, within.traits)

    def _combine_experts(self, op: ops.CombineExperts, rows: int) -> Launch:
        fields = {"quarters": op.dst.width // 4}
        if FOR_CPU in self.addresses:
            fields["posted_results"] = self.addresses[RESULTS]
            fields["for_cpu"] = self.addresses[FOR_CPU]
        return self._launch(op, (-(-op.dst.width // 256), rows), 64, 0, **fields)


def _kernel(op: Op) -> Kernel:
    """Of an op that has only one."""
    defines: dict[str, int | str] = {}
    match op:
        case ops.Embed():
            defines = {"TYPE": op.table.type.name, "IS_FLOAT": int(op.table.type.is_float)}
        case ops.QkNorm():
            defines = {"MOST_PER_LANE": -(-op.kv.head_size // 32)}
        case ops.ClipHeads() | ops.DistanceBias():
            defines = {"SIZE": op.gains.columns}
        case ops.Convolve():
            defines = {"TAPS": op.weight.columns, "DILATION": op.dilation}
            defines["HAS_GAIN"] = int(op.gain != 0)
            defines["READ_WEIGHT"] = f"from_{op.weight.type.name}"
        case ops.PoolKey():
            defines = {"BLOCK": op.block}
        case ops.CombineExperts():
            defines = {"USED": op.choices.width // 2}
    return Kernel(re.sub(r"\B([A-Z])", r"_\1", type(op).__name__).lower(), tuple(defines.items()))
