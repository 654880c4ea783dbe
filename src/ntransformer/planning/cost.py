"""The time of a pass of few rows, and the share of it that the CPU should take."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ntransformer.planning.experts import traffic
from ntransformer.planning.placement import Placement, Tier, spread
from ntransformer.program.mailbox import MAILBOX_ROWS
from ntransformer.program.ops import Group

KERNEL_SECONDS = 3e-6
"""What a GPU kernel costs beyond its bytes, in starting and draining."""

HANDOFF_SECONDS = 7e-4
"""Passing activations to the CPU and back, and starting the GPU again from cold caches."""

MAILBOX_SECONDS = 3e-5
"""The same for experts, through the mailbox."""

CHOICES_SECONDS = 1.5e-4
"""Reading a router's choices back from the GPU, and starting the copies of its experts."""

MANY_ROWS = 16
"""The row count that `Rates.cpu_many` is measured at."""

WORTHWHILE = 0.95
"""Unless asked for, assist must cut the time to this share: it occupies every core."""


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


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float
    floor_seconds: float
    """If moving the bytes were all there is to do: the ceiling that a benchmark is held against."""
    bottleneck: str
    """The busiest pipe: "vram", "link", "cpu" or "disk"."""
    link_bytes: int
    cpu_bytes: int
    disk_bytes: int


def cost(
    placement: Placement,
    rates: Rates,
    assisted: Collection[Group] = (),
    rows: int = 1,
    *,
    even: bool = False,
) -> Cost:
    """`even` says that no expert is likelier than another, which a trained router never does."""
    shares = [placement.matrix_bytes(group.ops) for group in assisted]
    dense = _cost(placement, _tier_bytes(placement), rates, shares, rows)
    return _with_experts(dense, placement, rates, rows, even) if placement.experts else dense


def cpu_beats_link(rates: Rates) -> bool:
    """For an expert that is in RAM. The CPU's rate is known only if it may assist."""
    return rates.link < rates.cpu < math.inf


def _with_experts(dense: Cost, placement: Placement, rates: Rates, rows: int, even: bool) -> Cost:
    """They are chosen too late to be copied ahead, so their time adds to that of the rest."""
    found, layers = traffic(placement.experts, rows, even=even), len(placement.program.experts)
    hits, missed = found.vram / rates.vram, found.ram + found.disk
    if not placement.on_gpu or (rows <= MAILBOX_ROWS and cpu_beats_link(rates)):
        pipe, link_bytes, cpu_bytes = "cpu", 0, missed
        waiting = MAILBOX_SECONDS if placement.on_gpu else 0
        own, floor = max(hits, missed / rates.cpu_at(found.rows_each)), missed / rates.ram
    else:
        pipe, link_bytes, cpu_bytes = "link", missed, 0
        waiting, own, floor = CHOICES_SECONDS, hits + missed / rates.link, missed / rates.link
    seconds = dense.seconds + own + (layers * waiting if missed else 0)
    disk = (dense.disk_bytes + found.disk) / rates.disk
    bottleneck = pipe if own > max(dense.seconds, hits) else dense.bottleneck
    return Cost(
        max(seconds, disk),
        max(dense.floor_seconds + max(hits, floor), disk),
        "disk" if disk > seconds else bottleneck,
        dense.link_bytes + link_bytes,
        dense.cpu_bytes + cpu_bytes,
        dense.disk_bytes + found.disk,
    )


def _tier_bytes(placement: Placement) -> dict[Tier, int]:
    return {tier: placement.matrix_bytes(placement.ops_in(tier)) for tier in Tier}


def _cost(
    placement: Placement, held: Mapping[Tier, int], rates: Rates, assisted: Sequence[int], rows: int
) -> Cost:
    """`assisted` has the bytes of each group that the CPU takes."""
    total, disk_bytes = sum(held.values()), held[Tier.DISK]
    if placement.on_gpu:
        cpu_bytes = sum(assisted)
        link_bytes = held[Tier.RAM] + disk_bytes - cpu_bytes
        launches = len(placement.program.ops) * KERNEL_SECONDS
    else:
        cpu_bytes, link_bytes, launches = total, 0, 0.0
    gpu, cpu = (total - cpu_bytes) / rates.vram, cpu_bytes / rates.cpu_at(rows)
    link, disk = link_bytes / rates.link, disk_bytes / rates.disk
    floor = max(gpu + cpu_bytes / rates.ram, link, disk)
    # Both go slower for as long as both run.
    together = min(link / rates.link_share, cpu / rates.cpu_share)
    link += together * (1 - rates.link_share)
    cpu += together * (1 - rates.cpu_share)
    if link_bytes:
        # While the CPU has a group the GPU frees no slot, so the link stops once its ring is full.
        filling = placement.link_ring / rates.link
        link += sum(max(0.0, size / rates.cpu_at(rows) - filling) for size in assisted)
    # The GPU and the CPU take turns, since each needs the other's result.
    compute = gpu + launches + cpu + len(assisted) * HANDOFF_SECONDS
    pipes = {"cpu" if cpu > gpu else "vram": compute, "link": link, "disk": disk}
    bottleneck = max(pipes, key=pipes.__getitem__)
    return Cost(pipes[bottleneck], floor, bottleneck, link_bytes, cpu_bytes, disk_bytes)


def offloadable(placement: Placement) -> list[Group]:
    """The FFN groups that lie wholly in RAM, beside a GPU."""
    return [
        group
        for group in placement.program.groups
        if placement.on_gpu
        and group.kind == "ffn"
        and all(placement.tiers.get(op) == Tier.RAM for op in group.ops)
    ]


def choose_offloaded(
    placement: Placement, rates: Rates, rows: int, *, forced: bool = False
) -> tuple[Group, ...]:
    """The evenly spaced groups whose going to the CPU makes a pass of `rows` quickest."""
    groups = offloadable(placement)
    if not groups:
        return ()
    held, sizes = _tier_bytes(placement), [placement.matrix_bytes(group.ops) for group in groups]

    def seconds(choice: Sequence[int]) -> float:
        return _cost(placement, held, rates, [sizes[index] for index in choice], rows).seconds

    choices = (spread([1] * len(groups), count) for count in range(1, len(groups) + 1))
    best = min(choices, key=seconds)
    worthwhile = forced or seconds(best) < WORTHWHILE * seconds(())
    return tuple(groups[index] for index in best) if worthwhile else ()
