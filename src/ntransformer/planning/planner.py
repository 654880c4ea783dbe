"""`plan`: from programs, hardware and options to a `Plan`. It reads and measures nothing itself."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ntransformer.errors import BudgetError, ModelError
from ntransformer.options.loading import Options
from ntransformer.planning.capacity import BASE_TOKENS, wanted_capacity
from ntransformer.planning.draft_worth import objection
from ntransformer.planning.drafts import Draft, Importance
from ntransformer.planning.layout import Modes, lay_out
from ntransformer.planning.losses import describe_losses, redundant_layers
from ntransformer.planning.modes import DraftSource, choose_source, fit_modes, suits_kv_type
from ntransformer.planning.pinning import (
    FREE,
    Pinning,
    UnpinnedError,
    describe_pinning,
    lay_out_within,
    with_pinning,
)
from ntransformer.planning.placement import Budget, Placement, Tier, Workspace
from ntransformer.planning.plan import Plan, make_plan
from ntransformer.planning.rates import Rates
from ntransformer.planning.rounds import MOST_NODES
from ntransformer.planning.tiering import TooSmallError
from ntransformer.program.batch import PAGE_SIZE, Capacity, pages_for
from ntransformer.program.memory import align
from ntransformer.program.ops import Program
from ntransformer.program.rewrites import without_layers

CONTEXT_STEPS = 128
"""A refusal names the longest context that fits, to within this part of the one asked for."""

VRAM_STEP = 64 << 20
"""Where it has to be searched for, the smallest budget is found to within this."""

LEAST_CONTEXT = 512
"""With no -c, a budget that holds less is refused."""

IDLE_SHARE = 0.5
"""With no --ram, idle conversations leave the rest of the spare RAM to other programs."""


@dataclass(frozen=True, slots=True)
class Programs:
    model: Program
    context: int
    """That the model was trained on."""
    draft_model: Program | None = None
    add_head: Callable[[Program], Program] | None = None
    """If the model has a draft head. It is attached after any layers have been dropped."""
    importance: Importance | None = None
    cosines: Mapping[int, float] = field(default_factory=dict)
    """Both come from calibration."""


@dataclass(frozen=True, slots=True)
class Hardware:
    budget: Budget
    workspace: Workspace
    rates: Callable[[Placement], Rates]
    """Those that a placement needs."""
    assumed: tuple[str, ...] = ()
    correct: Callable[[Rates], None] | None = None
    """Remembers them as passes have shown them to be."""
    pinning: Pinning = FREE


def plan(programs: Programs, hardware: Hardware, options: Options) -> Plan:
    """A draft that would not pay is left out, unless it is insisted on."""
    options, notices = fit_modes(options, programs.model, programs.context)
    source = _source(programs, options)

    def planned(source: DraftSource | None, rates: Rates | None = None) -> Plan:
        try:
            placement, draft = _place(programs, hardware, options, source)
        except (TooSmallError, UnpinnedError) as error:
            if source is not None and source.optional(options):
                raise
            raise _refusal(programs, hardware, options, source, error) from None
        rates = rates or hardware.rates(placement.top)
        rates = with_pinning(rates, hardware.pinning, placement, draft)
        slowed = describe_pinning(placement, rates, hardware.pinning, options.cpu_assist)
        return replace(
            make_plan(placement, rates, options.cpu_assist, hardware.assumed),
            draft=draft,
            losses=tuple(describe_losses(options, placement, programs.cosines)),
            notices=(*notices, *_without_reuse(placement), *slowed),
        )

    if source is None:
        return planned(None)
    try:
        drafting = planned(source)
    except (BudgetError, ModelError) as error:
        named = isinstance(error, ModelError) and options.draft_model is not None
        if named or not source.optional(options):
            raise
        if isinstance(error, ModelError):
            plain = planned(None)
            return replace(plain, notices=(*plain.notices, f"{error} It is left out."))
        reason = f"{source} is off: the budget has no room for a draft."
        return replace(planned(None), why_no_draft=reason)
    if options.draft_nodes or options.spec == "mtp":
        return drafting
    plain = planned(None, drafting.rates)
    if (
        drafting.placement.capacity.sequences
        < options.parallel
        <= plain.placement.capacity.sequences
    ):
        return replace(plain, why_no_draft=f"{source} is off: it leaves no room for --parallel.")
    why = objection(drafting, plain)
    return replace(plain, why_no_draft=f"{source} is off: {why}") if why else drafting


def fits(programs: Programs, hardware: Hardware, options: Options) -> bool:
    """Whether `plan` would find room. It asks for no rates."""
    options = fit_modes(options, programs.model, programs.context)[0]
    source = _source(programs, options)
    try:
        _place(programs, hardware, options, None if source and source.optional(options) else source)
    except BudgetError:
        return False
    return True


def _without_reuse(placement: Placement) -> Iterator[str]:
    capacity = placement.capacity
    if capacity.states and not (capacity.checkpoints or capacity.states_only_guess):
        yield (
            "RAM has no room for a checkpoint of the recurrent states, so each turn of a chat "
            "reads the whole of it again, and saved prompts go unused. Raise --ram."
        )


def _source(programs: Programs, options: Options) -> DraftSource | None:
    return choose_source(
        options, has_model=programs.draft_model is not None, has_head=programs.add_head is not None
    )


def _place(
    programs: Programs, hardware: Hardware, options: Options, source: DraftSource | None
) -> tuple[Placement, Draft | None]:
    program, budget, context = programs.model, hardware.budget, options.context(programs.context)
    if options.skip_threshold is not None and programs.cosines:
        dropped = redundant_layers(programs.cosines, options.skip_threshold)
        program = without_layers(program, dropped)
    if source == DraftSource.HEAD and programs.add_head:
        program = programs.add_head(program)
    nodes = options.draft_nodes or (
        MOST_NODES if source in (DraftSource.MODEL, DraftSource.SELF) else 0
    )
    nodes = min(nodes, context * options.parallel)
    caps = {Tier.VRAM: options.max_vram_layers, Tier.RAM: options.max_ram_layers}
    modes = Modes(
        tree_rows=nodes + 1 if nodes and options.spec != "off" else 0,
        draft_model=programs.draft_model if source == DraftSource.MODEL else None,
        self_spec=(programs.importance or {}) if source == DraftSource.SELF else None,
        low_bit_copies=options.low_bit_copies,
        requantize=options.requant_q4k,
        parallel=options.parallel,
        guesses=None if options.spec == "off" else options.draft_nodes or 0,
        offload=options.cpu_assist != "off",
        layer_caps={tier: cap for tier, cap in caps.items() if cap is not None},
        draft_tokens=options.kv_tokens or options.parallel * min(context, BASE_TOKENS),
        least_pages=_least_pages(options, context),
        idle_share=0 if options.kv_tokens else IDLE_SHARE if options.ram is None else 1,
    )
    wanted = wanted_capacity(options, context, on_gpu=budget.vram is not None)

    def placed(wanted: Capacity, modes: Modes) -> tuple[Placement, Draft | None]:
        return lay_out(program, budget, wanted, hardware.workspace, modes)

    return lay_out_within(hardware.pinning, placed, wanted, modes)


def _least_pages(options: Options, context: int) -> int | None:
    if options.ctx_size is not None:
        return None
    if options.kv_tokens:
        return pages_for(max(options.kv_tokens, min(context, BASE_TOKENS)))
    each = LEAST_CONTEXT if options.parallel == 1 else BASE_TOKENS
    return options.parallel * pages_for(min(context, each))


def _refusal(
    programs: Programs,
    hardware: Hardware,
    options: Options,
    source: DraftSource | None,
    error: BudgetError,
) -> BudgetError:
    """Names the budget that would do, and what would do in this one."""
    if options.requant_q4k and programs.importance is None:
        # Calibration will load the exact model, so the budget to name is that one's.
        try:
            _place(programs, hardware, options.exact(), source)
        except (TooSmallError, UnpinnedError) as exact:
            options, error = options.exact(), exact
    if isinstance(error, TooSmallError):
        error = _lowered(programs, hardware, options, source, error)
    ways = list(_ways_to_fit(programs, hardware, options))
    return BudgetError(f"{error} This one is enough with {', or '.join(ways)}." if ways else error)


def _lowered(
    programs: Programs,
    hardware: Hardware,
    options: Options,
    source: DraftSource | None,
    error: TooSmallError,
) -> TooSmallError:
    """The error counts on VRAM for all KV, but RAM can take what lies beyond the base."""
    budget = hardware.budget
    if error.memory != Tier.VRAM or options.parallel * (options.ctx_size or 0) <= BASE_TOKENS:
        return error

    def works(vram: int) -> bool:
        try:
            _place(programs, replace(hardware, budget=replace(budget, vram=vram)), options, source)
        except (TooSmallError, UnpinnedError):
            return False
        return True

    given = budget.limits[Tier.VRAM]
    sizes = range(align(given, VRAM_STEP), error.least, VRAM_STEP)
    found = sizes[bisect_left(sizes, True, key=works) :]
    return TooSmallError(Tier.VRAM, given, found[0], error.beside) if found else error


def _ways_to_fit(programs: Programs, hardware: Hardware, options: Options) -> Iterator[str]:
    def fits_in(context: int) -> bool:
        return fits(programs, hardware, replace(options, ctx_size=context))

    smaller_kv = replace(options, kv_type="q8_0")
    if (
        smaller_kv != options
        and suits_kv_type(programs.model, "q8_0")
        and fits(programs, hardware, smaller_kv)
    ):
        yield "--kv-type q8_0"
    fewer = replace(options, parallel=1, kv_tokens=None)
    if options.parallel > 1 and fits(programs, hardware, fewer):
        yield "--parallel 1"
    context = options.ctx_size or LEAST_CONTEXT
    context = min(context, programs.context)
    step = PAGE_SIZE * max(1, context // (PAGE_SIZE * CONTEXT_STEPS))
    shorter = range(step, context, step)
    if shorter and fits_in(shorter[0]):
        longest = shorter[bisect_left(shorter, True, 1, key=lambda each: not fits_in(each)) - 1]
        yield f"a shorter context, up to -c {longest}"
