"""What drafts: a second, resident model, or the resident part of the model itself."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from ntransformer.formats.quant import Q2_K, Q3_K, Q4_0, Q4_K, QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Budget, Placement, Tier, op_sizes
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Group, Program, matrices
from ntransformer.program.rewrites import (
    with_draft,
    with_fewer_bits,
    with_matrices,
    without_groups,
)
from ntransformer.program.states import KV_TYPES

Workspace = Callable[[Program, Capacity], int]
Importance = Mapping[tuple[str, int | None], float]
"""By a group's kind and layer: the square of what it adds, as a share of the hidden state's."""

DRAFT_ROWS, DRAFT_OUTPUTS = 256, 64
"""A draft model's largest batch: a chunk of the prompt, and a level of a tree."""

LOW_BIT_TYPES = (Q2_K, Q3_K, Q4_K)
LOW_BIT_SHARE = 0.7
"""A stand-in larger than this share of its matrix saves too little to be worth streaming for."""

_SQUARED_ERRORS = MappingProxyType({Q4_K: 0.005, Q4_0: 0.007, Q3_K: 0.023, Q2_K: 0.088})
"""Of one product with normally distributed weights, as a share of its square."""

_PRODUCTS = 2
"""How many such errors add up in a group's result."""


@dataclass(frozen=True, slots=True)
class ModelDraft:
    placement: Placement
    nbytes: int

    def __str__(self) -> str:
        return f"The draft model is resident, with its own KV ({self.nbytes / 2**20:,.0f} MiB)."


@dataclass(frozen=True, slots=True)
class SelfDraft:
    """`program` runs on the target's executor, with its resident matrices and `low_bit_copies`."""

    program: Program
    low_bit_copies: tuple[Tensor, ...]
    dropped: tuple[Group, ...]

    @property
    def nbytes(self) -> int:
        return footprint(self.low_bit_copies)

    def __str__(self) -> str:
        types = Counter(matrix.type.name for matrix in self.low_bit_copies)
        made = ", ".join(f"{count} {type}" for type, count in sorted(types.items())) or "no"
        return (
            f"The draft has {made} stand-ins for streamed matrices "
            f"({self.nbytes / 2**20:,.0f} MiB), and drops {len(self.dropped)} groups."
        )


def place_model_draft(
    program: Program, budget: Budget, target: Capacity, workspace: Workspace
) -> ModelDraft:
    """Wholly on the device. Its table stays in the file unless that is its head too."""
    rows = min(target.rows, max(DRAFT_ROWS, target.sequences))
    suits = all(s.head_size % KV_TYPES[target.kv_type].block_size == 0 for s in program.states)
    capacity = replace(
        target,
        rows=rows,
        outputs=min(target.outputs, max(DRAFT_OUTPUTS, target.sequences)),
        kv_type=target.kv_type if suits else "f16",
    )
    home, sizes = Tier.RAM if budget.vram is None else Tier.VRAM, op_sizes(program)
    tied = any(program.table in matrices(op) for op in program.ops)
    reserved = workspace(program, capacity)
    tiers = dict.fromkeys(sizes, home)
    placement = Placement(
        program, budget, capacity, reserved, tiers, home if tied else Tier.DISK, 0, 0
    )
    return ModelDraft(placement, reserved + sum(sizes.values()) + footprint(program.vectors))


@dataclass(frozen=True, slots=True)
class _Form:
    """One way for the draft to hold a group: not at all, as a stand-in, or as it is."""

    nbytes: int
    error: float
    type: QuantType | None = None
    resident: bool = False


def choose_self_draft(
    program: Program,
    streamed_as: Program,
    importance: Importance,
    room: int,
    most_streamed: int | None,
    *,
    low_bit_copies: bool,
) -> tuple[frozenset[int], SelfDraft]:
    """The ops that stay on the device, and the draft. `room` must hold the head.

    Every group starts out dropped, and each next byte goes where it removes the most error. So the
    groups that matter most stay as they are, and those that matter least get fewest bits or none.
    Before that, enough groups are made resident to hold the rest within `most_streamed`.
    """
    sizes, passing = op_sizes(program), op_sizes(streamed_as)
    body = [group for group in program.groups if group.layer is not None]
    kept = {op for g in program.groups if g.layer is None for op in g.ops if op in sizes}
    room -= sum(sizes[op] for op in kept)
    ladders = [
        _forms(program, streamed_as, g, importance.get((g.kind, g.layer), 1.0), low_bit_copies)
        for g in body
    ]
    chosen = [ladder[0] for ladder in ladders]

    streamed = sum(size for op, size in passing.items() if op not in kept)
    for index in sorted(range(len(body)), key=lambda i: -_gain(ladders[i][0], ladders[i][-1])):
        whole = ladders[index][-1]
        if most_streamed is not None and streamed > most_streamed and whole.nbytes <= room:
            chosen[index], room = whole, room - whole.nbytes
            streamed -= sum(passing.get(op, 0) for op in body[index].ops)
    while steps := [
        (_gain(now, form), index, form)
        for index, now in enumerate(chosen)
        for form in ladders[index]
        if 0 < form.nbytes - now.nbytes <= room
    ]:
        _, index, form = max(steps, key=lambda step: step[0])
        chosen[index], room = form, room - (form.nbytes - chosen[index].nbytes)

    forms = dict(zip(body, chosen, strict=True))
    kept |= {op for group in body if forms[group].resident for op in group.ops if op in sizes}
    draft, made = program, list[Tensor]()
    for type in LOW_BIT_TYPES:
        ops = {op for group in body if forms[group].type == type for op in group.ops}
        draft = with_matrices(draft, ops, type)
        made += (matrix for op in sorted(ops) for matrix in matrices(draft.ops[op]))
    dropped = tuple(group for group in body if not forms[group].nbytes)
    # What room is left is no use to the draft, but can still spare the stream.
    for op, size in sizes.items():
        if op not in kept and size <= room:
            kept.add(op)
            room -= size
    draft = with_draft(program, without_groups(draft, set(dropped))).draft
    return frozenset(kept), SelfDraft(draft, tuple(made), dropped)


def _gain(now: _Form, larger: _Form) -> float:
    return (now.error - larger.error) / (larger.nbytes - now.nbytes)


def _forms(
    program: Program, streamed_as: Program, group: Group, importance: float, low_bit_copies: bool
) -> list[_Form]:
    """From dropped to resident."""
    own, passing = (
        [m for i in group.ops for m in matrices(p.ops[i])] for p in (program, streamed_as)
    )
    forms = [_Form(0, importance)]
    for type in LOW_BIT_TYPES if low_bit_copies else ():
        made = [with_fewer_bits(matrix, type) for matrix in own]
        if all(m.nbytes <= LOW_BIT_SHARE * p.nbytes for m, p in zip(made, passing, strict=True)):
            error = _PRODUCTS * sum(_SQUARED_ERRORS[matrix.type] for matrix in made) / len(made)
            forms.append(_Form(footprint(made), importance * error, type))
    whole = _Form(footprint(own), 0.0, resident=True)
    return [*(form for form in forms if form.nbytes < whole.nbytes), whole]
