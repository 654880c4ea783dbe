"""What the experts that a GPU lacks cost, and whether the CPU or the link should have them."""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from ntransformer.planning.demand import Demand, demand, skew_of
from ntransformer.planning.experts import ExpertPool, stage_slots
from ntransformer.planning.placement import Placement
from ntransformer.planning.rates import KERNEL_SECONDS, Rates
from ntransformer.program.mailbox import FORESEEN_ROWS

HAND_OFF_SECONDS = 2e-5
"""Posting a layer's job, starting the cores on it, and taking its results."""

HITS_SECONDS = 2e-5
"""Starting the kernels of the shared and the resident experts, which run meanwhile."""

WAVE_SECONDS = 2e-5
"""Dealing again, and starting the kernels again."""

CHOICES_SECONDS = 1.5e-4
"""Reading a router's choices back from the GPU, and starting the copies of its experts."""

GROUPED_SHARE = 0.7
"""Of a dense matmul's arithmetic, what experts reach: their rows are short, and tiles part full."""

SPARE_WAVES = 1.25
"""There are waves for this many times what the link is expected to take."""

FORESEEN_SHARE, WARM_SAVING = 0.8, 0.4
"""Of the misses, those that are foreseen, and of their time, what reading them ahead saves."""

GUESSED_SHARE = 0.75
"""Of the experts that a wide pass copies early, those taken to be the link's. It is an estimate."""

_DEVIATIONS = 3


class Dealing(NamedTuple):
    """The terms of a pass's `Deal` ops. With no waves, every miss is the CPU's."""

    waves: int = 0
    cpu_first: float = 0.0
    cpu_more: float = 0.0
    lead: float = 0.0
    foresees: bool = False
    borrows: bool = False
    """The host copies the link's share to the stages of a wide pass, beside the GPU's kernels."""
    guessed: int = 0
    """So many of each layer's it copies before the router has run."""

    def slots(self, pool: ExpertPool) -> int:
        """Of a wave."""
        return pool.ops[0].count if self.borrows else pool.passing


class ExpertCost(NamedTuple):
    """Of a pass. The tiers and pipes have bytes of experts."""

    seconds: float = 0.0
    """That the rest of the pass waits for."""
    overlapped: float = 0.0
    """Of copies that run beside the rest of the pass."""
    vram: float = 0.0
    cpu: float = 0.0
    link: float = 0.0
    disk: float = 0.0


def expert_cost(
    placement: Placement, layers: Container[int], rates: Rates, rows: int, dealing: Dealing | None
) -> ExpertCost:
    """With no `dealing`, every miss crosses the link."""
    totals, borrows = np.zeros(len(ExpertCost._fields)), placement.capacity.borrows(rows)
    for pool in placement.experts:
        wanted = demand(pool, rows, skew_of(pool, rates), borrows=borrows)
        if not placement.on_gpu:
            cpu, disk = wanted.missed * pool.expert_bytes, wanted.disk * pool.expert_bytes
            layer = ExpertCost(cpu / rates.cpu_at(wanted.rows_each), cpu=cpu, disk=disk)
        elif dealing:
            ahead = _ahead(placement, rates, rows, dealing)
            layer = _dealt(pool, wanted, rates, rows, dealing, ahead)
        elif borrows:
            layer = _swept(pool, wanted, rates)
        else:
            layer = _copied(pool, wanted, rates)
        totals += sum(op.layer in layers for op in pool.runs) * np.array(layer)
    return ExpertCost(*totals.tolist())


def all_for_cpu(placement: Placement, rows: int) -> Dealing:
    return Dealing(foresees=rows <= FORESEEN_ROWS, borrows=placement.capacity.borrows(rows))


def choose_dealing(
    placement: Placement, rates: Rates, rows: int, *, fetches: bool = True
) -> Dealing | None:
    """The quickest. `fetches` says that the GPU's kernels can read the experts in RAM.

    The CPU's rate is known only if it may take any. A wide pass with no dealing hides its copies
    behind the rest of its work, so only the cost of the whole pass can tell if that is quicker.
    """
    if not placement.on_gpu or rates.cpu == math.inf:
        return None
    alone, pool = all_for_cpu(placement, rows), max(placement.experts, key=lambda pool: pool.count)
    if alone.borrows:
        # Never alone: one missing favourite would keep the CPU for thousands of rows.
        return _wide(pool, rates, rows, _between(placement, rates, rows), guesses=fetches)
    ways = [None, alone]
    if fetches and rates.link < math.inf and not placement.experts_on_disk:
        ways.append(_shared(pool, rates, rows, alone, _ahead(placement, rates, rows, alone)))
    layers = placement.work.expert_layers
    return min(ways, key=lambda way: expert_cost(placement, layers, rates, rows, way).seconds)


def _gpu_seconds(pool: ExpertPool, wanted: Demand, rates: Rates) -> float:
    """For each expert."""
    weights_per_byte = pool.weights_per_byte / GROUPED_SHARE
    return pool.expert_bytes / rates.gpu_at(wanted.rows_each, weights_per_byte)


def _copied(pool: ExpertPool, wanted: Demand, rates: Rates) -> ExpertCost:
    hits, missed, disk = (n * pool.expert_bytes for n in (wanted.vram, wanted.missed, wanted.disk))
    seconds = wanted.vram * _gpu_seconds(pool, wanted, rates)
    seconds += missed / rates.link + CHOICES_SECONDS if missed else 0
    return ExpertCost(seconds, vram=hits, link=missed, disk=disk)


def _swept(pool: ExpertPool, wanted: Demand, rates: Rates) -> ExpertCost:
    """All that VRAM lacks is copied, chosen or not, so the link need not wait for the router."""
    link = (1 - pool.share(pool.vram - pool.lent)) * pool.ops[0].count * pool.expert_bytes
    seconds = (wanted.vram + wanted.missed) * _gpu_seconds(pool, wanted, rates)
    return ExpertCost(seconds, link / rates.link, wanted.vram * pool.expert_bytes, link=link)


def _link_seconds(pool: ExpertPool, wanted: Demand, rates: Rates) -> float:
    """For each expert, which the GPU first fetches and then multiplies."""
    return _copy_seconds(pool, rates) + _gpu_seconds(pool, wanted, rates)


def _ahead(placement: Placement, rates: Rates, rows: int, dealing: Dealing) -> float:
    """The seconds for which the CPU reads ahead between two jobs."""
    return dealing.foresees * _between(placement, rates, rows)


def _between(placement: Placement, rates: Rates, rows: int) -> float:
    """The GPU's own work from one layer's experts to the next's."""
    work = placement.work
    between = work.matrix_bytes / rates.gpu_at(rows, work.weights_per_byte)
    between += work.kernels * KERNEL_SECONDS
    return between / len(work.expert_layers)


def _shared(pool: ExpertPool, rates: Rates, rows: int, alone: Dealing, ahead: float) -> Dealing:
    wanted = demand(pool, rows, skew_of(pool, rates))
    unit = _link_seconds(pool, wanted, rates)
    first, more = _cpu_terms(pool, rates, unit)
    hits = wanted.vram * _gpu_seconds(pool, wanted, rates)
    lead = (hits + HITS_SECONDS - HAND_OFF_SECONDS + WARM_SAVING * ahead) / unit
    unlimited = alone._replace(waves=pool.ops[0].count, cpu_first=first, cpu_more=more, lead=lead)
    fetched = _dealt(pool, wanted, rates, rows, unlimited, ahead).link / pool.expert_bytes
    most = min(SPARE_WAVES * fetched, pool.ops[0].count)
    return unlimited._replace(waves=max(1, math.ceil(most / alone.slots(pool))))


def _wide(
    pool: ExpertPool, rates: Rates, rows: int, between: float, *, guesses: bool
) -> Dealing | None:
    """The link guesses for as long as it would be idle. Unpinned RAM would block the host."""
    if rates.link == math.inf:
        return None
    wanted, unit = (
        demand(pool, rows, skew_of(pool, rates), borrows=True),
        _copy_seconds(pool, rates),
    )
    idle = between + _mailed_seconds(pool, rates, rows)
    guessed = guesses * int(min(idle / unit, wanted.missed, stage_slots([pool])))
    lead = CHOICES_SECONDS / unit - GUESSED_SHARE * guessed
    return Dealing(1, *_cpu_terms(pool, rates, unit), lead, borrows=True, guessed=guessed)


def _cpu_terms(pool: ExpertPool, rates: Rates, unit: float) -> tuple[float, float]:
    """For an expert's first row and for each other, in units of so many seconds."""
    size = pool.expert_bytes
    return size / (rates.cpu * rates.cpu_share) / unit, size * rates.cpu_row_seconds / unit


def _copy_seconds(pool: ExpertPool, rates: Rates) -> float:
    return pool.slot_bytes / (rates.link * rates.link_share)


def _mailed_seconds(pool: ExpertPool, rates: Rates, rows: float) -> float:
    return rows * 4 * pool.ops[0].src.width / rates.link


def _dealt(
    pool: ExpertPool, wanted: Demand, rates: Rates, rows: int, dealing: Dealing, ahead: float
) -> ExpertCost:
    """Experts are dealt whole, so this weighs the best deal for each likely number of misses."""
    size, width = pool.expert_bytes, max(0.3, wanted.deviation)
    ends = (max(0, round(wanted.missed + side * _DEVIATIONS * width)) for side in (-1, 1))
    misses = np.arange(next(ends), next(ends) + 1)[:, None]
    weights = np.exp(-0.5 * ((misses[:, 0] - wanted.missed) / width) ** 2)
    weights /= weights.sum()
    # The bell is cut off at 0, which would otherwise raise its mean.
    weights *= wanted.missed / max(1e-9, weights @ misses[:, 0])
    slots = dealing.slots(pool)
    fetched = np.minimum(misses, np.arange(min(misses.max(), dealing.waves * slots) + 1))
    taken = misses - fetched
    share = taken / np.maximum(1, misses)
    uses = misses * np.interp(share, wanted.missed_so_far, wanted.rows_so_far)
    link = fetched * _link_seconds(pool, wanted, rates)
    reading = taken * size / rates.cpu
    reading -= WARM_SAVING * np.minimum(FORESEEN_SHARE * reading, ahead)
    # The CPU goes slower only for as long as the link runs too.
    reading += np.minimum(link, reading / rates.cpu_share) * (1 - rates.cpu_share)
    cpu = reading + np.maximum(0, uses - taken) * size * rates.cpu_row_seconds
    hits = wanted.vram * _gpu_seconds(pool, wanted, rates)
    waves = np.maximum(0, np.ceil(fetched / max(1, slots)) - 1) * WAVE_SECONDS
    gpu, copied = link + waves + hits, fetched
    if dealing.borrows:
        # What was guessed is multiplied with the hits, while the rest is on its way.
        late = np.maximum(0, fetched - GUESSED_SHARE * dealing.guessed)
        each, copied = _gpu_seconds(pool, wanted, rates), late + dealing.guessed
        copying = CHOICES_SECONDS + late * _copy_seconds(pool, rates)
        gpu = np.maximum(hits + (fetched - late) * each, copying) + late * each
    both = np.maximum(cpu + HAND_OFF_SECONDS, gpu + HITS_SECONDS)
    # Every row goes to the mailbox before either side starts, and the CPU's results come after.
    both += (rows + uses) * _mailed_seconds(pool, rates, 1)
    best = both.argmin(1)[:, None]
    seconds, over_link, moved = (
        np.take_along_axis(x, best, 1)[:, 0] for x in (both, fetched, copied)
    )
    linked = float(weights @ over_link)
    least = hits + HITS_SECONDS
    return ExpertCost(
        least + float(weights @ (seconds - least)),
        vram=wanted.vram * size,
        cpu=(wanted.missed - linked) * size,
        link=float(weights @ moved) * size,
        disk=wanted.disk * size,
    )
