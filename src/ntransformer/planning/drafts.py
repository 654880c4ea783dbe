"""What drafts: a second, resident model, the model's own head, or its resident part."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import ClassVar

from ntransformer.formats.quant import Q2_K, Q3_K, Q4_0, Q4_K, QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.account import Line, account, total
from ntransformer.planning.experts import matrix_bytes, pools_of
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import (
    Budget,
    Placement,
    Tier,
    op_sizes,
    ops_reading,
    with_repeats,
)
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Experts, Group, Program, matrices
from ntransformer.program.rewrites import (
    with_draft,
    with_fewer_bits,
    with_matrices,
    without_groups,
)

Importance = Mapping[tuple[str, int | None], float]
"""By a group's kind and layer: the square of what it adds, as a share of the hidden state's."""

LOW_BIT_TYPES = (Q2_K, Q3_K, Q4_K)
LOW_BIT_SHARE = 0.7
"""A low-bit copy larger than this share of its matrix saves too little to stream for."""

_SQUARED_ERRORS = MappingProxyType({Q4_K: 0.005, Q4_0: 0.007, Q3_K: 0.023, Q2_K: 0.088})
"""Of one product with normally distributed weights, as a share of its square."""

_PRODUCTS = 2
"""How many such errors add up in a group's result."""


@dataclass(frozen=True)
class ModelDraft:
    kind: ClassVar[str] = "model"
    placement: Placement

    @cached_property
    def account(self) -> list[Line]:
        return [line._replace(item=f"draft {line.item}") for line in account(self.placement)]

    @property
    def nbytes(self) -> int:
        return total(self.account, self.placement.device_tier)

    def __str__(self) -> str:
        return f"The draft model is resident, with its own KV ({self.nbytes / 2**20:,.0f} MiB)."


@dataclass(frozen=True, slots=True)
class HeadDraft:
    """The model's draft head (MTP). `program` runs on the target's executor."""

    kind: ClassVar[str] = "head"
    program: Program
    nbytes: int
    """Of its own matrices, which are resident."""
    expert_bytes: int
    """Its experts are one more layer of the model's."""

    @classmethod
    def of(cls, placement: Placement) -> "HeadDraft":
        program = placement.program
        assert program.draft is not None
        in_pass = (op for group in program.groups if group.kind == "mtp" for op in group.ops)
        own = [*placement.draft_matrices, *(m for op in in_pass for m in matrices(program.ops[op]))]
        experts = (op for op in program.draft.ops if isinstance(op, Experts))
        expert_bytes = sum(op.count * sum(matrix_bytes(op)) for op in experts)
        return cls(program.draft, footprint(own), expert_bytes)

    def __str__(self) -> str:
        experts = f", and its experts ({self.expert_bytes / 2**20:,.0f} MiB) lie with the model's"
        return (
            f"The draft head (MTP) is resident ({self.nbytes / 2**20:,.0f} MiB)"
            f"{experts if self.expert_bytes else ''}."
        )


@dataclass(frozen=True, slots=True)
class SelfDraft:
    """`program` runs on the target's executor, with its resident matrices and `low_bit_copies`."""

    kind: ClassVar[str] = "self"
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
            f"The draft has {made} low-bit copies of streamed matrices "
            f"({self.nbytes / 2**20:,.0f} MiB), and drops {len(self.dropped)} groups."
        )


Draft = ModelDraft | HeadDraft | SelfDraft


def place_model_draft(
    program: Program, budget: Budget, capacity: Capacity, workspace: int
) -> ModelDraft:
    """Wholly on the device. Its table stays in the file unless that is its output matrix too."""
    device = budget.device_tier
    tied = ops_reading(program, program.table)
    tiers = with_repeats(program, dict.fromkeys(op_sizes(program), device))
    table_tier = device if tied else Tier.DISK
    pools = tuple(
        replace(pool, vram=pool.count) if device == Tier.VRAM else replace(pool, ram=pool.count)
        for pool in pools_of(program)
    )
    placement = Placement(program, budget, capacity, workspace, tiers, table_tier, 0, 0, pools)
    return ModelDraft(placement)


@dataclass(frozen=True, slots=True)
class _Form:
    """One way for the draft to hold a group: not at all, as a low-bit copy, or as it is."""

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
    """The ops that stay on the device, and the draft. `room` must hold the output matrix.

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
    attached = with_draft(program, without_groups(draft, set(dropped))).draft
    assert attached is not None
    return frozenset(kept), SelfDraft(attached, tuple(made), dropped)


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
