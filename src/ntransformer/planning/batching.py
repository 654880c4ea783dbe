"""How much memory to take from the resident weights and give to KV.

More sequences share a pass, but their KV pushes weights to a slower tier, which lengthens it.
"""

import math
from dataclasses import dataclass, replace

from ntransformer.errors import BudgetError
from ntransformer.planning.cost import cost
from ntransformer.planning.drafts import ModelDraft
from ntransformer.planning.placement import Placement, place
from ntransformer.planning.plan import Plan
from ntransformer.program.batch import PAGE_SIZE, Capacity
from ntransformer.program.memory import RecurrentLayout, kv_bytes

MOST_SEQUENCES = 256
"""Beyond this a pass is bound by arithmetic, so more would only cost memory."""

MOST_CONTEXTS = 8
TOLERANCE = 1.03
"""Predictions this close count as equal."""

# For a pipe that the plan had no use for, and so did not measure. Low, to err towards residence.
_SLOW_LINK, _SLOW_DISK = 6e9, 1e9


@dataclass(frozen=True, slots=True)
class Workload:
    sequences: int
    prompt_tokens: float
    new_tokens: float
    """Both are means."""
    shared_tokens: int = 0
    """How many tokens every prompt begins with. They are computed and held once."""

    def kv_tokens(self, parallel: int) -> int:
        shared = self.shared_tokens // PAGE_SIZE * PAGE_SIZE
        pages = math.ceil((self.prompt_tokens + self.new_tokens - shared) / PAGE_SIZE)
        return shared + min(parallel, self.sequences) * pages * PAGE_SIZE


def choose_parallel(plan: Plan, workload: Workload) -> int:
    """The fewest sequences at once that finish the workload about as soon as any number would.

    `plan` has scratch for `MOST_SEQUENCES`, KV for one context and one set of recurrent states.
    """
    counts = (*(2**n for n in range(9)), *(3 * 2**n for n in range(3, 7)))
    seconds = {
        parallel: _job_seconds(plan, workload, parallel)
        for parallel in {min(count, max(1, workload.sequences)) for count in counts}
    }
    best = min(seconds.values())
    return min(parallel for parallel in seconds if seconds[parallel] <= best * TOLERANCE)


def choose_contexts(plan: Plan) -> int:
    """For a server: as many whole contexts as leave a lone user's speed all but unchanged."""

    def seconds(contexts: int) -> float:
        placement = _with_room(plan, contexts, contexts * plan.placement.capacity.context)
        return _pass_seconds(plan, placement, 1) if placement else math.inf

    limit = seconds(1) * TOLERANCE
    counts = range(MOST_CONTEXTS, 1, -1) if limit < math.inf else ()
    return next((contexts for contexts in counts if seconds(contexts) <= limit), 1)


def _job_seconds(plan: Plan, workload: Workload, parallel: int) -> float:
    placement = _with_room(plan, parallel, workload.kv_tokens(parallel))
    if placement is None or parallel > placement.capacity.sequences:
        return math.inf
    steps = max(1.0, workload.new_tokens)
    rows = max(1.0, workload.prompt_tokens - workload.shared_tokens) + steps - 1
    passes = max(steps / parallel, rows / placement.capacity.rows)
    return passes * _pass_seconds(plan, placement, max(1, round(rows / passes)))


def _pass_seconds(plan: Plan, placement: Placement, rows: int) -> float:
    link, disk = plan.rates.link, plan.rates.disk
    rates = replace(
        plan.rates,
        link=link if link < math.inf else _SLOW_LINK,
        disk=disk if disk < math.inf else _SLOW_DISK,
    )
    return cost(placement, rates, rows=rows).seconds


def _with_room(plan: Plan, sequences: int, tokens: int) -> Placement | None:
    """None if that much KV leaves no room for the plan's rings, at their full depth."""
    old = plan.placement
    programs = [old.program]
    if isinstance(plan.draft, ModelDraft):
        programs.append(plan.draft.placement.program)

    def states(capacity: Capacity) -> int:
        return sum(
            kv_bytes(p, capacity) + RecurrentLayout.of(p).device_bytes(capacity) for p in programs
        )

    others = old.workspace + plan.draft_bytes - states(old.capacity)
    wanted = replace(old.capacity, pages=max(old.capacity.pages, -(-tokens // PAGE_SIZE)))
    if wanted.states:
        wanted = replace(wanted, sequences=sequences, states=sequences)
    try:
        new = place(old.program, old.budget, wanted, lambda capacity: others + states(capacity))
    except BudgetError:
        return None
    rings = [each.link_ring if each.on_gpu else each.disk_ring for each in (old, new)]
    return new if rings[1] >= rings[0] else None
