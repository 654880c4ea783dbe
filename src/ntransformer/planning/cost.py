"""The time of a pass of few rows, and the share of it that the CPU should take."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ntransformer.planning.placement import Placement, Tier, spread
from ntransformer.program.ops import Group

KERNEL_SECONDS = 3e-6
"""What a GPU kernel costs beyond its bytes, in starting and draining."""

HANDOFF_SECONDS = 1.5e-4
"""Passing activations to the CPU and back."""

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

    def cpu_at(self, rows: int) -> float:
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
    placement: Placement, rates: Rates, assisted: Collection[Group] = (), rows: int = 1
) -> Cost:
    shares = [placement.matrix_bytes(group.ops) for group in assisted]
    return _cost(placement, _tier_bytes(placement), rates, shares, rows)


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
    # The GPU and the CPU take turns, since each needs the other's result.
    compute = gpu + launches + cpu + len(assisted) * HANDOFF_SECONDS
    pipes = {"cpu" if cpu > gpu else "vram": compute, "link": link, "disk": disk}
    bottleneck = max(pipes, key=pipes.__getitem__)
    return Cost(pipes[bottleneck], floor, bottleneck, link_bytes, cpu_bytes, disk_bytes)


def assistable(placement: Placement) -> list[Group]:
    """The FFN groups that lie wholly in RAM, beside a GPU."""
    return [
        group
        for group in placement.program.groups
        if placement.on_gpu
        and group.kind == "ffn"
        and all(placement.tiers.get(op) == Tier.RAM for op in group.ops)
    ]


def choose_assisted(
    placement: Placement, rates: Rates, rows: int, *, forced: bool = False
) -> tuple[Group, ...]:
    """The evenly spaced groups whose going to the CPU makes a pass of `rows` quickest."""
    groups = assistable(placement)
    if not groups:
        return ()
    held, sizes = _tier_bytes(placement), [placement.matrix_bytes(group.ops) for group in groups]

    def seconds(choice: Sequence[int]) -> float:
        return _cost(placement, held, rates, [sizes[index] for index in choice], rows).seconds

    choices = (spread([1] * len(groups), count) for count in range(1, len(groups) + 1))
    best = min(choices, key=seconds)
    worthwhile = forced or seconds(best) < WORTHWHILE * seconds(())
    return tuple(groups[index] for index in best) if worthwhile else ()
