"""Programs made from programs: with groups left out, with matrices of fewer bits, or a draft."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import count, groupby

from ntransformer.formats.quant import Q4_0, QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.program.ops import (
    Add,
    Attention,
    Convolve,
    DeltaRule,
    GatherRows,
    Group,
    Index,
    Linear,
    Op,
    Program,
    Recall,
    Remember,
    RmsNorm,
    RopeTable,
    Scale,
    Slice,
    StoreKv,
    Value,
    with_values,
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
    match last := program.ops[group.ops[-1]]:
        case Linear(residual=Value() as before) | Add(src=before):
            return before, last.dst
    raise ValueError(f"{group} does not end in a sum")


def has_separable_layers(program: Program) -> bool:
    """Whether each only adds to one residual stream, so that it can be left out by itself."""
    return not any(
        (isinstance(op, Scale) and op.weight)
        or (isinstance(op, Attention) and not op.stores)
        or isinstance(op, Slice)
        for op in program.ops
    )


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
    """Each dropped group hands its input on unchanged. The others keep their states' numbers."""
    passed: dict[Value, Value] = {}
    ops: list[Op] = []
    groups: list[Group] = []
    for group in program.groups:
        members = [program.ops[index] for index in group.ops]
        if group in dropped:
            before, after = residual_stream(program, group)
            passed[after] = passed.get(before, before)
            # The first group also makes its own input: the embedding, and any norm of that.
            made = next((at + 1 for at, op in enumerate(members) if op.dst == before), 0)
            ops += (op for at, op in enumerate(members) if at < made or isinstance(op, RopeTable))
        else:
            ops += (with_values(op, passed) for op in members)
            groups.append(replace(group, ops=range(len(ops) - len(members), len(ops))))
    return replace(program, ops=tuple(ops), groups=tuple(groups))


def without_layers(program: Program, layers: Collection[int]) -> Program:
    """Their states go too, so a draft is added only afterwards."""
    program = without_groups(program, {g for g in program.groups if g.layer in layers})
    paged = [op.state for op in program.ops if isinstance(op, Attention)]
    recurrent = [op.state for op in program.ops if isinstance(op, Convolve | DeltaRule)]

    def renumbered(op: Op) -> Op:
        if isinstance(op, Attention):
            return replace(op, state=paged.index(op.state))
        if isinstance(op, Convolve | DeltaRule):
            return replace(op, state=recurrent.index(op.state))
        return op

    return replace(
        program,
        ops=tuple(map(renumbered, program.ops)),
        states=tuple(program.states[state] for state in paged),
        recurrents=tuple(program.recurrents[state] for state in recurrent),
    )


def with_draft(program: Program, draft: Program) -> Program:
    """`draft` has the program's states. It is given the program's logits, and values of its own."""
    first = _next_id(program)
    names = {op.dst: replace(op.dst, id=first + op.dst.id) for op in draft.ops}
    names[draft.logits] = program.logits
    ops = tuple(with_values(op, names) for op in draft.ops)
    return replace(program, draft=replace(draft, ops=ops, logits=program.logits))


def with_head(program: Program, head: Program) -> Program:
    """Makes a draft head the program's draft. `head` has the program's states, and then its own.

    The head needs KV for every token, from the model's hidden state at the token before. So each
    pass ends with the head's ops as far as storing that, and remembers the last hidden state. The
    head's state is then kept, reused and saved with the model's, and never has to catch up.
    """
    (recall,) = (op for op in head.ops if isinstance(op, Recall))
    attention = next(op for op in head.ops if isinstance(op, Attention))
    before = [op for op in head.ops[: head.ops.index(attention)] if not isinstance(op, Index)]
    ids = count(_next_id(program))

    added: list[Op] = []
    if (hidden := program.hidden) is None:
        (last,) = (op for op in program.ops if isinstance(op, GatherRows))
        (output,) = (op for op in program.ops if isinstance(op, Linear) and op.src == last.dst)
        assert output.norm is not None
        hidden = Value(next(ids), last.src.width)
        added.append(RmsNorm(last.src, hidden, output.norm))
    names = {op.dst: replace(op.dst, id=next(ids)) for op in before}
    for op in (with_values(op, names) for op in before):
        added.append(replace(op, src=hidden) if isinstance(op, Recall) else op)
    qkv, angles = names[attention.qkv], names[attention.angles]
    added += (
        StoreKv(qkv, angles, Value(next(ids), 0), attention.heads, attention.kv, attention.state),
        Remember(hidden, Value(next(ids), 0), recall.state),
    )
    ops = (*program.ops, *added)
    groups = (*program.groups, Group("mtp", None, range(len(program.ops), len(ops))))
    return with_draft(Program(ops, groups, head.states, program.logits, head.recurrents), head)


def _next_id(program: Program) -> int:
    return 1 + max(op.dst.id for op in program.ops)
