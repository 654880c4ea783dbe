"""Fits the model, its draft and what is requantized into the one budget."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

from ntransformer.errors import BudgetError
from ntransformer.formats.quant import Q4_K
from ntransformer.planning.account import (
    Line,
    driver_line,
    reservations,
    total,
)
from ntransformer.planning.capacity import (
    BASE_TOKENS,
    FEW_CHECKPOINTS,
    JOURNAL_SHARE,
    STATE_SHARE,
    for_draft_model,
    with_checkpoints,
    with_frames,
    with_states,
)
from ntransformer.planning.context import Demand, grow
from ntransformer.planning.drafts import (
    Draft,
    HeadDraft,
    Importance,
    ModelDraft,
    SelfDraft,
    choose_self_draft,
    place_model_draft,
)
from ntransformer.planning.growth import LEVEL_SHARE
from ntransformer.planning.lending import wide_capacities, with_loan, with_wide_mailbox
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Budget, Placement, Tier, Workspace, op_sizes
from ntransformer.planning.tiering import CHUNK_SHARE, Split, TooSmallError, divide_device, settle
from ntransformer.program.batch import PAGE_SIZE, Capacity
from ntransformer.program.ops import Program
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
    parallel: int = 1
    guesses: int | None = 0
    """That the journal must hold. None: there is no speculation."""
    offload: bool = True
    wide_mailbox: bool = True
    layer_caps: Mapping[Tier, int] = field(default_factory=dict)
    """A tier holds at most so many layers' worth of weights."""
    draft_tokens: int = 0
    """That a draft model should have KV for."""
    least_pages: int | None = None
    idle_share: float = 0.0
    """Both are `Demand`'s."""


PLAIN = Modes()

NEARLY_AS_LONG = 0.9


def lay_out(
    program: Program, budget: Budget, wanted: Capacity, workspace: Workspace, modes: Modes = PLAIN
) -> tuple[Placement, Draft | None]:
    """Adds states to `wanted`, and may cut its rows and pages. `program` may have a draft head.

    There is no `SelfDraft` if the whole model is resident, since it would be the model.
    """
    wanted = replace(
        wanted, rows=max(wanted.rows, modes.tree_rows), outputs=max(wanted.outputs, modes.tree_rows)
    )
    demand = Demand(modes.parallel, modes.least_pages, modes.idle_share)
    least = PAGE_SIZE * (modes.least_pages or wanted.pages)
    whole, refusal = wanted.pages * PAGE_SIZE, None

    def grown_from(tokens: int) -> tuple[Placement, Draft | None] | None:
        placement, draft = _with_base(program, budget, wanted, workspace, modes, tokens)
        model = draft if isinstance(draft, ModelDraft) else None
        grown = grow(placement, model, workspace, demand)
        return grown and (grown[0], grown[1] or draft)

    # Less KV comes before the weights only if they leave no room, and more only if it cannot grow.
    lower = [BASE_TOKENS >> n for n in range(4) if not n or BASE_TOKENS >> n >= least]
    higher = [BASE_TOKENS << n for n in range(1, (least // BASE_TOKENS).bit_length())]
    # Nothing that a self-draft reads can step down.
    first = [whole] * (modes.self_spec is not None and modes.least_pages is None)
    for tokens in (*first, *lower, *higher, least):
        if refusal and BASE_TOKENS < refusal[0] < tokens != least:
            continue
        try:
            found = grown_from(tokens)
        except TooSmallError as error:
            refusal = tokens, error
            continue
        if not found:
            continue
        usual = found[0]
        if tokens > lower[-1] and _nearly_fits(usual):
            with suppress(TooSmallError):
                lean = grown_from(lower[-1])
                if lean and not _shortfall(lean[0]) and _is_as_long(lean[0], usual):
                    return lean
        if fewer := _without_passed_windows(usual, tokens):
            with suppress(TooSmallError):
                if (lean := grown_from(fewer)) and _is_as_long(lean[0], usual):
                    return lean
        return found
    assert refusal is not None
    raise refusal[1]


def _nearly_fits(placement: Placement) -> bool:
    """A dense model that streams only for the sake of KV that a short chat does not need."""
    kv = placement.frames * placement.work.frames.nbytes
    return not placement.experts and 0 < _shortfall(placement) <= kv


def _without_passed_windows(placement: Placement, tokens: int) -> int | None:
    """As many tokens in every layer as take the frames that decoding reads at that depth.

    Only a long prompt's pass needs the rest, and weights can step down for that. None if the
    weights have no use for the room, or would gain less than a level gives up.
    """
    layout = placement.work.frames
    frames = layout.frames_read(tokens)
    gain = (placement.frames - frames) * layout.nbytes
    level = LEVEL_SHARE * placement.budget.limits[placement.device_tier]
    if not (layout.windowed and _shortfall(placement)) or gain < level:
        return None
    return PAGE_SIZE * -(-frames // layout.parts)


def _is_as_long(lean: Placement, usual: Placement) -> bool:
    return lean.capacity.context >= NEARLY_AS_LONG * usual.capacity.context


def _with_base(
    program: Program,
    budget: Budget,
    wanted: Capacity,
    workspace: Workspace,
    modes: Modes,
    tokens: int,
) -> tuple[Placement, Draft | None]:
    """The weights, beside KV for so many tokens."""

    def attempt(ample: int, checkpoints: int) -> tuple[Placement, Draft | None]:
        within = partial(_lay_out, program, budget, workspace, modes, ample, checkpoints, tokens)
        placement, draft = within(wanted)
        for wide in wide_capacities(placement, wanted, wanted.pages * PAGE_SIZE):
            with suppress(TooSmallError):
                wider, its_draft = within(wide)
                scratch = replace(wider.capacity, own_rows=0, frames=0, states=0, journal=0)
                if lending := with_loan(wider, workspace(wider.program, scratch)):
                    placement = with_wide_mailbox(lending) if modes.wide_mailbox else lending
                    draft = its_draft
                    break
        return placement, draft

    if not (program.recurrents or (modes.draft_model and modes.draft_model.recurrents)):
        return attempt(0, 0)
    limit = budget.limits[budget.device_tier]
    with suppress(TooSmallError):
        ample = attempt(limit, FEW_CHECKPOINTS)
        # Spare states must not be what pushes a weight off the device.
        if 0 < _shortfall(ample[0]) <= limit * (STATE_SHARE + JOURNAL_SHARE + CHUNK_SHARE):
            lean = attempt(0, FEW_CHECKPOINTS)
            return ample if _shortfall(lean[0]) else lean
        return ample
    for checkpoints in (FEW_CHECKPOINTS, 2, 1):
        with suppress(TooSmallError):
            return attempt(0, checkpoints)
    return attempt(0, 0)


def _shortfall(placement: Placement) -> int:
    """About how much more of the device's memory would make every weight resident."""
    away = placement.matrix_bytes(placement.tiers) - placement.tier_bytes[placement.device_tier]
    for pool in placement.experts:
        away += (pool.count - (pool.vram if placement.on_gpu else pool.ram)) * pool.slot_bytes
    return max(1, away - placement.device_ring) if away else 0


def _lay_out(
    program: Program,
    budget: Budget,
    workspace: Workspace,
    modes: Modes,
    ample: int,
    checkpoints: int,
    tokens: int,
    wanted: Capacity,
) -> tuple[Placement, Draft | None]:
    """States beyond the fewest are sized for a device of `ample` bytes."""
    device, everything = budget.device_tier, range(len(program.ops))
    streamed_as = with_matrices(program, everything, Q4_K) if modes.requantize else program

    def sized(each: Program, capacity: Capacity) -> Capacity:
        capacity = with_states(capacity, each, modes.parallel, modes.guesses, ample)
        capacity = with_checkpoints(capacity, modes.parallel, checkpoints)
        return with_frames(capacity, each, modes.parallel, tokens)

    @cache
    def draft_model(capacity: Capacity) -> ModelDraft | None:
        if (second := modes.draft_model) is None:
            return None
        own = for_draft_model(sized(second, capacity), second, modes.parallel, modes.draft_tokens)
        return place_model_draft(second, budget, own, workspace(second, own))

    @cache
    def workspace_of_model(capacity: Capacity) -> int:
        own = workspace(program, capacity)
        return max(own, workspace(streamed_as, capacity)) if modes.requantize else own

    def lines(each: Program, capacity: Capacity, nbytes: int) -> list[Line]:
        own, second = reservations(each, device, capacity, nbytes), draft_model(capacity)
        return [driver_line(budget), *own, *(second.account if second else ())]

    @cache
    def reserved(capacity: Capacity) -> list[Line]:
        return lines(program, capacity, workspace_of_model(capacity))

    capacity, split = divide_device(
        program,
        streamed_as,
        budget,
        sized(program, wanted),
        reserved,
        tree_rows=modes.tree_rows,
        deep_ring=modes.draft_model is not None,
    )
    draft: Draft | None = draft_model(capacity)
    if modes.self_spec is not None and split.ring:
        final, split, draft = _with_self_draft(
            program, streamed_as, budget, capacity, split, reserved(capacity), workspace, modes
        )
    else:
        final = _mixed(program, streamed_as, split.kept)
    needed = workspace_of_model(capacity) if final is program else workspace(final, capacity)
    placement = settle(
        final,
        budget,
        capacity,
        needed,
        split,
        lines(final, capacity, needed),
        layer_caps=modes.layer_caps,
        offload=modes.offload,
    )
    return placement, HeadDraft.of(placement) if program.draft else draft


def _mixed(program: Program, streamed_as: Program, kept: frozenset[int]) -> Program:
    if streamed_as is program:
        return program
    ops = (program.ops[i] if i in kept else op for i, op in enumerate(streamed_as.ops))
    return replace(program, ops=tuple(ops))


def _with_self_draft(
    program: Program,
    streamed_as: Program,
    budget: Budget,
    capacity: Capacity,
    split: Split,
    lines: list[Line],
    workspace: Workspace,
    modes: Modes,
) -> tuple[Program, Split, SelfDraft]:
    sizes, device = op_sizes(program), budget.device_tier
    output = {op for g in program.groups if g.layer is None for op in g.ops if op in sizes}
    # Low-bit copies make more weights stream. They must not push any from RAM to the slower disk.
    most_streamed = None
    if device == Tier.VRAM:
        most_streamed = budget.ram - total(lines, Tier.RAM) - footprint(program.vectors)
    room = budget.limits[device] - total(lines, device) - split.ring
    reserved = max(workspace(each, capacity) for each in (program, streamed_as))
    while True:
        if not output <= split.kept or room < sum(sizes[op] for op in output):
            raise BudgetError(
                "--self-spec needs the model's head resident beside the ring, and the budget is "
                f"too small for that. Raise --{device}, or leave --self-spec out."
            )
        kept, draft = choose_self_draft(
            program,
            streamed_as,
            modes.self_spec or {},
            room,
            most_streamed,
            low_bit_copies=modes.low_bit_copies,
        )
        final = replace(_mixed(program, streamed_as, kept), draft=draft.program)
        needed = workspace(final, capacity)
        if needed <= reserved:
            return final, Split(kept, split.ring), draft
        room, reserved = room - (needed - reserved), needed
