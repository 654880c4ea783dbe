"""Where each weight lies, and what else is held beside the weights."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from ntransformer.formats.tensor import Tensor
from ntransformer.planning.experts import ExpertPool, routers
from ntransformer.planning.packing import footprint
from ntransformer.planning.work import Work
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Linear, Program, Route, matrices

Workspace = Callable[[Program, Capacity], int]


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

    @property
    def limits(self) -> dict[Tier, int]:
        """Of each memory, from the one that the device computes from outward."""
        return ({} if self.vram is None else {Tier.VRAM: self.vram}) | {Tier.RAM: self.ram}

    @property
    def device_tier(self) -> Tier:
        return Tier.RAM if self.vram is None else Tier.VRAM


class Level(NamedTuple):
    """What differs between a placement's levels."""

    frames: int
    """Of KV, on the device."""
    ops: int
    """So many of `Growth.order` have stepped down."""
    experts: tuple[ExpertPool, ...]
    link_ring: int
    disk_ring: int
    mailbox_rows: int

    @classmethod
    def of(cls, base: "Placement") -> "Level":
        return cls(base.frames, 0, base.experts, base.link_ring, base.disk_ring, base.mailbox_rows)


@dataclass(frozen=True, slots=True)
class Growth:
    """How a placement makes room for KV: see growth.py."""

    order: tuple[tuple[int, Tier], ...] = ()
    """Ops, and where each goes."""
    levels: tuple[Level, ...] = ()
    far_frames: int = 0
    """In RAM, outside the workspace. Only beside a GPU are they any slower."""
    idle_frames: int = 0
    """Of those, the ones that are there only for conversations to wait in."""
    offloads: bool = False
    is_capped: bool = False
    """The tiers' shares of the layers were given, so none may change."""


@dataclass(frozen=True)
class Placement:
    program: Program
    budget: Budget
    capacity: Capacity
    workspace: int
    """Scratch, KV, live recurrent states and the journal."""
    tiers: Mapping[int, Tier]
    """For the index of each op of `program.ops` that has matrices."""
    table_tier: Tier
    """The embedding table's. It is never streamed: a step needs only its tokens' rows."""
    link_ring: int
    """Bytes of VRAM that streamed weights pass through."""
    disk_ring: int
    """Bytes of RAM that weights from the disk pass through."""
    experts: tuple[ExpertPool, ...] = ()
    """They get what the matrices that every token needs have left of each tier."""
    mailbox_rows: int = 0
    """The most that there is room to hand to the CPU."""
    other_table_tiers: tuple[Tier, ...] = ()
    """Of the rest of `Program.tables`. Without them, those stay on the disk."""
    growth: Growth = field(default_factory=Growth)
    level: int = 0

    @property
    def frames(self) -> int:
        """Of KV, on the device."""
        levels = self.growth.levels
        return levels[self.level].frames if levels else self.work.frames.own_frames(self.capacity)

    @property
    def top(self) -> "Placement":
        """With the most room for KV."""
        return self.at(max(0, len(self.growth.levels) - 1))

    def at(self, level: int) -> "Placement":
        if level == self.level:
            return self
        if level not in self._levels:
            order, there = self.growth.order, self.growth.levels[level]
            tiers = {**self.tiers, **dict.fromkeys((op for op, _ in order), self.device_tier)}
            found = replace(
                self,
                tiers=tiers | dict(order[: there.ops]),
                experts=there.experts,
                link_ring=there.link_ring,
                disk_ring=there.disk_ring,
                mailbox_rows=there.mailbox_rows,
                level=level,
            )
            vars(found).update(_levels=self._levels, work=self.work)
            self._levels[level] = found
        return self._levels[level]

    def level_with(self, frames: int) -> int:
        """The lowest that has so many on the device, or else the top."""
        levels = self.growth.levels
        return next((n for n, each in enumerate(levels) if each.frames >= frames), self.top.level)

    @cached_property
    def _levels(self) -> dict[int, "Placement"]:
        return {self.level: self}

    @property
    def caches_experts(self) -> bool:
        return any(pool.spare_vram or pool.spare_ram for pool in self.experts)

    @property
    def experts_on_disk(self) -> bool:
        return any(pool.disk for pool in self.experts)

    @property
    def passing_vram(self) -> int:
        """The bytes of VRAM that weights come into while the model runs."""
        return self.link_ring + sum(pool.spare_vram * pool.slot_bytes for pool in self.experts)

    @property
    def device_ring(self) -> int:
        """The ring that the device computes from."""
        return self.link_ring if self.on_gpu else self.disk_ring

    @property
    def uses_disk(self) -> bool:
        return self.disk_ring > 0 or self.experts_on_disk

    @property
    def on_gpu(self) -> bool:
        return self.budget.vram is not None

    @property
    def device_tier(self) -> Tier:
        """The tier that the device computes from."""
        return self.budget.device_tier

    @property
    def draft_matrices(self) -> tuple[Tensor, ...]:
        """Those that only `program.draft` reads. They lie in `device_tier`."""
        return draft_matrices(self.program)

    @property
    def table_tiers(self) -> dict[Tensor, Tier]:
        tables, tiers = self.program.tables, (self.table_tier, *self.other_table_tiers)
        return dict.fromkeys(tables, Tier.DISK) | dict(zip(tables, tiers, strict=False))

    @property
    def tables_in_ram(self) -> list[Tensor]:
        return [table for table, tier in self.table_tiers.items() if tier == Tier.RAM]

    @cached_property
    def tier_bytes(self) -> dict[Tier, int]:
        """Of the matrices that a pass reads."""
        return {tier: self.matrix_bytes(self.ops_in(tier)) for tier in Tier}

    @cached_property
    def work(self) -> Work:
        return Work.of(self.program, self.capacity.kv_type)

    @cached_property
    def resident_routers(self) -> dict[int, tuple[Linear, Route]]:
        """By layer, of the model's own pass."""
        resident = {self.program.ops[op].dst for op in self.ops_in(Tier.VRAM)}
        return {r.layer: (op, r) for op, r in routers(self.program) if op.dst in resident}

    def ops_in(self, *tiers: Tier) -> list[int]:
        return [op for op, tier in self.tiers.items() if tier in tiers]

    def matrix_bytes(self, ops: Iterable[int]) -> int:
        return sum(matrix.nbytes for op in ops for matrix in matrices(self.program.ops[op]))


def op_sizes(program: Program) -> dict[int, int]:
    """Of those that are placed. One that `repeats` another lies wherever that does."""
    again = repeats(program)
    held = ((i, matrices(op)) for i, op in enumerate(program.ops) if i not in again)
    return {i: footprint(each) for i, each in held if each}


def repeats(program: Program) -> dict[int, int]:
    """For each op whose matrices an earlier one has read already, the first that has."""
    firsts: dict[str, int] = {}
    held = ((i, matrices(op)) for i, op in enumerate(program.ops))
    found = {i: firsts.setdefault(each[0].name, i) for i, each in held if each}
    return {i: first for i, first in found.items() if i != first}


def with_repeats(program: Program, tiers: Mapping[int, Tier]) -> dict[int, Tier]:
    more = {op: tiers[first] for op, first in repeats(program).items()}
    return dict(sorted({**tiers, **more}.items()))


def ops_reading(program: Program, tensor: Tensor) -> list[int]:
    """An embedding table may be the output matrix too."""
    return [i for i, op in enumerate(program.ops) if tensor in matrices(op)]


def draft_matrices(program: Program) -> tuple[Tensor, ...]:
    if program.draft is None:
        return ()
    shared = {matrix.name for op in program.ops for matrix in matrices(op)}
    read = (matrix for op in program.draft.ops for matrix in matrices(op))
    return tuple(dict.fromkeys(matrix for matrix in read if matrix.name not in shared))


def ops_shared_with_draft(program: Program) -> frozenset[int]:
    """A draft never waits for a ring, so these must stay on the device."""
    if program.draft is None:
        return frozenset()
    read = {matrix.name for op in program.draft.ops for matrix in matrices(op)}
    ops = program.ops
    return frozenset(i for i in op_sizes(program) if any(m.name in read for m in matrices(ops[i])))
