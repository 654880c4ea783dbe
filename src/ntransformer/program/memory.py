"""Where activations and states lie, worked out from the program alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Op, Program, Value, inputs

ALIGNMENT = 256


def align(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


@dataclass(frozen=True, slots=True)
class Scratch:
    offsets: Mapping[Value, int]
    nbytes: int


def lay_out_scratch(program: Program, capacity: Capacity) -> Scratch:
    """Gives each value the lowest gap that is free from its writer to its last reader.

    An op's output never overlaps its inputs. A draft never runs at once with its program, so their
    values may overlap, but for the logits that they share.
    """
    offsets: dict[Value, int] = {}
    total = _lay_out(program.ops, program.logits, capacity, offsets)
    if program.draft:
        total = max(total, _lay_out(program.draft.ops, program.logits, capacity, offsets))
    return Scratch(offsets, total)


def _lay_out(
    ops: Sequence[Op], logits: Value, capacity: Capacity, offsets: dict[Value, int]
) -> int:
    def size_of(value: Value) -> int:
        return align(4 * value.width * (capacity.outputs if value.per_output else capacity.rows))

    last_reader = {value: index for index, op in enumerate(ops) for value in inputs(op)}
    last_reader[logits] = len(ops)
    live: list[tuple[int, int, int]] = []
    if logits in offsets:
        live.append((offsets[logits], offsets[logits] + size_of(logits), len(ops)))
    total = 0
    for index, op in enumerate(ops):
        if op.dst in offsets:
            continue
        live = sorted(entry for entry in live if entry[2] >= index)
        size, offset = size_of(op.dst), 0
        for start, end, _ in live:
            if offset + size <= start:
                break
            offset = end
        offsets[op.dst] = offset
        live.append((offset, offset + size, last_reader.get(op.dst, index)))
        total = max(total, offset + size)
    return total


@dataclass(frozen=True, slots=True)
class RecurrentLayout:
    """A slot holds all of one sequence's recurrent states, and a row of the journal all that one
    guess would do to them. The offsets are in bytes, one for each of `Program.recurrents`."""

    in_slot: tuple[int, ...]
    slot_bytes: int
    in_journal_row: tuple[int, ...]
    journal_row_bytes: int

    @classmethod
    def of(cls, program: Program) -> "RecurrentLayout":
        states = program.recurrents
        *in_slot, slot = accumulate((align(4 * s.values) for s in states), initial=0)
        *in_row, row = accumulate((align(4 * s.journal_values) for s in states), initial=0)
        return cls(tuple(in_slot), slot, tuple(in_row), row)

    def device_bytes(self, capacity: Capacity) -> int:
        """The live slots and the journal, which are part of an executor's workspace."""
        return capacity.states * self.slot_bytes + capacity.journal * self.journal_row_bytes

    def checkpoint_bytes(self, capacity: Capacity) -> int:
        """Always in host memory, and no part of the workspace."""
        return capacity.checkpoints * self.slot_bytes
