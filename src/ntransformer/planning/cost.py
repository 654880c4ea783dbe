"""The one cost model: the time of a step, and the share of it that the CPU should take."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ntransformer.planning.experts import Traffic, traffic
from ntransformer.planning.placement import Placement, Tier
from ntransformer.planning.tiering import spread
from ntransformer.planning.work import Work
from ntransformer.program.ops import Group

KERNEL_SECONDS = 3e-6
"""What a GPU kernel costs beyond its bytes, in starting and draining."""

FFN_HAND_OFF_SECONDS = 7e-4
"""Passing activations to the CPU and back, and starting both again from cold caches."""

EXPERT_HAND_OFF_SECONDS = 3e-5
"""The same for experts, where the GPU has work of its own meanwhile."""

CHOICES_SECONDS = 1.5e-4
"""Reading a router's choices back from the GPU, and starting the copies of its experts."""

MANY_ROWS = 16
"""The row count that `Rates.cpu_many` is measured at."""

NARROW_ROWS = 8
"""Up to here a GPU's kernels are bound by reading the weights, and beyond it by decoding them."""

ATTENTION_ROWS, RECURRENT_ROWS = 16, 4
"""So many more rows of a sequence take a GPU as long as reading its KV, or its states, again."""

WORTHWHILE = 0.95
"""Unless asked for, offloading must cut the time to this share: it occupies every core."""

NEARLY = 1.02
"""Row counts share one choice of groups while it costs no more than this. Each other choice has
graphs of its own, and changing to it restarts the stream."""

SPLIT_EFFICIENCY = 0.85
"""The CPU and the link never finish their parts of a layer's experts at quite the same time."""


@dataclass(frozen=True, slots=True)
class Rates:
    """Bytes a second. A pipe that a placement does not use need not have been measured."""

    vram: float = math.inf
    link: float = math.inf
    disk: float = math.inf
    ram: float = math.inf
    """The cores only reading."""
    cpu: float = math.inf
    """Of weights multiplied by one row."""
    cpu_many: float = math.inf
    link_share: float = 1.0
    """What is left of `link` while the CPU multiplies too, as both read the same memory."""
    cpu_share: float = 1.0

    def cpu_at(self, rows: float) -> float:
        extra = max(0.0, 1 / self.cpu_many - 1 / self.cpu) * (rows - 1) / (MANY_ROWS - 1)
        return 1 / (1 / self.cpu + extra) if extra else self.cpu

    def gpu_at(self, rows: float) -> float:
        """Of weights multiplied by that many rows."""
        return self.vram / (1 + 0.04 * (rows - 1) if rows <= NARROW_ROWS else 4 + rows / 40)


class Step(NamedTuple):
    rows: int = 1
    depth: int = 0
    """The tokens that each sequence has already, on average."""
    sequences: int = 1


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float
    floor_seconds: float
    """If moving weights were all there is to do: the ceiling that a benchmark is held against."""
    bottleneck: str
    """The busiest pipe: "vram", "link", "cpu" or "disk"."""
    link_bytes: int
    cpu_bytes: int
    disk_bytes: int
    slack: float = 0.0
    """What may come before the pass and not delay its end, as a ring is filled meanwhile."""


def cost(
    placement: Placement,
    rates: Rates,
    offloaded: Collection[Group] = (),
    rows: int = 1,
    *,
    depth: int = 0,
    sequences: int = 1,
    cpu_share: float | None = None,
    even: bool = False,
) -> Cost:
    """Of a pass. `cpu_share` is of the experts that a GPU lacks, and by default the quickest.

    `even` says that no expert is likelier than another, which a trained router never does.
    """
    work, step = placement.work, Step(rows, depth, sequences)
    shares = [placement.matrix_bytes(group.ops) for group in offloaded]
    dense = _dense(placement, rates, step, shares)
    return _with_experts(dense, placement, work, rates, rows, cpu_share, even)


def draft_cost(
    placement: Placement, work: Work, rates: Rates, step: Step, cpu_share: float | None
) -> Cost:
    """Of a step of the `work` of `placement.program.draft`, whose matrices are all resident."""
    on_gpu = placement.on_gpu
    rate = rates.gpu_at(step.rows) if on_gpu else rates.cpu_at(step.rows)
    seconds = work.matrix_bytes / rate + _beside_weights(work, rates, step, on_gpu)
    dense = Cost(seconds, seconds, "vram" if on_gpu else "cpu", 0, 0, 0)
    return _with_experts(dense, placement, work, rates, step.rows, cpu_share, even=False)


def offloadable(placement: Placement) -> list[Group]:
    """The FFN groups that lie wholly in RAM, beside a GPU."""
    return [
        group
        for group in placement.program.groups
        if placement.on_gpu
        and group.kind == "ffn"
        and all(placement.tiers.get(op, Tier.RAM) == Tier.RAM for op in group.ops)
    ]


def choose_offloaded(
    placement: Placement,
    rates: Rates,
    rows: int,
    *,
    forced: bool = False,
    known: Sequence[tuple[Group, ...]] = (),
) -> tuple[Group, ...]:
    """The evenly spaced groups whose going to the CPU makes a pass of `rows` quickest.

    One of the `known` choices is taken if it is nearly as quick.
    None if the CPU's rate is unknown, as it is to a plan that borrows a resident one's rates.
    """
    groups = offloadable(placement)
    if not groups or rates.cpu == math.inf:
        return ()
    sizes = [placement.matrix_bytes(group.ops) for group in groups]

    def seconds(choice: Sequence[int]) -> float:
        return _dense(placement, rates, Step(rows), [sizes[index] for index in choice]).seconds

    best = min(_even_choices(len(groups)), key=seconds)
    worthwhile = forced or seconds(best) < WORTHWHILE * seconds(())
    best = best if worthwhile else ()
    for choice in known:
        if seconds([groups.index(group) for group in choice]) <= NEARLY * seconds(best):
            return choice
    return tuple(groups[index] for index in best)


def choose_cpu_share(placement: Placement, rates: Rates, rows: int, *, even: bool = False) -> float:
    """Of the experts that a GPU lacks. The CPU's rate is known only if it may take any."""
    if rows > placement.mailbox_rows or not placement.caches_experts or rates.cpu == math.inf:
        return 0.0
    if rows == 1:  # Too few experts to deal out, and the link is busy with swaps.
        return float(rates.cpu > rates.link)
    found = traffic(placement.experts, placement.work.expert_layers, rows, even=even)
    cpu, link = rates.cpu_at(found.rows_each) * rates.cpu_share, rates.link * rates.link_share
    shares = (0.0, cpu / (cpu + link), *([1.0] if rates.cpu > rates.link else []))
    return min(shares, key=lambda share: _expert_seconds(found, rates, share))


@cache
def _even_choices(groups: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(spread([1] * groups, count)) for count in range(1, groups + 1))


def _beside_weights(work: Work, rates: Rates, step: Step, on_gpu: bool) -> float:
    """Launches, and going through each sequence's KV and recurrent states."""
    sequences = min(step.sequences, step.rows)
    rows = step.rows / sequences
    depth = step.depth + int(rows - 1) // 2
    seconds = 0.0
    for each in work.attending:
        gpu = rates.vram / (1 + (rows - 1) / ATTENTION_ROWS)
        rate = gpu if on_gpu else rates.cpu_at(rows * each.queries)
        seconds += each.kv.visible(depth) * each.token_bytes / rate
    if not on_gpu:
        return sequences * (seconds + work.state_bytes * (1 + rows) / rates.cpu)
    seconds += work.state_bytes * (2 + (rows - 1) / RECURRENT_ROWS) / rates.vram
    return sequences * seconds + work.kernels * KERNEL_SECONDS


def _dense(placement: Placement, rates: Rates, step: Step, offloaded: Sequence[int]) -> Cost:
    """`offloaded` has the bytes of each group that the CPU takes."""
    held, on_gpu, cpu_rate = placement.tier_bytes, placement.on_gpu, rates.cpu_at(step.rows)
    total, disk_bytes = sum(held.values()), held[Tier.DISK]
    cpu_bytes = sum(offloaded) if on_gpu else total
    link_bytes = held[Tier.RAM] + disk_bytes - cpu_bytes if on_gpu else 0
    gpu, cpu = (total - cpu_bytes) / rates.gpu_at(step.rows), cpu_bytes / cpu_rate
    link, disk = link_bytes / rates.link, disk_bytes / rates.disk
    floor = max((total - cpu_bytes) / rates.vram + cpu_bytes / rates.ram, link, disk)
    # Both go slower for as long as both run.
    together = min(link / rates.link_share, cpu / rates.cpu_share)
    link += together * (1 - rates.link_share)
    cpu += together * (1 - rates.cpu_share)
    if link_bytes:
        # While the CPU has a group the GPU frees no slot, so the link stops once its ring is full.
        filling = placement.link_ring / rates.link
        link += sum(max(0.0, size / cpu_rate - filling) for size in offloaded)
    # The GPU and the CPU take turns, since each needs the other's result.
    compute = gpu + cpu + len(offloaded) * FFN_HAND_OFF_SECONDS
    compute += _beside_weights(placement.work, rates, step, on_gpu)
    pipes = {"cpu" if cpu > gpu else "vram": compute, "link": link, "disk": disk}
    bottleneck = max(pipes, key=pipes.__getitem__)
    # With no GPU the cores serve the reads too, so only about half of the shorter job is hidden.
    seconds = pipes[bottleneck] + (0 if on_gpu else min(cpu, disk) / 2)
    ahead = {"link": placement.link_ring / rates.link, "disk": placement.disk_ring / rates.disk}
    slack = min(ahead.get(bottleneck, 0.0), pipes[bottleneck] - compute)
    return Cost(seconds, floor, bottleneck, link_bytes, cpu_bytes, disk_bytes, slack)


def _expert_seconds(found: Traffic, rates: Rates, cpu_share: float) -> float:
    """Beside a GPU."""
    missed, gpu, cpu = found.missed, rates.gpu_at(found.rows_each), rates.cpu_at(found.rows_each)
    hits = found.vram / gpu
    if not missed:
        return hits
    if cpu_share == 1:
        return max(hits, missed / cpu) + found.layers * EXPERT_HAND_OFF_SECONDS
    if cpu_share == 0:
        return hits + missed / rates.link + found.layers * CHOICES_SECONDS
    link = rates.link * rates.link_share
    both = max(cpu_share * missed / (cpu * rates.cpu_share), hits + (1 - cpu_share) * missed / link)
    # Experts are dealt out whole, so one side may be left with one too many.
    waiting = EXPERT_HAND_OFF_SECONDS + CHOICES_SECONDS + found.expert_bytes / link
    return both / SPLIT_EFFICIENCY + found.layers * waiting


def _with_experts(
    dense: Cost,
    placement: Placement,
    work: Work,
    rates: Rates,
    rows: int,
    cpu_share: float | None,
    even: bool,
) -> Cost:
    """They are chosen too late to be copied ahead, so their time adds to that of the rest."""
    if not work.expert_layers:
        return dense
    found = traffic(placement.experts, work.expert_layers, rows, even=even)
    if not placement.on_gpu:
        cpu_share, own = 1.0, found.missed / rates.cpu_at(found.rows_each)
    else:
        if cpu_share is None:
            cpu_share = choose_cpu_share(placement, rates, rows, even=even)
        own = _expert_seconds(found, rates, cpu_share)
    cpu_bytes = round(cpu_share * found.missed)
    link_bytes = found.missed - cpu_bytes
    hits, disk = found.vram / rates.vram, (dense.disk_bytes + found.disk) / rates.disk
    floor = max(hits, cpu_bytes / rates.ram, link_bytes / rates.link)
    pipe = "vram" if not found.missed else "cpu" if cpu_bytes > link_bytes else "link"
    seconds = dense.seconds + own
    return Cost(
        max(seconds, disk),
        max(dense.floor_seconds + floor, disk),
        "disk" if disk > seconds else pipe if own > max(dense.seconds, hits) else dense.bottleneck,
        dense.link_bytes + link_bytes,
        dense.cpu_bytes + cpu_bytes,
        dense.disk_bytes + found.disk,
    )
