"""Turns each op into a kernel's name and its arguments, or refuses a shape that has no kernel."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ntransformer.devices.cpu.library import C
from ntransformer.devices.cpu.workspace import Workspace
from ntransformer.errors import ModelError
from ntransformer.formats.quant import SUPPORTED
from ntransformer.formats.tensor import Tensor
from ntransformer.program import ops
from ntransformer.program.mailbox import CHOICES, FORESEEN_ROWS, INPUTS, RESULTS
from ntransformer.program.ops import Norm, Op, Value, pointer_table
from ntransformer.program.states import KvState

COLUMN_MULTIPLE = 32
NO_WINDOW = 2**31 - 1
NO_RAMP = (-2, -1)


@dataclass(frozen=True, slots=True)
class Lowering:
    base: int
    layout: Workspace
    states: Sequence[ctypes.Structure]
    recurrents: Sequence[ctypes.Structure]
    tables: Sequence[Tensor]
    addresses: Mapping[str, int]

    def call(self, op: Op) -> tuple[str, ctypes.Structure]:
        match op:
            case ops.Embed():
                return "embed", self._embed(op)
            case ops.RopeTable():
                return "rope_table", self._rope_table(op)
            case ops.RmsNorm():
                norm = self._norm(op.norm) if op.norm else C.Norm(epsilon=op.epsilon)
                if op.norm:
                    _check_lanes(op.norm.weight.name, op.dst.width // op.groups)
                fields = self._values(op) | _shape(op.dst)
                fields["shares_weight"] = bool(op.norm and op.norm.weight.columns < op.dst.width)
                return "rms_norm", C.RmsNorm(**fields, norm=norm, groups=op.groups)
            case ops.Add():
                return "add", C.Add(**self._values(op), **_shape(op.dst))
            case ops.Scale():
                return "scale", C.Scale(**self._values(op), **_shape(op.dst), factor=op.factor)
            case ops.Cap():
                return "cap", C.Cap(**self._values(op), **_shape(op.dst), limit=op.limit)
            case ops.Activate(activation=kind):
                return "activate", C.Activate(**self._values(op), **_shape(op.dst), activation=kind)
            case ops.Concatenate():
                return "concatenate", self._concatenate(op)
            case ops.Slice():
                fields = {"src_width": op.src.width, "first": op.first, "activated": op.activated}
                return "slice", C.Slice(**self._values(op), **_shape(op.dst), **fields)
            case ops.MixStreams():
                fields = _shape(op.dst) | _streams(op.src, op.dst)
                return "mix_streams", C.MixStreams(**self._values(op), **fields)
            case ops.AddToStreams():
                fields = _streams(op.src, op.branch) | {"gates_width": op.gates.width}
                return "add_to_streams", C.AddToStreams(**self._values(op), **fields)
            case ops.GateByKey():
                return "gate_by_key", C.GateByKey(**self._values(op), **_streams(op.dst, op.src))
            case ops.MixBlocks():
                _check_lanes(op.queries.name, op.dst.width)
                fields = {"width": op.dst.width, "count": op.count, "row": op.row}
                return "mix_blocks", C.MixBlocks(**self._values(op), **fields, epsilon=op.epsilon)
            case ops.Blend():
                return "blend", C.Blend(**self._values(op), width=op.dst.width)
            case ops.Linear():
                return "linear", self._linear(op)
            case ops.HeadLinear():
                return "head_linear", self._head_linear(op)
            case ops.QkNorm():
                return "qk_norm", self._qk_norm(op)
            case ops.ClipHeads():
                return "clip_heads", self._clip_heads(op)
            case ops.DistanceBias():
                return "distance_bias", self._distance_bias(op)
            case ops.Attention():
                return "sparse_attention" if op.chosen else "attention", self._attention(op)
            case ops.Index():
                return "index", self._index(op)
            case ops.PoolKey():
                history, width = self.recurrents[op.state], op.src.width
                return "pool_key", C.PoolKey(**self._values(op), history=history, src_width=width)
            case ops.StoreKv():
                return "store_kv", self._store_kv(op)
            case ops.Gate():
                return "gate", self._gate(op)
            case ops.Convolve():
                return "convolve", self._convolve(op)
            case ops.DeltaRule():
                return "delta_rule", self._delta_rule(op)
            case ops.Recall():
                return "recall", C.Recall(**self._values(op), history=self.recurrents[op.state])
            case ops.Remember(src=src):
                return "remember", C.Remember(src=self._at(src), history=self.recurrents[op.state])
            case ops.Route():
                return "route", self._route(op)
            case ops.Experts():
                return "experts", self._experts(op)
            case ops.CombineExperts():
                return "combine_experts", self._combine_experts(op)
            case ops.GatherRows():
                return "gather_rows", C.GatherRows(**self._values(op), width=op.src.width)
            case ops.Send(src=src):
                return "copy", C.Copy(dst=self.addresses[RESULTS], src=self._at(src), **_shape(src))
            case ops.Receive(dst=dst):
                return "copy", C.Copy(dst=self._at(dst), src=self.addresses[INPUTS], **_shape(dst))
        raise TypeError(f"only a GPU runs {op}")

    def _at(self, operand: Value | Tensor | None) -> int:
        if isinstance(operand, Value):
            return self.base + self.layout.values[operand]
        return 0 if operand is None else self.addresses[operand.name]

    def _values(self, op: Op) -> dict[str, int]:
        """The addresses of the op's values and tensors, which its struct has by the same names."""
        operands = ops.operands(op).items()
        return {name: self._at(each) for name, each in operands if isinstance(each, Value | Tensor)}

    def _norm(self, norm: Norm | None) -> Any:
        return C.Norm(weight=self._at(norm.weight), epsilon=norm.epsilon) if norm else C.Norm()

    def _matrix(self, weight: Tensor, data: int, rows: int, **vectors: Tensor | None) -> Any:
        _check_matrix(weight)
        type, row_bytes = weight.type.code, weight.row_bytes
        addresses = {name: self._at(each) for name, each in vectors.items()}
        return C.Matrix(data=data, **addresses, row_bytes=row_bytes, type=type, rows=rows)

    def _embed(self, op: ops.Embed) -> Any:
        _check_matrix(op.table)
        sizes = [table.row_bytes for table in self.tables]
        return C.Embed(
            dst=self._at(op.dst),
            offset=sum(sizes[: self.tables.index(op.table)]),
            stride=sum(sizes),
            type=op.table.type.code,
            width=op.table.columns,
            scale=op.scale,
        )

    def _rope_table(self, op: ops.RopeTable) -> Any:
        rope = op.rope
        ramp_start, ramp_end = rope.ramp or NO_RAMP
        return C.RopeTable(
            dst=self._at(op.dst),
            factors=self._at(rope.factors),
            base=rope.base,
            scale=rope.scale,
            ramp_start=ramp_start,
            ramp_end=ramp_end,
            magnitude=rope.magnitude,
            dims=rope.dims,
            shift=rope.shift,
        )

    def _concatenate(self, op: ops.Concatenate) -> Any:
        return C.Concatenate(
            **self._values(op),
            left_width=op.left.width,
            right_width=op.right.width,
            per_output=op.dst.per_output,
        )

    def _linear(self, op: ops.Linear) -> Any:
        matrices = tuple(
            self._matrix(weight, self._at(weight), weight.rows, bias=bias, multiplier=multiplier)
            for weight, bias, multiplier in zip_longest(op.weights, op.biases, op.multipliers)
        )
        return C.Linear(
            **self._values(op),
            **_shape(op.dst),
            norm=self._norm(op.norm),
            weights=matrices,
            weight_count=len(matrices),
            columns=op.src.width,
            activation=op.activation or 0,
            scale=op.scale,
        )

    def _head_linear(self, op: ops.HeadLinear) -> Any:
        heads, rows, columns = op.weight.shape
        return C.HeadLinear(
            dst=self._at(op.dst),
            src=self._at(op.src),
            weight=self._matrix(op.weight, self._at(op.weight), rows),
            heads=heads,
            columns=columns,
            passed=op.passed,
        )

    def _qk_norm(self, op: ops.QkNorm) -> Any:
        _check_head_size(op.kv.head_size)
        return C.QkNorm(
            **self._values(op),
            query_norm=self._norm(op.query_norm),
            key_norm=self._norm(op.key_norm),
            heads=op.heads,
            kv_heads=op.kv.heads,
            head_size=op.kv.head_size,
            halves=op.halves,
            gated=op.gated,
            sides=op.sides,
            value_epsilon=op.value_epsilon,
        )

    def _clip(self, op: ops.ClipHeads | ops.DistanceBias) -> Any:
        (heads, size), growing = op.gains.shape, {"growth": op.growth, "period": op.period}
        return C.Clip(gains=self._at(op.gains), heads=heads, size=size, limit=op.limit, **growing)

    def _clip_heads(self, op: ops.ClipHeads) -> Any:
        _check_head_size(op.gains.columns)
        return C.ClipHeads(
            **{name: at for name, at in self._values(op).items() if name != "gains"},
            clip=self._clip(op),
            queries_width=op.queries.width,
            kv_heads=op.keys.width // op.gains.columns,
            epsilon=op.epsilon,
        )

    def _distance_bias(self, op: ops.DistanceBias) -> Any:
        return C.DistanceBias(
            **{name: at for name, at in self._values(op).items() if name != "gains"},
            clip=self._clip(op),
            src_width=op.src.width,
            extent=op.table.rows,
        )

    def _store_kv(self, op: ops.StoreKv | ops.Attention | ops.Index) -> Any:
        kv = self.states[op.state]
        widths = {"rotated": op.angles.width, "qkv_width": op.qkv.width}
        return C.Attention(**self._values(op), **widths, kv=kv, heads=op.heads)

    def _attention(self, op: ops.Attention) -> Any:
        arguments = self._store_kv(op)
        arguments.window, arguments.scale = min(op.kv.window or NO_WINDOW, NO_WINDOW), op.scale
        arguments.growth, arguments.period, arguments.extent = op.growth, op.period, op.extent
        arguments.chosen_width = op.chosen.width if op.chosen else 0
        return arguments

    def _index(self, op: ops.Index) -> Any:
        arguments = self._store_kv(op)
        arguments.block, arguments.chosen_width = op.block, op.dst.width
        return arguments

    def _gate(self, op: ops.Gate) -> Any:
        _check_head_size(size := op.head_size)
        return C.Gate(
            **self._values(op), width=op.dst.width, gates_width=op.gates.width, head_size=size
        )

    def _convolve(self, op: ops.Convolve) -> Any:
        _check_lanes(op.weight.name, op.dst.width)
        if (taps := op.weight.columns) > (most := C.constants["MAX_TAPS"]):
            raise ModelError(f"{op.weight.name} has {taps} taps; at most {most} are supported.")
        return C.Convolve(
            **self._values(op),
            history=self.recurrents[op.state],
            src_width=op.src.width,
            weight_type=op.weight.type.code,
            dilation=op.dilation,
            heads=op.heads,
            gain=op.gain,
        )

    def _delta_rule(self, op: ops.DeltaRule) -> Any:
        _check_head_size(op.head_size)
        return C.DeltaRule(
            **self._values(op),
            delta=self.recurrents[op.state],
            norm=self._norm(op.norm),
            key_heads=op.key_heads,
            grouped=op.grouped,
            sigmoid_gate=op.sigmoid_gate,
            gates_width=op.gates.width,
        )

    def _route(self, op: ops.Route) -> Any:
        _check_experts(op.logits.width)
        return C.Route(
            dst=self._at(op.dst),
            logits=self._at(op.logits),
            bias=self._at(op.bias),
            experts=op.logits.width,
            used=op.used,
            layer=op.layer,
            sigmoid=op.sigmoid,
            normalized=op.normalized,
            groups=op.groups,
            groups_used=op.groups_used,
            scale=op.scale,
        )

    def _experts(self, op: ops.Experts) -> Any:
        _check_experts(op.count)
        if CHOICES in self.addresses:
            parts = {"dst": RESULTS, "src": INPUTS, "choices": CHOICES}
            values = {name: self.addresses[part] for name, part in parts.items()}
        else:
            values = self._values(op)
        return C.Experts(
            **values,
            pointer_table=self.addresses[pointer_table(op.layer)],
            norm=self._norm(op.norm),
            stacks=tuple(
                self._matrix(each.tensor, 0, each.rows, bias=each.bias, multiplier=each.multiplier)
                for each in op.stacks
            ),
            count=op.count,
            used=op.used,
            activation=op.activation,
            warmed_rows=FORESEEN_ROWS * (CHOICES in self.addresses),
        )

    def _combine_experts(self, op: ops.CombineExperts) -> Any:
        used = op.choices.width // 2
        return C.CombineExperts(**self._values(op), width=op.dst.width, used=used, scale=op.scale)


def _shape(value: Value) -> dict[str, int]:
    return {"width": value.width, "per_output": value.per_output}


def _streams(every: Value, one: Value) -> dict[str, int]:
    return {"width": one.width, "streams": every.width // one.width}


def _check_lanes(name: str, width: int) -> None:
    if width % 16:
        raise ModelError(f"{name} has {width} channels; only multiples of 16 are supported.")


def _check_matrix(matrix: Tensor) -> None:
    if matrix.type not in SUPPORTED or matrix.columns % max(
        COLUMN_MULTIPLE, matrix.type.block_size
    ):
        raise ModelError(
            f"The CPU cannot multiply {matrix.name}, {matrix.type.name} with {matrix.columns} "
            "columns. Use another quantization of the model."
        )


def check_state(state: KvState, kv_type: str) -> None:
    size = state.head_size
    _check_head_size(size)
    if kv_type == "q8_0" and size % 32:
        raise ModelError(
            f"A q8_0 KV cache needs a head size that is a multiple of 32, not {size}. "
            "Pass --kv-type f16."
        )


def _check_head_size(size: int) -> None:
    if size > (most := C.constants["MAX_HEAD_SIZE"]) or size % 16:
        raise ModelError(
            f"The model's head size is {size}; only multiples of 16 up to {most} are supported."
        )


def _check_experts(count: int) -> None:
    if count > (most := C.constants["MAX_EXPERTS"]):
        raise ModelError(f"The model has {count} experts in a layer; at most {most} are supported.")
