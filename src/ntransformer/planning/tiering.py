"""Fills the device's memory with weights, and then RAM. Only sizes matter here, never speeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ntransformer.errors import BudgetError
from ntransformer.planning import experts
from ntransformer.planning.account import Line, host_reservations, mailbox_bytes, total
from ntransformer.planning.packing import BLOCK, footprint
from ntransformer.planning.placement import (
    Budget,
    Growth,
    Placement,
    Tier,
    op_sizes,
    ops_reading,
    ops_shared_with_draft,
    repeats,
    with_repeats,
)
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Group, Program, matrices

RING_DEPTH = 3
"""A ring holds this many of its largest op: one in use, one arriving, one for slack."""

DRAFT_RING_DEPTH = 8
DRAFT_RING_SHARE = 1 / 12
"""Beside a draft model a ring may be deeper, up to this share of the budget. The pipe would idle
while the draft runs, so bytes that it fetches meanwhile are as good as resident ones."""

EFFICIENT_ROWS = 512
"""Prefill chunks are cut below this only if the model cannot run otherwise."""

FEWEST_ROWS = 16
CHUNK_SHARE = 1 / 8
"""Of the budget, what larger chunks may take from the resident weights."""

SMALL_MAILBOX_ROWS, MAILBOX_ROWS, EXPERT_MAILBOX_ROWS = 32, 256, 1024
"""The CPU helps most with the first. By the second its share has faded out, even beside a slow
link, but for experts, which each see only a few of a pass's rows."""


class TooSmallError(BudgetError):
    def __init__(self, memory: Tier, given: int, least: int, beside: str = "") -> None:
        super().__init__(
            f"{given / 2**20:,.0f} MiB of {memory.upper()} is too little for this model{beside}. "
            f"The smallest budget that works is --{memory} {-(-least // 2**20)}MiB."
        )
        self.memory, self.least, self.beside = memory, least, beside


@dataclass(frozen=True, slots=True)
class Split:
    """Of one memory: the ops that stay in it, and the ring that the others pass through."""

    kept: frozenset[int]
    ring: int


def divide_device(
    program: Program,
    streamed_as: Program,
    budget: Budget,
    wanted: Capacity,
    reserved: Callable[[Capacity], Sequence[Line]],
    *,
    tree_rows: int,
    deep_ring: bool,
) -> tuple[Capacity, Split]:
    """`wanted` may come back with fewer rows, but fewer than `tree_rows` only as a last resort.

    `streamed_as` is the program with the matrices that an op has if it does not stay.
    """
    device, pinned = budget.device_tier, ops_shared_with_draft(program)
    limit, sizes = budget.limits[device], op_sizes(program)
    passing = sizes if streamed_as is program else op_sizes(streamed_as)
    shared = {matrix for op in pinned for matrix in matrices(program.ops[op])}
    fixed = experts.least_bytes(program) + footprint(shared)
    sizes, passing = ({op: s[op] for op in s if op not in pinned} for s in (sizes, passing))

    def taken(capacity: Capacity) -> int:
        return fixed + total(reserved(capacity), device)

    # Attention runs where the KV is, so a streamed FFN can go to the CPU and attention cannot.
    first = ("attention",) if device == Tier.VRAM else ()
    most_ring = int(limit * DRAFT_RING_SHARE) if deep_ring else 0
    all_experts = sum(pool.count * pool.slot_bytes for pool in experts.pools_of(program))
    beside_weights = limit - sum(sizes.values()) - all_experts
    smallest, largest_op = _with_rows(wanted, FEWEST_ROWS), max(passing.values())
    for capacity, depth in _attempts(wanted, tree_rows, taken, limit, beside_weights):
        room = limit - taken(capacity)
        if split := _split(program, sizes, passing, room, depth, first, most_ring):
            return capacity, Split(split.kept | pinned, split.ring)
        if taken(smallest) + largest_op > limit:
            break
    drafting = [line for line in reserved(smallest) if line.item.startswith("draft")]
    draft = total(drafting, device)
    beside = f" and its draft, which takes {draft / 2**20:,.0f} MiB" if draft else ""
    raise TooSmallError(device, limit, taken(smallest) + largest_op, beside)


def settle(
    program: Program,
    budget: Budget,
    capacity: Capacity,
    workspace: int,
    device: Split,
    reserved: Sequence[Line],
    *,
    layer_caps: Mapping[Tier, int],
    offload: bool,
) -> Placement:
    """Finds a tier for all that does not stay on the device. Tables are left in the file."""
    sizes, on_gpu, mailbox_rows = op_sizes(program), budget.vram is not None, 0
    layers = max(1, len({group.layer for group in program.groups} - {None}))
    shares = {tier: min(1.0, layer_caps.get(tier, layers) / layers) for tier in Tier}
    room = {tier: limit - total(reserved, tier) for tier, limit in budget.limits.items()}
    host = device = _capped(program, sizes, device, shares[budget.device_tier])
    pools = experts.pools_of(program)

    def left(tier: Tier, split: Split) -> int:
        return room[tier] - split.ring - sum(sizes[op] for op in split.kept)

    if on_gpu:
        pools = experts.fill_vram(program, left(Tier.VRAM, device), shares[Tier.VRAM])
        cached = any(pool.spare_vram for pool in pools)
        rest = {op: size for op, size in sizes.items() if op not in device.kept}
        beside = host_reservations(program, capacity.rows, caches_experts=cached)
        room[Tier.RAM] -= total(beside, Tier.RAM) if rest or cached else 0
        for_experts = experts.least_bytes(program) if cached else 0
        spare = room[Tier.RAM] - for_experts - max(rest.values(), default=0)
        if offload and (rest or cached):
            lacking = sum((p.count - p.vram + p.spare_vram) * p.slot_bytes for p in pools)
            idle = room[Tier.RAM] - sum(rest.values()) - (lacking if cached else 0)
            mailbox_rows = fitting_mailbox(program, capacity, idle, spare, cached=cached)
            room[Tier.RAM] -= mailbox_bytes(program, mailbox_rows)
        found = _split(program, rest, rest, room[Tier.RAM] - for_experts, 1, ())
        if found is None:
            raise TooSmallError(Tier.RAM, budget.ram, budget.ram - spare)
        host = _capped(program, sizes, found, shares[Tier.RAM])
    pools = experts.fill_ram(program, pools, left(Tier.RAM, host), shares[Tier.RAM])

    tiers = {op: Tier.RAM if op in host.kept else Tier.DISK for op in sizes}
    if on_gpu:
        tiers |= dict.fromkeys(device.kept, Tier.VRAM)
    tiers = with_repeats(program, tiers)
    tied = next((tiers[op] for op in ops_reading(program, program.table)), Tier.DISK)
    rings = (device.ring if on_gpu else 0, host.ring)
    growth = Growth(offloads=offload, is_capped=bool(layer_caps))
    held = (tiers, tied, *rings, tuple(pools), mailbox_rows)
    return Placement(program, budget, capacity, workspace, *held, growth=growth)


def spread(sizes: Sequence[int], room: int) -> list[int]:
    """Indices of evenly spaced items that come close to `room` without passing it.

    Even spacing keeps every pipe busy with a small ring: none faces a long run of one tier.
    """
    whole = sum(sizes)
    chosen, taken, seen = [], 0, 0
    for index, size in enumerate(sizes):
        seen += size
        if taken + size <= room and (2 * taken + size) * whole <= 2 * seen * room:
            chosen.append(index)
            taken += size
    return chosen


def fitting_mailbox(
    program: Program, capacity: Capacity, idle: int, spare: int, *, cached: bool
) -> int:
    """A large one only in RAM that no weight wants, and none if the model could not run with it."""
    most = EXPERT_MAILBOX_ROWS if cached else MAILBOX_ROWS
    rows = min(most, capacity.own_rows or most, capacity.rows)
    while rows > SMALL_MAILBOX_ROWS and mailbox_bytes(program, rows) > idle:
        rows = max(SMALL_MAILBOX_ROWS, rows // 2)
    while rows and mailbox_bytes(program, rows) > spare:
        rows //= 2
    return rows


def _capped(program: Program, sizes: Mapping[int, int], split: Split, share: float) -> Split:
    """Holds a memory to that share of the layers. The room that this leaves pays for the ring."""
    if share == 1:
        return split
    body = [op for g in program.groups if g.layer is not None for op in g.ops if op in sizes]
    held = [op for op in body if op in split.kept]
    room = int(share * sum(sizes[op] for op in body))
    moved = set(held) - {held[index] for index in spread([sizes[op] for op in held], room)}
    freed = [sizes[op] for op in moved]
    ring = min(RING_DEPTH * max(freed, default=0), split.ring + sum(freed))
    return Split(split.kept - moved, max(split.ring, ring))


def _with_rows(wanted: Capacity, rows: int) -> Capacity:
    rows = min(wanted.rows, rows)
    return replace(
        wanted,
        rows=rows,
        outputs=min(wanted.outputs, rows),
        sequences=min(wanted.sequences, rows),
        journal=min(wanted.journal, rows),
        own_rows=wanted.own_rows if wanted.own_rows < rows else 0,
    )


def _attempts(
    wanted: Capacity,
    tree_rows: int,
    taken: Callable[[Capacity], int],
    limit: int,
    beside_weights: int,
) -> Iterator[tuple[Capacity, int]]:
    """Capacities, each with the shallowest ring it is worth, from best to least."""
    halvings = [wanted]
    while halvings[-1].rows > FEWEST_ROWS:
        floor = tree_rows if halvings[-1].rows > tree_rows else 0
        halvings.append(_with_rows(wanted, max(FEWEST_ROWS, floor, halvings[-1].rows // 2)))
    efficient = _with_rows(wanted, max(EFFICIENT_ROWS, tree_rows))
    larger = [capacity for capacity in halvings if capacity.rows > efficient.rows]
    smaller = [capacity for capacity in halvings if capacity.rows < efficient.rows]
    # Larger chunks must not be what pushes a weight off the device.
    all_resident = taken(efficient) <= beside_weights
    most = beside_weights if all_resident else taken(efficient) + limit * CHUNK_SHARE
    yield from ((capacity, RING_DEPTH) for capacity in larger if taken(capacity) <= most)
    for depth in (2, 1):
        yield from ((capacity, depth) for capacity in (efficient, *smaller))


def _split(
    program: Program,
    sizes: Mapping[int, int],
    passing: Mapping[int, int],
    room: int,
    least_depth: int,
    first: tuple[str, ...],
    most_ring: int = 0,
) -> Split | None:
    """Divides `room` between ops that stay and a ring for the others, whose sizes are `passing`."""
    if sum(sizes.values()) <= room:
        return Split(frozenset(sizes), 0)
    if room <= 0:
        return None
    head = {op for g in program.groups if g.kind == "head" for op in g.ops if op in sizes}
    head_size = sum(passing[op] for op in head)
    largest = max((size for op, size in passing.items() if op not in head), default=0)
    depths = range(RING_DEPTH, least_depth - 1, -1)
    # The head is by far the largest op, so keeping it costs less than a ring that could hold it.
    choices = [(head, depth * largest) for depth in depths if depth > 1]
    if most_ring > RING_DEPTH * largest:
        choices.insert(0, (head, min(most_ring // BLOCK * BLOCK, DRAFT_RING_DEPTH * largest)))
    choices += [(set(), max(head_size, depth * largest)) for depth in depths]
    for kept, ring in choices:
        left = room - ring - sum(sizes[op] for op in kept)
        if left >= 0:
            body = [group for group in program.groups if group.kind != "head"]
            # What a loop reads would be moved once for each time round.
            looped = set(repeats(program).values())
            early = [g for g in body if g.kind in first]
            for groups in ([g for g in body if not looped.isdisjoint(g.ops)], early, body):
                chosen = fill_groups(
                    groups, {op: sizes[op] for op in sizes if op not in kept}, left
                )
                left -= sum(sizes[op] for op in chosen)
                kept = kept | chosen
            return Split(frozenset(kept), ring)
    return None


def fill_groups(groups: Sequence[Group], sizes: Mapping[int, int], room: int) -> set[int]:
    """Whole groups, evenly spaced, then single ops for what room is left."""
    members = [ops for group in groups if (ops := [op for op in group.ops if op in sizes])]
    picked = spread([sum(sizes[op] for op in ops) for ops in members], room)
    chosen = {op for index in picked for op in members[index]}
    room -= sum(sizes[op] for op in chosen)
    for op in (op for ops in members for op in ops):
        if op not in chosen and sizes[op] <= room:
            chosen.add(op)
            room -= sizes[op]
    return chosen
