"""Turns each op into a kernel's name and its arguments, or refuses a shape that has no kernel."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest

from ntransformer.devices.cpu import library
from ntransformer.devices.cpu.workspace import Workspace
from ntransformer.errors import ModelError
from ntransformer.formats.quant import SUPPORTED
from ntransformer.formats.tensor import Tensor
from ntransformer.program.mailbox import CHOICES, FLAGS, INPUTS, RESULTS
from ntransformer.program.ops import (
    Attention,
    CombineExperts,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Gate,
    GatherRows,
    Linear,
    Norm,
    Op,
    QkNorm,
    RopeTable,
    Route,
    Value,
    pointer_table,
)
from ntransformer.program.states import KvState

# As in kernels/step.h.
MAX_HEAD_SIZE = 256
MAX_TAPS = 8
MAX_EXPERTS = 1024

COLUMN_MULTIPLE = 32
NO_WINDOW = 2**31 - 1
NO_RAMP = (-2, -1)


@dataclass(frozen=True, slots=True)
class Lowering:
    base: int
    layout: Workspace
    states: "ctypes.Array[library.Kv]"
    addresses: Mapping[str, int]

    def call(self, op: Op) -> tuple[str, ctypes.Structure]:
        match op:
            case Embed(table=table):
                _check_matrix(table)
                shape = (table.row_bytes, table.type.code, table.columns)
                return "embed", library.Embed(self._at(op.dst), *shape, op.scale)
            case RopeTable(rope=rope):
                turning = (rope.base, rope.scale, *(rope.ramp or NO_RAMP), rope.magnitude)
                return "angles", library.RopeTable(
                    *self._all(op.dst, rope.factors), *turning, rope.dims
                )
            case Linear():
                return "linear", self._linear(op)
            case QkNorm():
                return "heads", self._heads(op)
            case Attention():
                return "attention", self._attention(op)
            case Gate():
                _check_head_size(op.head_size)
                sizes = (op.dst.width, op.gates.width, op.head_size)
                return "gate", library.Gate(*self._all(op.dst, op.src, op.gates), *sizes)
            case Convolve():
                return "convolve", self._convolve(op)
            case DeltaRule():
                return "delta_rule", self._delta_rule(op)
            case Route():
                return "route", self._route(op)
            case Experts():
                return "experts", self._experts(op)
            case CombineExperts():
                parts = (op.dst, op.results, op.choices, op.shared, op.shared_gate, op.residual)
                used = op.choices.width // 2
                return "mix", library.CombineExperts(
                    *self._all(*parts), op.dst.width, used, op.scale
                )
            case GatherRows():
                return "pick", library.GatherRows(*self._all(op.dst, op.src), op.src.width)

    def _at(self, operand: Value | Tensor | None) -> int:
        if isinstance(operand, Value):
            return self.base + self.layout.values[operand]
        return 0 if operand is None else self.addresses[operand.name]

    def _all(self, *operands: Value | Tensor | None) -> list[int]:
        return [self._at(operand) for operand in operands]

    def _norm(self, norm: Norm | None) -> library.Norm:
        return library.Norm(self._at(norm.weight), norm.epsilon) if norm else library.Norm()

    def _matrix(self, weight: Tensor, data: int, bias: Tensor | None, rows: int) -> library.Matrix:
        _check_matrix(weight)
        return library.Matrix(data, self._at(bias), weight.row_bytes, weight.type.code, rows)

    def _linear(self, op: Linear) -> library.Linear:
        matrices = [
            self._matrix(weight, self._at(weight), bias, weight.rows)
            for weight, bias in zip_longest(op.weights, op.biases)
        ]
        return library.Linear(
            *self._all(op.dst, op.src, op.residual),
            norm=self._norm(op.norm),
            weights=(library.Matrix * len(matrices))(*matrices),
            weight_count=len(matrices),
            columns=op.src.width,
            width=op.dst.width,
            gated=op.gated,
            per_output=op.dst.per_output,
            scale=op.scale,
        )

    def _heads(self, op: QkNorm) -> library.QkNorm:
        _check_head_size(op.kv.head_size)
        norms = self._norm(op.query_norm), self._norm(op.key_norm)
        sizes = (op.heads, op.kv.heads, op.kv.head_size, op.halves)
        return library.QkNorm(*self._all(op.dst, op.src), *norms, *sizes, op.gated)

    def _attention(self, op: Attention) -> library.Attention:
        pointers = self._all(op.dst, op.qkv, op.angles, op.sinks)
        sizes = (op.heads, op.angles.width, min(op.kv.window or NO_WINDOW, NO_WINDOW))
        return library.Attention(*pointers, self.states[op.state], *sizes, op.scale)

    def _convolve(self, op: Convolve) -> library.Convolve:
        channels, taps = op.dst.width, op.weight.columns
        if taps > MAX_TAPS or channels % 16:
            raise ModelError(
                f"{op.weight.name} has {channels} channels of {taps} taps; only multiples of 16 "
                f"channels with up to {MAX_TAPS} taps are supported."
            )
        pointers = self._all(op.dst, op.src, op.weight)
        states = self.base + self.layout.recurrents[op.state]
        return library.Convolve(*pointers, states, channels, op.src.width, taps)

    def _delta_rule(self, op: DeltaRule) -> library.DeltaRule:
        _check_head_size(op.head_size)
        pointers = self._all(op.dst, op.qkv, op.gates, op.decay, op.decay_bias)
        states = self.base + self.layout.recurrents[op.state]
        sizes = (op.key_heads, op.heads, op.head_size, op.gates.width)
        return library.DeltaRule(*pointers, states, self._norm(op.norm), *sizes)

    def _route(self, op: Route) -> library.Route:
        _check_experts(op.logits.width)
        settings = (op.logits.width, op.used, op.layer, op.sigmoid, op.normalized, op.scale)
        return library.Route(*self._all(op.dst, op.logits, op.bias), *settings)

    def _experts(self, op: Experts) -> library.Experts:
        _check_experts(op.count)
        if FLAGS in self.addresses:
            values = [self.addresses[part] for part in (RESULTS, INPUTS, CHOICES)]
        else:
            values = self._all(op.dst, op.src, op.choices)
        stacks = [self._matrix(stack.tensor, 0, stack.bias, stack.rows) for stack in op.stacks]
        return library.Experts(
            *values,
            directory=self.addresses[pointer_table(op.layer)],
            norm=self._norm(op.norm),
            stacks=(library.Matrix * 3)(*stacks),
            count=op.count,
            used=op.used,
            limited=op.activation.name == "CLAMPED",
            limit=7,
        )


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
    if size % 16 or size > MAX_HEAD_SIZE:
        raise ModelError(
            f"The model's head size is {size}; only multiples of 16 up to {MAX_HEAD_SIZE} are "
            "supported."
        )


def _check_experts(count: int) -> None:
    if count > MAX_EXPERTS:
        raise ModelError(
            f"The model has {count} experts in a layer; at most {MAX_EXPERTS} are supported."
        )
