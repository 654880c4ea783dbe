"""How many experts each tier holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ntransformer.formats.tensor import Tensor
from ntransformer.planning.frequencies import Numbers
from ntransformer.planning.packing import BLOCK
from ntransformer.program.memory import align
from ntransformer.program.ops import Activation, Experts, Group, Linear, Program, Route, Value

ENTRY_BYTES = 24
"""Of an expert in a pointer table."""

FEWEST_SPARES, MOST_SPARES = 2, 32
SPARE_SHARE = 1 / 16
"""Slots kept empty for experts on their way, and the most of a tier that they may take."""

EXTRA_ROWS = 4
"""Of the pointer table: see `Store`."""

LOOP_LEAD = 0.3
"""Times ln(n): how much more of a layer that runs n times a tier holds, as a share of its experts.
An expert's chance falls by a factor of e over about that share."""


@dataclass(frozen=True, slots=True)
class ExpertPool:
    """The layers whose experts have one size, and so can take one another's slots."""

    ops: tuple[Experts, ...]
    vram: int = 0
    ram: int = 0
    spare_vram: int = 0
    spare_ram: int = 0
    lent: int = 0
    """Slots of VRAM that a wide pass borrows. The experts in them keep a slot in RAM too."""
    repeats: tuple[Experts, ...] = ()
    """Those that run the experts of one of the `ops` again."""

    @property
    def passing(self) -> int:
        """The spare slots of VRAM that a pass fetches experts into. Swaps have the others."""
        return self.spare_vram // 2

    @property
    def swapping(self) -> int:
        """The most swaps that there are slots for. Reads from the disk keep half of RAM's."""
        return min(self.spare_vram - self.passing, self.spare_ram // (2 if self.disk else 1))

    @property
    def ram_slots(self) -> int:
        return self.ram + self.spare_ram + self.lent

    @property
    def count(self) -> int:
        return len(self.ops) * self.ops[0].count

    @property
    def disk(self) -> int:
        return self.count - self.vram - self.ram

    @property
    def expert_bytes(self) -> int:
        return sum(matrix_bytes(self.ops[0]))

    @property
    def weights_per_byte(self) -> float:
        stacks = self.ops[0].stacks
        return sum(stack.rows * stack.tensor.columns for stack in stacks) / self.expert_bytes

    @property
    def slot_bytes(self) -> int:
        return sum(rooms(self.ops[0]))

    @property
    def runs(self) -> tuple[Experts, ...]:
        return self.ops + self.repeats

    def members(self) -> Numbers:
        """In the order that fills the tiers at load: across the layers, those of a loop first."""
        count, firsts = self.ops[0].count, np.array([op.layer * op.count for op in self.ops])
        places = np.arange(count)[:, None]
        order = np.argsort((places / count - self._leads()[1]).ravel(), kind="stable")
        numbers: Numbers = (places + firsts).ravel()[order]
        return numbers

    def share(self, held: int) -> float:
        """Of the experts that a run chooses from, on average, if so many `members` are held."""
        if not self.repeats:
            return held / self.count
        runs, leads = self._leads()
        edges = np.unique([*-leads, *(1 - leads)])
        shares = (edges[:, None] + leads).clip(0, 1)
        return float(np.interp(held / self.count, shares.mean(1), shares @ runs / runs.sum()))

    def _leads(self) -> tuple[Numbers, NDArray[np.float64]]:
        """How often each of the `ops` runs, and its lead for that."""
        runs = np.bincount([op.home for op in self.runs])[[op.layer for op in self.ops]]
        return runs, LOOP_LEAD * np.log(runs)


def matrix_bytes(op: Experts) -> tuple[int, ...]:
    return tuple(stack.rows * stack.tensor.row_bytes for stack in op.stacks)


def rooms(op: Experts) -> list[int]:
    """Of each matrix in a slot. It may start anywhere in a block, as a direct read needs."""
    return [align(nbytes, BLOCK) + BLOCK for nbytes in matrix_bytes(op)]


def pools_of(program: Program) -> list[ExpertPool]:
    by_size: dict[tuple[int, ...], list[Experts]] = {}
    for op in program.experts:
        by_size.setdefault(matrix_bytes(op), []).append(op)
    return [
        ExpertPool(
            tuple(op for op in ops if op.repeats is None),
            repeats=tuple(op for op in ops if op.repeats is not None),
        )
        for ops in by_size.values()
    ]


def pointer_table_bytes(ops: Sequence[Experts]) -> int:
    return align((2 * len(ops) + EXTRA_ROWS) * ops[0].count * ENTRY_BYTES, BLOCK) if ops else 0


def choice_log_bytes(ops: Sequence[Experts], rows: int) -> int:
    return align(4 * rows * sum(op.used for op in ops), BLOCK)


def stage_slots(pools: Sequence[ExpertPool]) -> int:
    """Of each of the two stages of a wide pass. Together they hold a whole layer."""
    return -(-pools[0].ops[0].count // 2)


def routers(program: Program) -> list[tuple[Linear, Route]]:
    writers: dict[Value, Linear] = {op.dst: op for op in program.ops if isinstance(op, Linear)}
    return [(writers[op.logits], op) for op in program.ops if isinstance(op, Route)]


def least_bytes(program: Program) -> int:
    """What experts need of every tier that they pass through."""
    return sum(FEWEST_SPARES * pool.slot_bytes for pool in pools_of(program))


def prefetcher_bytes(program: Program) -> int:
    """The copy of the routers in RAM that predicts which experts to read from the disk."""
    return sum(4 * route.logits.width * route.src.width for _, route in routers(program))


def fill_vram(program: Program, room: int, share: float = 1.0) -> list[ExpertPool]:
    """With at most that `share` of the experts. `room` is at least `least_bytes`."""
    pools = pools_of(program)
    wanted = [int(share * pool.count) for pool in pools]
    counts = _divide(pools, wanted, room, always_spare=share < 1)
    return [replace(s, vram=n, spare_vram=m) for s, (n, m) in zip(pools, counts, strict=True)]


def fill_ram(
    program: Program, pools: Sequence[ExpertPool], room: int, share: float = 1.0
) -> list[ExpertPool]:
    """With what VRAM does not hold."""
    lacking = [pool.count - pool.vram for pool in pools]
    if not any(lacking):
        return list(pools)
    wanted = [min(n, int(share * pool.count)) for n, pool in zip(lacking, pools, strict=True)]
    swapping = any(pool.spare_vram for pool in pools)
    counts = _divide(pools, wanted, room, always_spare=swapping)
    if [held for held, _ in counts] != lacking:
        room = max(least_bytes(program), room - prefetcher_bytes(program))
        counts = _divide(pools, wanted, room, always_spare=True)
    return [replace(s, ram=n, spare_ram=m) for s, (n, m) in zip(pools, counts, strict=True)]


def reads_ahead(pools: Sequence[ExpertPool]) -> bool:
    return any(pool.disk and pool.spare_ram > FEWEST_SPARES for pool in pools)


def ram_taken(program: Program, pools: Sequence[ExpertPool]) -> int:
    slots = sum(pool.ram_slots * pool.slot_bytes for pool in pools)
    prefetcher = prefetcher_bytes(program) if reads_ahead(pools) else 0
    return slots + prefetcher


def vram_taken(pools: Sequence[ExpertPool]) -> int:
    return sum((pool.vram + pool.spare_vram) * pool.slot_bytes for pool in pools)


def as_dense(op: Experts) -> Program:
    """An FFN with the types and half of the bytes of one token's experts, for timing the CPU."""
    width, hidden = op.src.width, op.gate.rows * max(1, op.used // 2)
    shapes = ((hidden, width), (hidden, width), (width, hidden))
    gate, up, down = (
        Tensor(f"matrix {index}", stack.tensor.type, shape)
        for index, (stack, shape) in enumerate(zip(op.stacks, shapes, strict=True))
    )
    first = Linear(Value(0, width), (gate, up), Value(1, hidden), activation=Activation.SILU)
    second = Linear(first.dst, (down,), Value(2, width))
    return Program((first, second), (Group("ffn", 0, range(2)),), (), second.dst)


def _divide(
    pools: Sequence[ExpertPool], wanted: Sequence[int], room: int, *, always_spare: bool
) -> list[tuple[int, int]]:
    """The experts and the spare slots of each pool. All get the same share of what they want."""
    sizes = [pool.slot_bytes for pool in pools]
    everything = sum(count * size for count, size in zip(wanted, sizes, strict=True))
    if not pools or (everything <= room and not always_spare):
        return [(count, 0) for count in wanted]
    spares = max(FEWEST_SPARES, min(MOST_SPARES, int(room * SPARE_SHARE) // sum(sizes)))
    # Fewer spares are better than a trip to the disk.
    if (beside := (room - everything) // sum(sizes)) >= FEWEST_SPARES:
        spares = min(MOST_SPARES, beside)
    left = min(everything, room - spares * sum(sizes))
    return [(count * left // max(1, everything), spares) for count in wanted]
