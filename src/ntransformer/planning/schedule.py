"""The tasks of one pass, and the ring slot of each streamed op. It repeats for every pass."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ntransformer.planning.misses import Dealing
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Placement, Tier
from ntransformer.program.mailbox import job_number
from ntransformer.program.ops import (
    AwaitHost,
    Deal,
    Experts,
    Foresee,
    Group,
    Op,
    Receive,
    Route,
    Send,
    Value,
    inputs,
    matrices,
)

SEAMS_TRIED = 8

_NOTHING = Value(-1, 0)


@dataclass(frozen=True, slots=True)
class Slot:
    op: int
    offset: int
    nbytes: int
    lag: int
    """Counting transfers on from pass to pass, number n may start once n - lag is released."""


@dataclass(frozen=True, slots=True)
class Run:
    """Submits ops to the device."""

    at: int
    """The program's op that this work starts at. A hook leaves tasks out by it."""
    ops: tuple[Op, ...]
    jobs: int = 0
    """That they post for the CPU beside it to find by itself."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Holds the device back until the next slot of its ring is filled."""


@dataclass(frozen=True, slots=True)
class Release:
    """Lets that slot be refilled once the device has done what it has been given."""


@dataclass(frozen=True, slots=True)
class MarkDeal:
    """Lets the next `Supply` wait for what has been submitted so far, and for nothing later."""


@dataclass(frozen=True, slots=True)
class Supply:
    """Runs the layer's chosen experts that the device does not hold, and nobody else has taken."""

    layer: int


@dataclass(frozen=True, slots=True)
class Call:
    """Calls the hook."""

    before: int


Task = Run | Wait | Release | MarkDeal | Supply | Call


@dataclass(frozen=True, slots=True)
class Schedule:
    tasks: tuple[Task, ...]
    link: tuple[Slot, ...] = ()
    disk: tuple[Slot, ...] = ()


def schedule(
    placement: Placement,
    offloaded: Collection[Group] = (),
    cuts: Collection[int] = (),
    dealing: Dealing | None = None,
) -> Schedule:
    """The hook is called before each op in `cuts`, unless that lies inside an offloaded group."""
    ops = placement.program.ops
    on_cpu = {op for group in offloaded for op in group.ops}
    streamed = {
        op: footprint(matrices(ops[op]))
        for op, tier in placement.tiers.items()
        if tier != placement.device_tier and op not in on_cpu
    }
    from_disk = {op: size for op, size in streamed.items() if placement.tiers[op] == Tier.DISK}
    return Schedule(
        tuple(_tasks(placement, ops, dealing, streamed, offloaded, cuts)),
        lay_out_ring(streamed, placement.link_ring) if placement.on_gpu else (),
        lay_out_ring(from_disk, placement.disk_ring),
    )


def draft_schedule(placement: Placement, dealing: Dealing | None = None) -> Schedule:
    """Of `Program.draft`, whose matrices are all on the device."""
    draft = placement.program.draft
    assert draft is not None
    return Schedule(tuple(_tasks(placement, draft.ops, dealing)))


def through_mailbox(ops: Sequence[Op]) -> tuple[Op, ...]:
    """An offloaded group as the CPU runs it."""
    (source,) = {value for op in ops for value in inputs(op)} - {op.dst for op in ops}
    return Receive(source), *ops, Send(ops[-1].dst, _NOTHING)


def _tasks(
    placement: Placement,
    ops: tuple[Op, ...],
    dealing: Dealing | None,
    streamed: Collection[int] = (),
    offloaded: Collection[Group] = (),
    cuts: Collection[int] = (),
) -> Iterator[Task]:
    # The host comes between the layers of a wide pass, since its copies run beside the kernels.
    is_wide = dealing is not None and dealing.borrows
    cut = placement.caches_experts and (is_wide or dealing is None)
    supplied = {i + 1: op for i, op in enumerate(ops) if cut and isinstance(op, Experts)}
    marked = {i + 1 for i, op in enumerate(ops) if is_wide and isinstance(op, Route)}
    groups = {group.ops for group in offloaded}
    edges = {0, len(ops), *cuts, *supplied, *marked, *streamed, *(op + 1 for op in streamed)}
    edges -= {op for group in groups for op in group}
    edges |= {edge for group in groups for edge in (group.start, group.stop)}
    for at, end in pairwise(sorted(edges)):
        run = ops[at:end]
        if at in cuts:
            yield Call(at)
        if range(at, end) in groups:
            source, result = through_mailbox(run)[0].dst, run[-1].dst
            wait = AwaitHost(_NOTHING, job_number(result), posts=True)
            yield Run(at, (Send(source, _NOTHING), wait, Receive(result)), jobs=1)
        elif at in streamed:
            yield from (Wait(), Run(at, run), Release())
        elif dealing is None:
            yield Run(at, run)
        else:
            dealt = tuple(each for op in run for each in _dealt(placement, op, dealing))
            yield Run(at, dealt, sum(isinstance(op, Route) for op in run))
        if end in marked:
            yield MarkDeal()
        if experts := supplied.get(end):
            yield Supply(experts.layer)
            if is_wide:
                yield Run(at, (AwaitHost(_NOTHING, job_number(experts.choices)),))


def _dealt(placement: Placement, op: Op, dealing: Dealing) -> Iterator[Op]:
    """The first deal follows the router, so that the CPU starts before any shared expert does."""

    def deal(layer: int, choices: Value, wave: int) -> Deal:
        pool = next(p for p in placement.experts if any(each.layer == layer for each in p.runs))
        shape = pool.ops[0].count, dealing.slots(pool), pool.slot_bytes
        first = Deal(choices, _NOTHING, layer, job_number(choices), *shape, dealing.waves, wave)
        foreseen = dealing.foresees and layer > 0 and layer in placement.resident_routers
        first = replace(first, cpu_first=dealing.cpu_first, cpu_more=dealing.cpu_more)
        return replace(first, lead=dealing.lead, foreseen=foreseen)

    yield op
    if isinstance(op, Route):
        yield deal(op.layer, op.dst, 0)
        if dealing.foresees and (coming := placement.resident_routers.get(op.layer + 1)):
            # No later op has written over this layer's logits yet, and none will read them.
            router, route = coming
            bias = route.bias if route.sigmoid else None
            yield replace(router, src=op.src, dst=op.logits)
            yield Foresee(op.logits, _NOTHING, route.layer, job_number(route.dst), op.used, bias)
    elif isinstance(op, Experts) and not dealing.borrows:
        for wave in range(1, dealing.waves):
            yield from (deal(op.layer, op.choices, wave), op)
        yield AwaitHost(_NOTHING, job_number(op.choices))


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
