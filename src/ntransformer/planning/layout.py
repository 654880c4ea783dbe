"""Fits the model, its draft and what is requantized into the one budget."""

from dataclasses import dataclass, replace

from ntransformer.errors import BudgetError
from ntransformer.formats.quant import Q4_K
from ntransformer.planning.drafts import (
    Importance,
    ModelDraft,
    SelfDraft,
    Workspace,
    choose_self_draft,
    place_model_draft,
)
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import (
    Budget,
    DeviceMemory,
    Extras,
    Placement,
    Tier,
    divide_home,
    op_sizes,
    settle,
)
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Program, matrices
from ntransformer.program.rewrites import with_matrices


@dataclass(frozen=True, slots=True)
class Modes:
    tree_rows: int = 0
    """What one verification should hold."""
    draft_model: Program | None = None
    self_spec: Importance | None = None
    low_bit_copies: bool = True
    requantize: bool = False
    """Matrices that do not stay on the device become Q4_K, if that is smaller."""


def lay_out(
    program: Program, budget: Budget, wanted: Capacity, workspace: Workspace, modes: Modes
) -> tuple[Placement, ModelDraft | SelfDraft | None]:
    """There is no `SelfDraft` if the whole model is resident, since it would be the model."""
    wanted = replace(
        wanted, rows=max(wanted.rows, modes.tree_rows), outputs=max(wanted.outputs, modes.tree_rows)
    )
    everything = range(len(program.ops))
    streamed_as = with_matrices(program, everything, Q4_K) if modes.requantize else program

    def reserved(capacity: Capacity) -> int:
        own = workspace(program, capacity)
        return max(own, workspace(streamed_as, capacity)) if modes.requantize else own

    def draft_model(capacity: Capacity) -> ModelDraft | None:
        second = modes.draft_model
        return place_model_draft(second, budget, capacity, workspace) if second else None

    def draft_bytes(capacity: Capacity) -> int:
        return draft.nbytes if (draft := draft_model(capacity)) else 0

    extras = Extras(modes.tree_rows, draft_bytes if modes.draft_model else None, streamed_as)
    home = divide_home(program, budget, wanted, reserved, extras)
    if modes.self_spec is not None and home.ring:
        room = home.room + reserved(home.capacity)
        return _with_self_draft(program, streamed_as, budget, home, room, workspace, modes)
    final = _mixed(program, streamed_as, home.kept)
    placement = settle(final, budget, home, workspace(final, home.capacity))
    draft = draft_model(home.capacity)
    return placement, draft and _with_table_in_ram(draft, placement)


def _mixed(program: Program, streamed_as: Program, kept: frozenset[int]) -> Program:
    ops = (program.ops[i] if i in kept else op for i, op in enumerate(streamed_as.ops))
    return replace(program, ops=tuple(ops))


def _with_self_draft(
    program: Program,
    streamed_as: Program,
    budget: Budget,
    home: DeviceMemory,
    room: int,
    workspace: Workspace,
    modes: Modes,
) -> tuple[Placement, SelfDraft]:
    """`room` is for the weights and the workspace together."""
    sizes = op_sizes(program)
    head = {op for g in program.groups if g.layer is None for op in g.ops if op in sizes}
    # Stand-ins make more weights stream. They must not push any from RAM to the slower disk.
    most_streamed = None
    if budget.vram is not None:
        most_streamed = budget.ram - footprint(program.vectors)
    reserved = room - home.room
    while True:
        if not head <= home.kept or room - reserved < sum(sizes[op] for op in head):
            raise BudgetError(
                "--self-spec needs the model's head resident beside the ring, and the budget is "
                f"too small for that. Raise {'--ram' if budget.vram is None else '--vram'}, or "
                "leave --self-spec out."
            )
        kept, draft = choose_self_draft(
            program,
            streamed_as,
            modes.self_spec or {},
            room - reserved,
            most_streamed,
            low_bit_copies=modes.low_bit_copies,
        )
        final = _mixed(program, streamed_as, kept)
        needed = workspace(replace(final, draft=draft.program), home.capacity)
        if needed <= reserved:
            return settle(final, budget, replace(home, kept=kept), needed), draft
        reserved = needed


def _with_table_in_ram(draft: ModelDraft, target: Placement) -> ModelDraft:
    """If RAM is left over beside a GPU, which spares each of the draft's steps a read."""
    program = target.program
    held = [matrix for op in target.ops_in(Tier.RAM) for matrix in matrices(program.ops[op])]
    held += (*program.vectors, program.table, draft.placement.program.table)
    if not target.on_gpu or target.disk_ring or footprint(held) > target.budget.ram:
        return draft
    return replace(draft, placement=replace(draft.placement, table_tier=Tier.RAM))
