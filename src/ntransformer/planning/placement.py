"""Which tier holds each weight. Only sizes matter here, never speeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from ntransformer.errors import BudgetError
from ntransformer.planning import experts
from ntransformer.planning.experts import ExpertPool
from ntransformer.planning.packing import BLOCK, footprint
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Group, Program, matrices, vectors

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


class Tier(StrEnum):
    VRAM = "vram"
    RAM = "ram"
    DISK = "disk"


@dataclass(frozen=True, slots=True)
class Budget:
    ram: int
    vram: int | None = None
    """None: there is no GPU, and the CPU computes."""
    vram_overhead: int = 0
    """What the driver takes for itself: the context, code and graphs."""


@dataclass(frozen=True, slots=True)
class Placement:
    program: Program
    budget: Budget
    capacity: Capacity
    workspace: int
    """Scratch and KV."""
    tiers: Mapping[int, Tier]
    """For the index of each op that has matrices."""
    table_tier: Tier
    """The embedding table's. It is never streamed: a step needs only its tokens' rows."""
    link_ring: int
    """Bytes of VRAM that streamed weights pass through."""
    disk_ring: int
    """Bytes of RAM that weights from the disk pass through."""
    experts: tuple[ExpertPool, ...] = ()
    """They get what the matrices that every token needs have left of each tier."""

    @property
    def caches_experts(self) -> bool:
        return any(pool.spare_vram or pool.spare_ram for pool in self.experts)

    @property
    def passing_vram(self) -> int:
        """The bytes of VRAM that weights come into while the model runs."""
        return self.link_ring + sum(pool.spare_vram * pool.slot_bytes for pool in self.experts)

    @property
    def uses_disk(self) -> bool:
        return self.disk_ring > 0 or any(pool.disk for pool in self.experts)

    @property
    def on_gpu(self) -> bool:
        return self.budget.vram is not None

    @property
    def home(self) -> Tier:
        """The tier that the device computes from."""
        return Tier.VRAM if self.on_gpu else Tier.RAM

    def ops_in(self, *tiers: Tier) -> list[int]:
        return [op for op, tier in self.tiers.items() if tier in tiers]

    def matrix_bytes(self, ops: Sequence[int]) -> int:
        return sum(matrix.nbytes for op in ops for matrix in matrices(self.program.ops[op]))


@dataclass(frozen=True, slots=True)
class Extras:
    """What speculation and requantizing add to a plain run."""

    tree_rows: int = 0
    """Chunks are cut below this, a whole tree, only if the model cannot run otherwise."""
    draft_bytes: Callable[[Capacity], int] | None = None
    """What a draft model takes of the device's memory."""
    streamed_as: Program | None = None
    """The program again, with the matrices that an op has if it does not stay on the device."""


PLAIN = Extras()


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """How the device's own memory is divided."""

    capacity: Capacity
    kept: frozenset[int]
    ring: int
    room: int
    """For the kept ops' matrices."""


@dataclass(frozen=True, slots=True)
class _Split:
    kept: frozenset[int]
    ring: int


def place(
    program: Program, budget: Budget, wanted: Capacity, workspace: Callable[[Capacity], int]
) -> Placement:
    """Fills the device's memory, then RAM. `wanted` may come back with fewer rows."""
    home = divide_home(program, budget, wanted, workspace)
    return settle(program, budget, home, workspace(home.capacity))


def op_sizes(program: Program) -> dict[int, int]:
    return {i: footprint(matrices(op)) for i, op in enumerate(program.ops) if matrices(op)}


def divide_home(
    program: Program,
    budget: Budget,
    wanted: Capacity,
    workspace: Callable[[Capacity], int],
    extras: Extras = PLAIN,
) -> DeviceMemory:
    sizes = op_sizes(program)
    passing = op_sizes(extras.streamed_as) if extras.streamed_as else sizes
    on_gpu = budget.vram is not None
    limit = budget.ram if budget.vram is None else budget.vram
    fixed = footprint(program.vectors) + budget.vram_overhead + experts.least_bytes(program)
    # Attention runs where the KV is, so a streamed FFN can go to the CPU and attention cannot.
    first = ("attention",) if on_gpu else ()
    most_ring = int(limit * DRAFT_RING_SHARE) if extras.draft_bytes else 0

    def reserved(capacity: Capacity) -> int:
        return workspace(capacity) + (extras.draft_bytes(capacity) if extras.draft_bytes else 0)

    all_experts = sum(pool.count * pool.slot_bytes for pool in experts.pools_of(program))
    beside_weights = limit - fixed - sum(sizes.values()) - all_experts
    for capacity, depth in _attempts(wanted, extras.tree_rows, reserved, limit, beside_weights):
        room = limit - fixed - reserved(capacity)
        if split := _split(program, sizes, passing, room, depth, first, most_ring):
            return DeviceMemory(capacity, split.kept, split.ring, room - split.ring)
    smallest = _with_rows(wanted, FEWEST_ROWS)
    least = fixed + reserved(smallest) + max(passing.values())
    draft = reserved(smallest) - workspace(smallest)
    raise too_small("--vram" if on_gpu else "--ram", limit, least, wanted.context, draft)


def settle(program: Program, budget: Budget, home: DeviceMemory, workspace: int) -> Placement:
    """Finds a tier for all that does not stay on the device."""
    sizes, on_gpu = op_sizes(program), budget.vram is not None
    rest = {op: size for op, size in sizes.items() if op not in home.kept}
    least = experts.least_bytes(program)
    left = least + max(0, home.room - sum(sizes[op] for op in home.kept))
    if on_gpu:
        pools = experts.fill_vram(program, left)
        cached = program.experts if any(pool.spare_vram for pool in pools) else []
        # The CPU keeps its own copy of the norms of what it may compute.
        norms = footprint(
            v for op in (*(program.ops[i] for i in rest), *cached) for v in vectors(op)
        )
        fixed = norms + (least if cached else 0)
        host = _split(program, rest, rest, budget.ram - fixed, 1, ())
        if host is None:
            raise too_small("--ram", budget.ram, fixed + max(rest.values(), default=0), None)
        left = budget.ram - norms - host.ring - sum(sizes[op] for op in host.kept)
    else:
        pools, host = experts.pools_of(program), _Split(home.kept, home.ring)
    pools = experts.fill_ram(program, pools, left)
    spare_ram = 0 if host.ring else left - experts.ram_taken(program, pools)

    tiers = {op: Tier.RAM if op in host.kept else Tier.DISK for op in sizes}
    if on_gpu:
        tiers |= dict.fromkeys(home.kept, Tier.VRAM)
    table_tier = Tier.RAM if footprint((program.table,)) <= spare_ram else Tier.DISK
    for op, tier in tiers.items():
        if program.table in matrices(program.ops[op]):
            table_tier = tier
    rings = (home.ring if on_gpu else 0, host.ring)
    return Placement(
        program, budget, home.capacity, workspace, tiers, table_tier, *rings, tuple(pools)
    )


def spread(sizes: Sequence[int], room: int) -> list[int]:
    """Indices of evenly spaced items that come close to `room` without passing it.

    Even spacing keeps every pipe busy with a small ring: none faces a long run of one tier.
    """
    total = sum(sizes)
    chosen, taken, seen = [], 0, 0
    for index, size in enumerate(sizes):
        seen += size
        if taken + size <= room and (2 * taken + size) * total <= 2 * seen * room:
            chosen.append(index)
            taken += size
    return chosen


def _with_rows(wanted: Capacity, rows: int) -> Capacity:
    rows = min(wanted.rows, rows)
    return replace(
        wanted, rows=rows, outputs=min(wanted.outputs, rows), sequences=min(wanted.sequences, rows)
    )


def _attempts(
    wanted: Capacity,
    tree_rows: int,
    workspace: Callable[[Capacity], int],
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
    all_resident = workspace(efficient) <= beside_weights
    most = beside_weights if all_resident else workspace(efficient) + limit * CHUNK_SHARE
    yield from ((capacity, RING_DEPTH) for capacity in larger if workspace(capacity) <= most)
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
) -> _Split | None:
    """Divides `room` between ops that stay and a ring for the others, whose sizes are `passing`."""
    if sum(sizes.values()) <= room:
        return _Split(frozenset(sizes), 0)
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
            for groups in ([g for g in body if g.kind in first], body):
                chosen = _fill(groups, {op: sizes[op] for op in sizes if op not in kept}, left)
                left -= sum(sizes[op] for op in chosen)
                kept = kept | chosen
            return _Split(frozenset(kept), ring)
    return None


def _fill(groups: Sequence[Group], sizes: Mapping[int, int], room: int) -> set[int]:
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


def too_small(
    flag: str, given: int, least: int, context: int | None, draft: int = 0
) -> BudgetError:
    shorter = f", or a context shorter than {context} (-c)" if context else ""
    beside = f" and its draft, which takes {draft / 2**20:,.0f} MiB" if draft else ""
    return BudgetError(
        f"{given / 2**20:,.0f} MiB of {flag[2:].upper()} is too little for this model{beside}. "
        f"The smallest budget that works is {flag} {-(-least // 2**20)}MiB{shorter}."
    )
