"""Programs made from programs: with groups left out, or with matrices of fewer bits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from ntransformer.formats.quant import Q4_0, QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.program.ops import (
    Angles,
    Attention,
    Embed,
    Group,
    Linear,
    Op,
    Pick,
    Program,
    Value,
    operands,
)


@dataclass(frozen=True, slots=True)
class Requantized(Tensor):
    """A matrix that is in no file, but is made from `source` when it is loaded."""

    source: Tensor = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class Layer:
    number: int
    ops: range
    input: Value
    output: Value


def with_fewer_bits(matrix: Tensor, type: QuantType) -> Tensor:
    """The matrix as `type`, or as Q4_0 if its rows do not divide; itself if that saves nothing."""
    if matrix.columns % type.block_size:
        type = Q4_0
    if type.row_bytes(matrix.columns) >= matrix.row_bytes:
        return matrix
    return Requantized(f"{matrix.name} as {type.name}", type, matrix.shape, source=matrix)


def with_matrices(program: Program, ops: Collection[int], type: QuantType) -> Program:
    """Gives those ops' matrices fewer bits."""
    changed = (
        replace(op, weights=tuple(with_fewer_bits(weight, type) for weight in op.weights))
        if index in ops and isinstance(op, Linear)
        else op
        for index, op in enumerate(program.ops)
    )
    return replace(program, ops=tuple(changed))


def residual_stream(program: Program, group: Group) -> tuple[Value, Value]:
    """What a layer's group adds its result to, and the sum."""
    last = program.ops[group.ops[-1]]
    if not isinstance(last, Linear) or last.residual is None:
        raise ValueError(f"{group} does not end in a sum")
    return last.residual, last.dst


def layers_of(program: Program) -> list[Layer]:
    layers = []
    for number, members in groupby(program.groups, lambda group: group.layer):
        if number is not None:
            groups = list(members)
            first, last = (residual_stream(program, group) for group in (groups[0], groups[-1]))
            ops = range(groups[0].ops.start, groups[-1].ops.stop)
            layers.append(Layer(number, ops, first[0], last[1]))
    return layers


def without_groups(program: Program, dropped: Collection[Group]) -> Program:
    """Each dropped group hands its input on unchanged. The others keep their KV states' numbers."""
    passed: dict[Value, Value] = {}
    ops: list[Op] = []
    groups: list[Group] = []
    for group in program.groups:
        members = [program.ops[index] for index in group.ops]
        if group in dropped:
            before, after = residual_stream(program, group)
            passed[after] = passed.get(before, before)
            ops += (op for op in members if isinstance(op, Embed | Angles))
        else:
            ops += (_with_values(op, passed) for op in members)
            groups.append(replace(group, ops=range(len(ops) - len(members), len(ops))))
    return replace(program, ops=tuple(ops), groups=tuple(groups))


def without_layers(program: Program, layers: Collection[int]) -> Program:
    """Their KV goes too."""
    program = without_groups(program, {g for g in program.groups if g.layer in layers})
    used = [op.state for op in program.ops if isinstance(op, Attention)]
    ops = (
        replace(op, state=used.index(op.state)) if isinstance(op, Attention) else op
        for op in program.ops
    )
    return replace(program, ops=tuple(ops), states=tuple(program.states[state] for state in used))


def with_own_values(variant: Program, program: Program) -> Program:
    """Renames all of the variant's values but the logits, so that it shares none with `program`."""
    first = 1 + max(op.dst.id for op in program.ops)
    names = {op.dst: replace(op.dst, id=first + op.dst.id) for op in variant.ops[:-1]}
    return replace(variant, ops=tuple(_with_values(op, names) for op in variant.ops))


def side_by_side(program: Program, variant: Program) -> Program:
    """What to make an executor of, so that it can run either. It is never run itself.

    `variant` comes from `with_own_values` and has the program's head. The two never run at once, so
    their activations may overlap, except that the variant's head must not write the logits over
    its own input. A last op that reads that input keeps them apart.
    """
    *body, head = variant.ops
    if not isinstance(head, Linear):
        raise ValueError("the variant does not end in a head")
    reader = Pick(head.src, Value(-1, 1, per_output=True))
    return Program((*body, *program.ops, reader), (), program.states, program.logits)


def _with_values(op: Op, names: Mapping[Value, Value]) -> Op:
    values = ((name, each) for name, each in operands(op).items() if isinstance(each, Value))
    renamed: dict[str, Any] = {name: names.get(value, value) for name, value in values}
    return replace(op, **renamed)
