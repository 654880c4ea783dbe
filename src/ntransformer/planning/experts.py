"""How many experts each tier holds, and how many bytes of them a pass will want from each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ntransformer.formats.tensor import Tensor
from ntransformer.planning.frequencies import Numbers
from ntransformer.planning.packing import BLOCK
from ntransformer.program.memory import align
from ntransformer.program.ops import Experts, Group, Linear, Program, Route, Value

ENTRY_BYTES = 24
"""Of an expert in a directory."""

FEWEST_SPARES, MOST_SPARES = 2, 32
SPARE_SHARE = 1 / 16
"""Slots kept empty for experts on their way, and the most of a tier that they may take."""

SKEW = 2.44
"""Makes the likeliest quarter of the experts serve half of the uses, as in Granite 3.1."""


@dataclass(frozen=True, slots=True)
class Shelf:
    """The layers whose experts have one size, and so can take one another's slots."""

    ops: tuple[Experts, ...]
    vram: int = 0
    ram: int = 0
    spare_vram: int = 0
    spare_ram: int = 0

    @property
    def count(self) -> int:
        return sum(op.count for op in self.ops)

    @property
    def disk(self) -> int:
        return self.count - self.vram - self.ram

    @property
    def expert_bytes(self) -> int:
        return sum(matrix_bytes(self.ops[0]))

    @property
    def slot_bytes(self) -> int:
        return sum(rooms(self.ops[0]))

    def members(self) -> Numbers:
        """In the order that fills the tiers at load: across the layers, so as to favour none."""
        firsts = np.array([op.layer * op.count for op in self.ops])
        numbers: Numbers = (np.arange(self.ops[0].count)[:, None] + firsts).ravel()
        return numbers


class Traffic(NamedTuple):
    """Bytes of experts that one pass finds in each tier."""

    vram: int
    ram: int
    disk: int
    rows_each: float
    """That an expert in use multiplies."""


def matrix_bytes(op: Experts) -> tuple[int, ...]:
    return tuple(stack.rows * stack.tensor.row_bytes for stack in op.stacks)


def rooms(op: Experts) -> list[int]:
    """Of each matrix in a slot. It may start anywhere in a block, as a direct read needs."""
    return [align(nbytes, BLOCK) + BLOCK for nbytes in matrix_bytes(op)]


def shelves_of(program: Program) -> list[Shelf]:
    by_size: dict[tuple[int, ...], list[Experts]] = {}
    for op in program.experts:
        by_size.setdefault(matrix_bytes(op), []).append(op)
    return [Shelf(tuple(ops)) for ops in by_size.values()]


def directory_bytes(ops: Sequence[Experts]) -> int:
    """One for each layer, and two for experts that are passing through."""
    return align((len(ops) + 2) * ops[0].count * ENTRY_BYTES, BLOCK) if ops else 0


def routers(program: Program) -> list[tuple[Linear, Route]]:
    writers: dict[Value, Linear] = {op.dst: op for op in program.ops if isinstance(op, Linear)}
    return [(writers[op.logits], op) for op in program.ops if isinstance(op, Route)]


def least_bytes(program: Program) -> int:
    """What experts need of every tier that they pass through."""
    spares = sum(FEWEST_SPARES * shelf.slot_bytes for shelf in shelves_of(program))
    return directory_bytes(program.experts) + spares


def foresight_bytes(program: Program) -> int:
    """The copy of the routers in RAM that predicts which experts to read from the disk."""
    return sum(4 * route.logits.width * route.src.width for _, route in routers(program))


def fill_vram(program: Program, room: int) -> list[Shelf]:
    """`room` is at least `least_bytes`."""
    shelves = shelves_of(program)
    room -= directory_bytes(program.experts)
    counts = _divide(shelves, [shelf.count for shelf in shelves], room, always_spare=False)
    return [replace(s, vram=n, spare_vram=m) for s, (n, m) in zip(shelves, counts, strict=True)]


def fill_ram(program: Program, shelves: Sequence[Shelf], room: int) -> list[Shelf]:
    """With what VRAM does not hold, since no expert is held twice."""
    wanted = [shelf.count - shelf.vram for shelf in shelves]
    if not any(wanted):
        return list(shelves)
    swapping = any(shelf.spare_vram for shelf in shelves)
    least = least_bytes(program) - directory_bytes(program.experts)
    room -= directory_bytes(program.experts)
    counts = _divide(shelves, wanted, room, always_spare=swapping)
    if [held for held, _ in counts] != wanted:
        room = max(least, room - foresight_bytes(program))
        counts = _divide(shelves, wanted, room, always_spare=True)
    return [replace(s, ram=n, spare_ram=m) for s, (n, m) in zip(shelves, counts, strict=True)]


def reads_ahead(shelves: Sequence[Shelf]) -> bool:
    return any(shelf.disk and shelf.spare_ram > FEWEST_SPARES for shelf in shelves)


def ram_taken(program: Program, shelves: Sequence[Shelf]) -> int:
    slots = sum((shelf.ram + shelf.spare_ram) * shelf.slot_bytes for shelf in shelves)
    foresight = foresight_bytes(program) if reads_ahead(shelves) else 0
    return slots + directory_bytes(program.experts) + foresight


def share_of_uses(share_of_experts: float) -> float:
    return math.expm1(-SKEW * share_of_experts) / math.expm1(-SKEW)


def traffic(shelves: Sequence[Shelf], rows: int, *, even: bool = False) -> Traffic:
    """The more experts a pass uses, the less it matters that the likeliest are the nearest."""
    totals, rows_each = [0.0, 0.0, 0.0], 1.0
    for shelf in shelves:
        op = shelf.ops[0]
        used = 1 - (1 - op.used / op.count) ** rows
        rows_each = rows * op.used / (used * op.count)
        evenness = 1 if even else (used - op.used / op.count) / max(1e-9, 1 - op.used / op.count)
        held = (shelf.vram / shelf.count, (shelf.vram + shelf.ram) / shelf.count)
        near, within_ram = (evenness * f + (1 - evenness) * share_of_uses(f) for f in held)
        for tier, share in enumerate((near, within_ram - near, 1 - within_ram)):
            totals[tier] += share * used * shelf.count * shelf.expert_bytes
    vram, ram, disk = map(round, totals)
    return Traffic(vram, ram, disk, rows_each)


def as_dense(op: Experts) -> Program:
    """An FFN with the types and half of the bytes of one token's experts, for timing the CPU."""
    width, hidden = op.src.width, op.gate.rows * max(1, op.used // 2)
    shapes = ((hidden, width), (hidden, width), (width, hidden))
    gate, up, down = (
        Tensor(f"matrix {index}", stack.tensor.type, shape)
        for index, (stack, shape) in enumerate(zip(op.stacks, shapes, strict=True))
    )
    first = Linear(Value(0, width), (gate, up), Value(1, hidden), gated=True)
    second = Linear(first.dst, (down,), Value(2, width))
    return Program((first, second), (Group("ffn", 0, range(2)),), (), second.dst)


def _divide(
    shelves: Sequence[Shelf], wanted: Sequence[int], room: int, *, always_spare: bool
) -> list[tuple[int, int]]:
    """The experts and the spare slots of each shelf. All get the same share of what they want."""
    sizes = [shelf.slot_bytes for shelf in shelves]
    everything = sum(count * size for count, size in zip(wanted, sizes, strict=True))
    if everything <= room and not always_spare:
        return [(count, 0) for count in wanted]
    spares = max(FEWEST_SPARES, min(MOST_SPARES, int(room * SPARE_SHARE) // sum(sizes)))
    # Fewer spares are better than a trip to the disk.
    if (beside := (room - everything) // sum(sizes)) >= FEWEST_SPARES:
        spares = min(MOST_SPARES, beside)
    left = min(everything, room - spares * sum(sizes))
    return [(count * left // max(1, everything), spares) for count in wanted]
