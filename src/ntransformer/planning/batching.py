"""How much memory to take from the resident weights and give to KV.

More sequences share a pass, but their KV pushes weights to a slower tier, which lengthens it.
Each candidate is planned just as it would be loaded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ntransformer.errors import BudgetError
from ntransformer.options.loading import Options
from ntransformer.planning.placement import Placement, op_sizes
from ntransformer.planning.plan import Plan
from ntransformer.planning.planner import Hardware, Programs, fits, plan
from ntransformer.planning.tiering import RING_DEPTH
from ntransformer.program.batch import PAGE_SIZE

BATCH_SIZES = (1024, 768, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 8, 4, 2)
"""Beyond the first a pass is bound by arithmetic or by its KV, so more would only cost memory."""

SMOOTH_BELOW = 256
"""Above it, the time also jumps with where the KV lies and with what a pass borrows."""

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

    def sized(self, options: Options, parallel: int) -> Options:
        return replace(options, parallel=parallel, kv_tokens=self.kv_tokens(parallel) or 1)


def choose_parallel(
    programs: Programs, hardware: Hardware, options: Options, workload: Workload
) -> int:
    """The fewest sequences at once that finish the workload about as soon as any number would."""
    alone, candidate = _candidates(programs, hardware, workload.sized(options, 1))
    counts = {min(count, workload.sequences) for count in BATCH_SIZES} - {0, 1}
    seconds = {1: _job_seconds(alone, workload, 1)}
    soonest = math.inf
    for parallel in sorted(counts, reverse=True):
        planned = candidate(workload.sized(options, parallel))
        if planned is not None and parallel <= planned.placement.capacity.sequences:
            seconds[parallel] = _job_seconds(planned, workload, parallel)
            soonest = min(soonest, seconds[parallel])
            if parallel < SMOOTH_BELOW and seconds[parallel] > soonest * TOLERANCE:
                break  # Past the best, fewer only get slower.
    best = min(seconds.values())
    return min(parallel for parallel in seconds if seconds[parallel] <= best * TOLERANCE)


def choose_contexts(programs: Programs, hardware: Hardware, options: Options) -> int:
    """For a server: as many contexts as cost a lone user neither speed nor length."""
    alone, candidate = _candidates(programs, hardware, replace(options, parallel=1))
    for contexts in range(MOST_CONTEXTS, 1, -1):
        planned = candidate(replace(options, parallel=contexts))
        if (
            planned is not None
            and type(planned.draft) is type(alone.draft)
            and planned.placement.capacity.rows >= alone.placement.capacity.rows
            and planned.placement.capacity.context == alone.placement.capacity.context
            and planned.placement.top.uses_disk <= alone.placement.top.uses_disk
            and planned.seconds(1) <= TOLERANCE * alone.seconds(1)
        ):
            return contexts
    return 1


def _candidates(
    programs: Programs, hardware: Hardware, least: Options
) -> tuple[Plan, Callable[[Options], Plan | None]]:
    """The plan for `least`, and a way to plan for more at its rates, with nothing measured again.

    That gives None if so much KV leaves no room for a ring at its full depth.
    """
    alone = plan(programs, hardware, least)
    link, disk = alone.rates.link, alone.rates.disk
    rates = replace(
        alone.rates,
        link=link if link < math.inf else _SLOW_LINK,
        disk=disk if disk < math.inf else _SLOW_DISK,
    )
    hardware = replace(hardware, rates=lambda _: rates)
    ring = _full_ring(alone.placement)

    def candidate(options: Options) -> Plan | None:
        # A refusal searches for what would fit, which takes far longer than this.
        if not fits(programs, hardware, options):
            return None
        try:
            planned = plan(programs, hardware, options)
        except BudgetError:
            return None
        return planned if not 0 < planned.placement.device_ring < ring else None

    return alone, candidate


def _full_ring(placement: Placement) -> int:
    """The placement's own, without the depth that it has only for a draft's sake."""
    sizes, groups = op_sizes(placement.program), placement.program.groups
    largest = max(sizes.get(op, 0) for g in groups if g.layer is not None for op in g.ops)
    return min(placement.device_ring, RING_DEPTH * largest)


def _job_seconds(planned: Plan, workload: Workload, parallel: int) -> float:
    steps = max(1.0, workload.new_tokens)
    rows = max(1.0, workload.prompt_tokens - workload.shared_tokens) + steps - 1
    passes = max(steps / parallel, rows / planned.placement.capacity.rows)
    depth = round(workload.prompt_tokens + workload.new_tokens / 2)
    return passes * planned.seconds(max(1, round(rows / passes)), depth, parallel)
