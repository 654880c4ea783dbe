"""How much of the context that is wanted a placement can grow to, and what RAM is left for."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from ntransformer.planning.account import (
    Line,
    account,
    checkpoint_bytes,
    driver_line,
    total,
    unlisted_ram,
)
from ntransformer.planning.capacity import (
    MOST_CHECKPOINTS,
    frames_needed,
    with_checkpoints,
    with_pages,
)
from ntransformer.planning.drafts import ModelDraft
from ntransformer.planning.growth import frames_within, room, with_far_frames
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Placement, Tier, Workspace, ops_reading
from ntransformer.program.batch import PAGE_SIZE, Capacity, pages_for

DISK_TOKENS = 32768
"""Unasked, weights step down to the disk only for so many, which an agent needs to work at all."""

IDLE_CONTEXTS = 8

CHECKPOINT_SHARE = 0.25
"""Of the RAM that the weights have left, what checkpoints get ahead of a longer context."""


class Demand(NamedTuple):
    parallel: int = 1
    least_pages: int | None = None
    """The pool may be cut to so many, and the context with it. None: it may not be cut."""
    idle_share: float = 0.0
    """Of the RAM that is left at the end, what conversations may wait in."""


def grow(
    base: Placement, draft: ModelDraft | None, workspace: Workspace, demand: Demand
) -> tuple[Placement, ModelDraft | None] | None:
    """Spends what the weights have left of each memory. None if too little can be held."""
    # A table in RAM is a small gain, which on the CPU or beside the disk would cost weights' room.
    ample = _with_tables(base, draft) if base.on_gpu else (base, draft)
    ample = _with_checkpoints(*ample, demand.parallel, CHECKPOINT_SHARE)
    grown = _lengthened(*ample, workspace, demand)
    if grown is not None and not grown.top.uses_disk:
        draft = ample[1]
    elif (grown := _lengthened(base, draft, workspace, demand)) is None:
        return None
    grown, draft = _with_checkpoints(*_with_tables(grown, draft), demand.parallel, 1)
    grown, draft = _with_checkpoints(grown, draft, IDLE_CONTEXTS, demand.idle_share / 2)
    return _with_idle_room(grown, draft, demand.idle_share), draft


def _lengthened(
    base: Placement, draft: ModelDraft | None, workspace: Workspace, demand: Demand
) -> Placement | None:
    wanted, device, layout = base.capacity, base.device_tier, base.work.frames
    needed = frames_needed(layout, wanted)
    base = _with_own_frames(base, min(needed - base.frames, _spare_frames(base, draft, device)))

    def sized(pages: int) -> Capacity:
        return with_pages(base.capacity, layout, pages, demand.parallel)

    def reaching(pages: int, *, to_disk: bool) -> Placement:
        frames = frames_needed(layout, sized(pages))
        return frames_within(base, _spare(base, draft, Tier.RAM), frames, to_disk=to_disk)

    def held(placement: Placement, most: int) -> int:
        return min(most, pages_within(base, room(placement.top), demand.parallel))

    least = wanted.pages if demand.least_pages is None else demand.least_pages
    grown = reaching(wanted.pages, to_disk=False)
    pages, usable = held(grown, wanted.pages), min(wanted.pages, max(least, pages_for(DISK_TOKENS)))
    if pages < usable and (more := held(other := reaching(usable, to_disk=True), usable)) > pages:
        grown, pages = other, more
    if pages < least:
        return None
    if pages < wanted.pages:
        # Its tables shrink with the context, so the workspace is no larger.
        capacity = replace(sized(pages), context=min(wanted.context, pages * PAGE_SIZE))
        grown = replace(grown, capacity=capacity, workspace=workspace(grown.program, capacity))
    return grown


def pages_within(placement: Placement, frames: int, parallel: int) -> int:
    """How many of its pool's pages so many frames hold."""
    layout, capacity = placement.work.frames, placement.capacity

    def is_too_many(pages: int) -> bool:
        return frames_needed(layout, with_pages(capacity, layout, pages, parallel)) > frames

    return bisect_left(range(1, capacity.pages + 1), True, key=is_too_many)


def in_words(placement: Placement, wanted: int) -> str:
    context = placement.capacity.context
    return f"{context:,} tokens" + f", all that memory holds of {wanted:,}" * (context < wanted)


def _spare(placement: Placement, draft: ModelDraft | None, memory: Tier) -> int:
    lines: list[Line] = [driver_line(placement.budget), *account(placement)]
    lines += draft.account if draft else ()
    left = placement.budget.limits[memory] - total(lines, memory)
    unlisted = unlisted_ram(placement) + (unlisted_ram(draft.placement) if draft else 0)
    return max(min(0, left), left - unlisted * (memory == Tier.RAM))


def _spare_frames(placement: Placement, draft: ModelDraft | None, memory: Tier) -> int:
    size = placement.work.frames.nbytes
    return _spare(placement, draft, memory) // size if size else 0


def _with_own_frames(base: Placement, more: int) -> Placement:
    if more <= 0:
        return base
    capacity = replace(base.capacity, frames=base.frames + more)
    return replace(
        base, capacity=capacity, workspace=base.workspace + more * base.work.frames.nbytes
    )


def _with_tables(
    target: Placement, draft: ModelDraft | None
) -> tuple[Placement, ModelDraft | None]:
    """The embedding tables come into RAM, if they fit."""
    placements, spare = (
        [target, *([draft.placement] if draft else [])],
        _spare(target, draft, Tier.RAM),
    )
    for index, each in enumerate(placements):
        tiers = each.table_tiers
        for table in tiers:
            is_due = tiers[table] == Tier.DISK and not ops_reading(each.program, table)
            if is_due and footprint((table,)) <= spare:
                tiers[table], spare = Tier.RAM, spare - footprint((table,))
        first, *others = tiers.values()
        placements[index] = replace(each, table_tier=first, other_table_tiers=tuple(others))
    return placements[0], ModelDraft(placements[1]) if draft else None


def _with_checkpoints(
    target: Placement, draft: ModelDraft | None, chats: int, share: float
) -> tuple[Placement, ModelDraft | None]:
    """A prefix is resumed where both models have a checkpoint, so both get more alike."""
    placements = [target, *([draft.placement] if draft else [])]
    held = [each for each in placements if each.capacity.checkpoints]
    if slot := sum(checkpoint_bytes(each.program) for each in held):
        more = int(share * _spare(target, draft, Tier.RAM)) // slot
        most = min(MOST_CHECKPOINTS, held[0].capacity.checkpoints + more)
        wider = [with_checkpoints(each.capacity, chats, most) for each in placements]
        placements = [
            replace(each, capacity=max(each.capacity, other, key=lambda c: c.checkpoints))
            for each, other in zip(placements, wider, strict=True)
        ]
    return placements[0], ModelDraft(placements[1]) if draft else None


def _with_idle_room(placement: Placement, draft: ModelDraft | None, share: float) -> Placement:
    capacity = placement.capacity
    pages, each = pages_for(capacity.context), placement.work.frames.frames_read(capacity.context)
    frames = min(IDLE_CONTEXTS * each, int(share * _spare_frames(placement, draft, Tier.RAM)))
    wider = with_far_frames(placement, frames)
    growth = replace(
        wider.growth, idle_frames=wider.growth.far_frames - placement.growth.far_frames
    )
    gained, windows = room(wider) - room(placement), capacity.windows
    if windows is not None:
        windows = windows._replace(beyond=gained // placement.work.frames.windowed)
    capacity = replace(capacity, idle_pages=gained * pages // max(1, each), windows=windows)
    return replace(wider, capacity=capacity, growth=growth)
