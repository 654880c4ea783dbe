"""A placement, with where each row count is computed and how quickly."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ntransformer.planning.account import Line, account, driver_line
from ntransformer.planning.capacity import frames_needed
from ntransformer.planning.cost import (
    Cost,
    Step,
    choose_offloaded,
    cost,
    draft_cost,
    far_rate,
    frames_read,
)
from ntransformer.planning.drafts import Draft, ModelDraft
from ntransformer.planning.experts import ExpertPool
from ntransformer.planning.growth import room
from ntransformer.planning.misses import Dealing, all_for_cpu, choose_dealing
from ntransformer.planning.pinning import as_copied, fetches_experts, reads_far_pages
from ntransformer.planning.placement import Placement, Tier, repeats
from ntransformer.planning.rates import MANY_ROWS, Rates
from ntransformer.planning.tiering import MAILBOX_ROWS
from ntransformer.planning.work import Work
from ntransformer.program.memory import align
from ntransformer.program.ops import Experts, Group, matrices
from ntransformer.program.rewrites import Requantized

DEPTH_UNIT, MOST_REMEMBERED = 64, 1 << 14

SWAP_SHARE = 1 / 4
"""Of a pass, the time that the link may spend on trading experts. It takes RAM from the CPU."""

REFILL_SHARE = 3 / 4
"""The same for filling the slots that a wide pass has borrowed, which pays at once."""

WIDE_DEAL = 0.85
"""Of the time of copying every expert, what dealing a wide pass must promise. It takes longer than
that while the cache holds the wrong experts, and the copying does not."""


@dataclass(frozen=True, slots=True)
class Share:
    """The part of one group that lies in one tier."""

    kind: str
    layer: int | None
    tier: Tier
    nbytes: int
    offloaded: bool


@dataclass(frozen=True)
class Plan:
    """The three byte counts are weights only, and add up to the model."""

    vram_bytes: int
    ram_bytes: int
    disk_bytes: int
    predicted_decode_tok_s: float
    bottleneck: str
    placement: Placement = field(repr=False)
    rates: Rates = field(repr=False)
    offloaded: Mapping[int, tuple[Group, ...]] = field(repr=False, compare=False)
    """The groups that the CPU computes, for batches of up to each number of rows."""
    decode: Cost = field(repr=False)
    """Of a pass of one row."""
    assumed: tuple[str, ...] = field(default=(), repr=False)
    """The rates that were given or guessed instead of measured, which makes this a projection."""
    draft: Draft | None = field(default=None, repr=False)
    why_no_draft: str | None = field(default=None, repr=False)
    """If there is one that was left out."""
    losses: tuple[str, ...] = field(default=(), repr=False)
    """What each lossy mode drops, a sentence or two for each."""
    notices: tuple[str, ...] = field(default=(), repr=False)
    """Of options that could not be followed as given."""
    cpu_assist: str = field(default="auto", repr=False)

    def cost(self, rows: int, depth: int = 0, sequences: int = 1, *, even: bool = False) -> Cost:
        """Of a pass of that many rows in all, of sequences that have `depth` tokens each.

        `even` says that no expert is likelier than another, which a trained router never does.
        """
        plan = self.for_step(Step(rows, depth, sequences))
        return cost(
            plan.placement,
            replace(self.rates, skew=0.0) if even else self.rates,
            plan.offloaded_at(rows),
            rows,
            depth=depth,
            sequences=sequences,
            dealing=plan.dealing(rows, depth),
        )

    def for_step(self, step: Step) -> "Plan":
        """At the level that such a pass runs at."""
        return self.at_level(self.level_for(frames_read(self.placement, step)))

    def level_for(self, frames: int) -> int:
        """The quickest for a pass that reads so many. A few in RAM may beat another level."""
        placement = self.placement
        if not (level := placement.level_with(frames)) or frames > placement.top.frames:
            return level
        below, there = self.at_level(level - 1), self.at_level(level)
        far = (frames - below.placement.frames) * placement.work.frames.nbytes
        saved = there.decode.seconds - below.decode.seconds - far / far_rate(self.rates)
        is_held = self._reads_far_pages and frames <= room(below.placement)
        return level - 1 if saved > 0 and is_held else level

    @property
    def top(self) -> "Plan":
        return self.at_level(self.placement.top.level)

    def at_level(self, level: int) -> "Plan":
        if level not in self._levels:
            found = self._with(self.placement.at(level), self.rates)
            vars(found)["_levels"] = self._levels
            self._levels[level] = found
        return self._levels[level]

    def at(self, rates: Rates) -> "Plan":
        """The same placement and draft, priced again."""
        return self._with(self.placement, rates)

    def _with(self, placement: Placement, rates: Rates) -> "Plan":
        priced = make_plan(placement, rates, self.cpu_assist, self.assumed)
        kept = ("draft", "why_no_draft", "losses", "notices")
        return replace(priced, **{name: getattr(self, name) for name in kept})

    def seconds(self, rows: int, depth: int = 0, sequences: int = 1) -> float:
        """Of a pass. This and `draft_seconds` are cheap enough to ask at every step."""
        return _recall(self._seconds, self._time_pass, rows, depth, sequences)

    def draft_seconds(self, rows: int, depth: int = 0, sequences: int = 1) -> float:
        """Of one step of the draft, or 0 if there is none."""
        return _recall(self._draft_seconds, self._time_draft, rows, depth, sequences)

    def offloaded_at(self, rows: int) -> tuple[Group, ...]:
        return next((self.offloaded[most] for most in self.offloaded if rows <= most), ())

    assisted_at = offloaded_at
    """Its name in release 0.1.0."""

    def dealing(self, rows: int, depth: int = 0, *, fetches: bool = True) -> Dealing | None:
        """How the CPU and the link share the experts that a GPU lacks. None: the link has all.

        Row counts up to a round number share one, since each has graphs of its own. The depth
        matters only to a wide pass, whose copies can hide behind its attention.
        """
        most, capacity = self.placement.mailbox_rows, self.placement.capacity
        if rows > most:
            return None
        if capacity.borrows(rows):
            step = Step(min(most, align(rows, capacity.own_rows)), align(depth, capacity.rows))
        else:
            step = Step(min(most, capacity.own_rows or most, 1 << (rows - 1).bit_length()))
        if (key := (step, fetches)) not in self._dealings:
            self._dealings[key] = _dealing(self.placement, self.rates, self.cpu_assist, *key)
        return self._dealings[key]

    @property
    def assisted(self) -> Mapping[int, tuple[Group, ...]]:
        """`offloaded`, under the name that release 0.1.0 gave it."""
        return self.offloaded

    @cached_property
    def cpu_takes_experts(self) -> bool:
        return self._expert_rows > 0

    @cached_property
    def mailbox_rows(self) -> int:
        """The most rows for which the CPU is handed anything."""
        return max(self._expert_rows, self.offloaded_rows)

    @cached_property
    def offloaded_rows(self) -> int:
        """The most for which it is handed any FFN."""
        counts = sorted(self.offloaded, reverse=True)
        return next((rows for rows in counts if self.offloaded[rows]), 0)

    @property
    def account(self) -> list[Line]:
        """Every allocation."""
        draft = self.draft.account if isinstance(self.draft, ModelDraft) else ()
        lines = (driver_line(self.placement.budget), *account(self.placement), *draft)
        return [line for line in lines if line.nbytes]

    def most_swaps(self, pool: ExpertPool) -> int:
        """Between RAM and VRAM during one pass, as a rule."""
        share = SWAP_SHARE * len(pool.runs) / len(self.placement.program.experts)
        link = as_copied(self.placement, self.rates).link
        affordable = share * self.decode.seconds * link / (2 * pool.expert_bytes)
        return int(min(max(1, affordable), pool.swapping))

    def most_refills(self, pool: ExpertPool) -> int:
        """Of empty slots of VRAM, during one pass."""
        link = as_copied(self.placement, self.rates).link
        affordable = REFILL_SHARE * self.decode.seconds * link / pool.expert_bytes
        return int(min(max(1, affordable), pool.lent))

    @property
    def draft_bytes(self) -> int:
        """Device memory that only drafting uses: a model and its KV, a head, or low-bit copies."""
        return self.draft.nbytes if self.draft else 0

    @property
    def kv_bytes(self) -> int:
        """The most that sequences hold between two passes, in whichever memory."""
        layout = self.placement.work.frames
        return frames_needed(layout, self.placement.capacity, in_pass=False) * layout.nbytes

    def shares(self) -> list[Share]:
        """The map of the tiers. Cached experts are shown as if spread evenly over the layers."""
        placement, again = self.placement, repeats(self.placement.program)
        dense = [
            Share(g.kind, g.layer, tier, placement.matrix_bytes(ops), g in self.offloaded_at(1))
            for g in placement.program.groups
            for tier in Tier
            if (ops := [op for op in g.ops if placement.tiers.get(op) == tier and op not in again])
        ]
        program = placement.program
        numbers = {
            op.layer: group.layer
            for group in program.groups
            for op in (program.ops[index] for index in group.ops)
            if isinstance(op, Experts)
        }
        experts = [
            Share(
                "experts" if op.layer in numbers else "mtp",
                numbers.get(op.layer),
                tier,
                count * pool.expert_bytes // len(pool.ops),
                tier == Tier.RAM and self.decode.cpu_bytes > self.decode.link_bytes,
            )
            for pool in placement.experts
            for op in pool.ops
            for tier, count in zip(Tier, (pool.vram, pool.ram, pool.disk), strict=True)
            if count
        ]
        return dense + experts

    @cached_property
    def _levels(self) -> dict[int, "Plan"]:
        return {self.placement.level: self}

    @cached_property
    def _reads_far_pages(self) -> bool:
        return reads_far_pages(self.placement, self.rates)

    @cached_property
    def _seconds(self) -> dict[Step, float]:
        return {}

    @cached_property
    def _draft_seconds(self) -> dict[Step, float]:
        return {}

    @cached_property
    def _dealings(self) -> dict[tuple[Step, bool], Dealing | None]:
        return {}

    @cached_property
    def _expert_rows(self) -> int:
        counts = range(self.placement.mailbox_rows, 0, -1) if self.placement.experts else ()
        return next((rows for rows in counts if self.dealing(rows)), 0)

    @cached_property
    def _draft_work(self) -> Work | None:
        draft = self.placement.program.draft
        return Work.of(draft, self.placement.capacity.kv_type) if draft else None

    def _time_pass(self, step: Step) -> float:
        return self.cost(*step).seconds

    def _time_draft(self, step: Step) -> float:
        if isinstance(self.draft, ModelDraft):
            placement = self.draft.placement
            step = step._replace(depth=min(step.depth, placement.capacity.context))
            return draft_cost(placement, placement.work, self.rates, step, None).seconds
        if self._draft_work is None:
            return 0.0
        there = self.for_step(step)
        dealing = there.dealing(step.rows, step.depth)
        return draft_cost(there.placement, self._draft_work, self.rates, step, dealing).seconds


class _Offloaded(Mapping[int, tuple[Group, ...]]):
    """For every number of rows that the mailbox holds.

    Each is chosen when first asked for, since most plans are only compared with others.
    """

    def __init__(self, placement: Placement, rates: Rates, cpu_assist: str) -> None:
        most = 0 if cpu_assist == "off" else min(MAILBOX_ROWS, placement.mailbox_rows)
        self._chosen: dict[int, tuple[Group, ...] | None] = dict.fromkeys(range(1, most + 1))
        self._placement, self._rates, self._forced = placement, rates, cpu_assist == "on"

    def __getitem__(self, rows: int) -> tuple[Group, ...]:
        if (groups := self._chosen[rows]) is None:
            groups = self._chosen[rows] = self._choose(rows)
        return groups

    def _choose(self, rows: int) -> tuple[Group, ...]:
        """A power of two chooses freely. Any other count lies halfway between two rounder ones."""
        step, known = rows & -rows, []
        if rows not in (step, len(self)):
            known = [self[min(rows + step, len(self))], self[rows - step]]
            if known[0] == known[1]:
                return known[0]
        forced = self._forced and rows == 1
        return choose_offloaded(self._placement, self._rates, rows, forced=forced, known=known)

    def __iter__(self) -> Iterator[int]:
        return iter(self._chosen)

    def __len__(self) -> int:
        return len(self._chosen)


def make_plan(
    placement: Placement, rates: Rates, cpu_assist: str = "auto", assumed: tuple[str, ...] = ()
) -> Plan:
    """Prices a placement."""
    offloaded = _Offloaded(placement, rates, cpu_assist)
    dealing = _dealing(placement, rates, cpu_assist, Step())
    decode = cost(placement, rates, offloaded.get(1, ()), dealing=dealing)
    program = placement.program
    held = dict.fromkeys((*program.vectors, *placement.draft_matrices), placement.device_tier)
    held = {t: tier for t, tier in held.items() if not isinstance(t, Requantized)}
    held |= placement.table_tiers
    for op, tier in placement.tiers.items():
        held |= dict.fromkeys(matrices(program.ops[op]), tier)
    vram, ram, disk = (sum(t.nbytes for t in held if held[t] == tier) for tier in Tier)
    for pool in placement.experts:
        vram += pool.vram * pool.expert_bytes
        ram += pool.ram * pool.expert_bytes
        disk += pool.disk * pool.expert_bytes
    return Plan(
        vram_bytes=vram,
        ram_bytes=ram,
        disk_bytes=disk,
        predicted_decode_tok_s=1 / decode.seconds,
        bottleneck=decode.bottleneck,
        placement=placement,
        rates=rates,
        offloaded=offloaded,
        decode=decode,
        assumed=assumed,
        cpu_assist=cpu_assist,
    )


def _dealing(
    placement: Placement, rates: Rates, cpu_assist: str, step: Step, fetches: bool = True
) -> Dealing | None:
    rows = step.rows
    if cpu_assist == "off" or rows > placement.mailbox_rows or not placement.caches_experts:
        return None
    forced = cpu_assist == "on" and rows <= MANY_ROWS
    if forced:
        return all_for_cpu(placement, rows)
    fetches = fetches and fetches_experts(placement, rates)
    dealing = choose_dealing(placement, as_copied(placement, rates), rows, fetches=fetches)
    if dealing is None or not dealing.borrows:
        return dealing
    dealt, swept = (
        cost(placement, rates, (), rows, depth=step.depth, dealing=way).seconds
        for way in (dealing, None)
    )
    return dealing if dealt < WIDE_DEAL * swept else None


def _recall(
    known: dict[Step, float], time: Callable[[Step], float], rows: int, depth: int, sequences: int
) -> float:
    """The depth is cut to four bits, so that a sequence asks for the same step many times over."""
    unit = max(DEPTH_UNIT, 1 << depth.bit_length() >> 4)
    step = Step(rows, depth // unit * unit, sequences)
    if step not in known:
        if len(known) >= MOST_REMEMBERED:
            known.clear()
        known[step] = time(step)
    return known[step]
