"""The order of one pass, and the ring slot of each streamed op. It repeats for every pass."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Placement, Tier
from ntransformer.program.ops import Group, matrices

SEAMS_TRIED = 8


@dataclass(frozen=True, slots=True)
class Slot:
    op: int
    offset: int
    nbytes: int
    lag: int
    """Counting transfers on from pass to pass, number n may start once n - lag is released."""


@dataclass(frozen=True, slots=True)
class Segment:
    ops: range
    streamed: bool = False
    """One op, whose matrices are the next to come out of the device's ring."""
    assisted: bool = False
    """The CPU computes it from RAM, in the GPU's stead."""


@dataclass(frozen=True, slots=True)
class Schedule:
    segments: tuple[Segment, ...]
    link: tuple[Slot, ...]
    disk: tuple[Slot, ...]


def schedule(
    placement: Placement, assisted: Collection[Group] = (), cuts: Collection[int] = ()
) -> Schedule:
    """A segment starts at each op in `cuts`, unless that lies inside an assisted group."""
    ops = placement.program.ops
    on_cpu = {op: group for group in assisted for op in group.ops}
    streamed = {
        op: footprint(matrices(ops[op]))
        for op, tier in placement.tiers.items()
        if tier != placement.device_tier and op not in on_cpu
    }
    segments: list[Segment] = []
    for op in range(len(ops)):
        if op in on_cpu:
            if op == on_cpu[op].ops.start:
                segments.append(Segment(on_cpu[op].ops, assisted=True))
        elif op in streamed or op in cuts or op == 0 or op - 1 in streamed or op - 1 in on_cpu:
            segments.append(Segment(range(op, op + 1), streamed=op in streamed))
        else:
            segments[-1] = Segment(range(segments[-1].ops.start, op + 1))
    from_disk = {op: size for op, size in streamed.items() if placement.tiers[op] == Tier.DISK}
    return Schedule(
        tuple(segments),
        lay_out_ring(streamed, placement.link_ring) if placement.on_gpu else (),
        lay_out_ring(from_disk, placement.disk_ring),
    )


def lay_out_ring(sizes: Mapping[int, int], ring: int) -> tuple[Slot, ...]:
    """Fixed offsets, because a replayed graph has fixed addresses.

    Each op follows the one before and wraps when it does not fit. Once a pass the offsets must
    start over, wherever they have got to, and an op there may land on its predecessor and stall
    the pipe. So we try a few places for that seam.
    """
    layouts = (_lay_out(sizes, ring, seam) for seam in range(min(len(sizes), SEAMS_TRIED)))
    return max(layouts, key=lambda slots: sorted(slot.lag for slot in slots), default=())


def _lay_out(sizes: Mapping[int, int], ring: int, seam: int) -> tuple[Slot, ...]:
    lengths = list(sizes.values())
    extents = [range(0)] * len(lengths)
    cursor = 0
    for index in (*range(seam, len(lengths)), *range(seam)):
        start = cursor if cursor + lengths[index] <= ring else 0
        cursor = start + lengths[index]
        extents[index] = range(start, cursor)
    return tuple(
        Slot(op, extents[index].start, lengths[index], _lag(extents, index))
        for index, op in enumerate(sizes)
    )


def _lag(extents: Sequence[range], index: int) -> int:
    """How far back the latest transfer to the same bytes is: at most a pass, to itself."""
    mine = extents[index]
    return next(
        lag
        for lag in range(1, len(extents) + 1)
        if extents[index - lag].start < mine.stop and mine.start < extents[index - lag].stop
    )
