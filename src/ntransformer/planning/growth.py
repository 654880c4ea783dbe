"""Plans how weights step down a tier as KV grows, and come back as it shrinks.

Each level has all that the one before has given up, and a little more. What gives way lies side
by side on the device, so its memory simply becomes frames. When nothing more can, or when it is
quicker so, the rest of a GPU's pages lie in RAM.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from ntransformer.planning import experts
from ntransformer.planning.account import account, host_reservations, mailbox_bytes, total
from ntransformer.planning.experts import FEWEST_SPARES, MOST_SPARES, SPARE_SHARE, ExpertPool
from ntransformer.planning.placement import (
    Growth,
    Level,
    Placement,
    Tier,
    op_sizes,
    ops_shared_with_draft,
)
from ntransformer.planning.tiering import RING_DEPTH, fitting_mailbox
from ntransformer.program.frames import FrameLayout

LEVEL_SHARE = 1 / 32
"""Of the device's budget, what a level gives up. Each change of level records new graphs."""

FINER = 4
"""While few of a dense model's weights have left, each costs a token much of its time. A level then
adds only this part to them, and at least this part of the usual."""

MAILBOX_SHARE = 1 / 16

TRANSIT_FRAMES = 1
"""Of RAM, kept empty so that a page can leave the GPU before another comes."""


def frames_within(placement: Placement, spare_ram: int, wanted: int, *, to_disk: bool) -> Placement:
    """With room for as many of the `wanted` frames as the weights and `spare_ram` can make."""
    layout = placement.work.frames
    if placement.frames >= wanted:
        return placement
    grown = _stepping_down(placement, spare_ram, wanted, to_disk=to_disk)
    if not placement.on_gpu or (lacking := wanted - grown.top.frames) <= 0:
        return grown
    far = _with_stages(layout, lacking) + TRANSIT_FRAMES
    if to_disk and far * layout.nbytes <= spare_ram:
        grown = _stepping_down(placement, spare_ram - far * layout.nbytes, wanted, to_disk=True)
    left = spare_ram - total(account(grown), Tier.RAM) + total(account(placement), Tier.RAM)
    far = _with_stages(layout, wanted - grown.top.frames) + TRANSIT_FRAMES
    return with_far_frames(grown, min(far, left // layout.nbytes))


def with_far_frames(placement: Placement, more: int) -> Placement:
    frames = placement.growth.far_frames + more
    growth = replace(placement.growth, far_frames=frames if frames > TRANSIT_FRAMES else 0)
    return replace(placement, growth=growth)


def room(placement: Placement) -> int:
    """The frames that can be in use at the placement's level."""
    return placement.frames + max(0, placement.growth.far_frames - TRANSIT_FRAMES)


def stage_frames(layout: FrameLayout, far: int) -> int:
    """Those that hold one layer of so many far frames, and of the ones that they displace."""
    layers = layout.nbytes // max(1, layout.layer_bytes)
    return -(-far // (layers - 1)) if layers > 1 else 0


def _with_stages(layout: FrameLayout, far: int) -> int:
    return far + stage_frames(layout, far)


def _stepping_down(base: Placement, spare_ram: int, wanted: int, *, to_disk: bool) -> Placement:
    program, first = base.program, base.growth.levels[:1] or (Level.of(base),)
    order: list[tuple[int, Tier]] = []
    mailbox_rows = base.mailbox_rows
    if base.on_gpu:
        rows, cached = base.capacity.rows, bool(base.experts)
        if base.growth.offloads and not mailbox_rows:
            share = int(spare_ram * MAILBOX_SHARE)
            mailbox_rows = fitting_mailbox(program, base.capacity, share, share, cached=cached)
            spare_ram -= mailbox_bytes(program, mailbox_rows)
        before = host_reservations(program, rows, caches_experts=base.caches_experts)
        after = host_reservations(program, rows, caches_experts=cached)
        spare_ram -= total(after, Tier.RAM) - total(before, Tier.RAM) * bool(base.passing_vram)
    if spare_ram < 0 or base.growth.is_capped:
        return base
    start = first[0]._replace(mailbox_rows=mailbox_rows)
    if base.experts:
        more = _expert_levels(base, start, spare_ram, wanted, to_disk=to_disk)
    else:
        more = _dense_levels(base, start, spare_ram, wanted, order, to_disk=to_disk)
    levels = list(first)
    for level in more:
        levels += [level] * (level.frames > levels[-1].frames)
        if level.frames >= wanted:
            break
    growth = Growth(tuple(order[: levels[-1].ops]), tuple(levels), offloads=base.growth.offloads)
    return replace(base, growth=growth) if levels[1:] else base


def _stride(base: Placement) -> int:
    return int(base.budget.limits[base.device_tier] * LEVEL_SHARE)


def _dense_levels(
    base: Placement,
    level: Level,
    ram: int,
    wanted: int,
    order: list[tuple[int, Tier]],
    *,
    to_disk: bool,
) -> Iterator[Level]:
    """Fills `order` as it goes. A ring that the base lacks comes out of the first ops' memory."""
    sizes, groups = op_sizes(base.program), _giving_way(base)
    size = base.work.frames.nbytes
    largest = max((sizes[op] for ops in groups for op in ops), default=0)
    all_bytes = sum(sizes[op] for ops in groups for op in ops)
    carved = 0 if base.device_ring else min(RING_DEPTH, all_bytes // max(1, 2 * largest)) * largest
    ring, disk_ring = base.device_ring or carved, base.disk_ring
    needed = (wanted - level.frames) * size + carved
    if not base.on_gpu:
        disk_ring, ram = ring, 0
    elif to_disk and not disk_ring and min(all_bytes, needed + largest) > ram:
        disk_ring = min(RING_DEPTH, ram // max(1, largest)) * largest
        ram -= disk_ring
    freed, closed, uses_disk = 0, 0, False
    gone = sum(nbytes for tier, nbytes in base.tier_bytes.items() if tier != base.device_tier)

    def reached() -> Level:
        return level._replace(
            ops=len(order),
            link_ring=ring * base.on_gpu,
            disk_ring=disk_ring if uses_disk else base.disk_ring,
            frames=level.frames + (freed - carved) // size,
        )

    for ops in groups:
        for op in (op for op in ops if sizes[op] <= ring):
            if sizes[op] <= ram:
                tier, ram = Tier.RAM, ram - sizes[op]
            elif to_disk and sizes[op] <= disk_ring:
                tier, uses_disk = Tier.DISK, True
            else:
                continue
            order.append((op, tier))
            freed += sizes[op]
        stride = min(_stride(base), max(_stride(base), gone + closed) // FINER)
        if freed - carved - closed >= stride or freed >= needed:
            closed = freed - carved
            yield reached()
    yield reached()


def _giving_way(base: Placement) -> list[list[int]]:
    """The groups on the device, in an order whose every start is spread evenly through the model.

    Beside a GPU the FFNs go first, since the CPU can multiply those.
    """
    program, fixed = base.program, ops_shared_with_draft(base.program)
    held = set(base.ops_in(base.device_tier)) - fixed
    ranked = []
    for is_late in (False, True):
        groups = [
            ops
            for group in program.groups
            if group.kind in ("attention", "ffn")
            and is_late == (base.on_gpu and group.kind == "attention")
            and (ops := [op for op in group.ops if op in held])
        ]
        ranked += [groups[n] for n in sorted(range(len(groups)), key=lambda n: f"{n:032b}"[::-1])]
    return ranked


def _expert_levels(
    base: Placement, level: Level, ram: int, wanted: int, *, to_disk: bool
) -> Iterator[Level]:
    """Every pool gives up the same share of its slots. The matrices that every token needs stay."""
    if base.experts_on_disk and not to_disk:
        return
    if not (base.on_gpu or base.experts_on_disk):
        return
    size = base.work.frames.nbytes
    pools = [_as_cache(pool) if base.on_gpu else pool for pool in base.experts]
    most = [max(0, pool.vram - pool.lent) if base.on_gpu else pool.ram for pool in pools]
    whole = sum(count * pool.slot_bytes for count, pool in zip(most, pools, strict=True))
    # Rounding takes up to a slot and a frame from each pool.
    needed = (wanted - level.frames) * size + sum(size + pool.slot_bytes for pool in pools)
    before = experts.ram_taken(base.program, base.experts)

    def giving(nbytes: int) -> Level:
        counts = [count * min(nbytes, whole) // max(1, whole) for count in most]
        left = tuple(_without(base, *each) for each in zip(pools, counts, strict=True))
        gained = sum(n * pool.slot_bytes // size for n, pool in zip(counts, pools, strict=True))
        return level._replace(experts=left, frames=level.frames + gained)

    def fits(each: Level) -> bool:
        return experts.ram_taken(base.program, each.experts) - before <= ram

    end = min(whole, needed)
    if not fits(giving(end)):
        end = ram - (experts.ram_taken(base.program, pools) - before)
    strides = (*range(_stride(base), end, max(1, _stride(base))), max(0, end))
    yield from takewhile(fits, map(giving, strides))


def _as_cache(pool: ExpertPool) -> ExpertPool:
    """One that is wholly resident has no spare slots yet."""
    if pool.spare_vram:
        return pool
    spares = min(pool.vram, max(FEWEST_SPARES, min(MOST_SPARES, int(pool.vram * SPARE_SHARE))))
    return replace(pool, vram=pool.vram - spares, ram=spares, spare_vram=spares, spare_ram=spares)


def _without(base: Placement, pool: ExpertPool, slots: int) -> ExpertPool:
    if not base.on_gpu:
        return replace(pool, ram=pool.ram - slots)
    return replace(pool, vram=pool.vram - slots, ram=pool.ram + slots * (not base.experts_on_disk))
