"""Where activations and KV lie, worked out from the program alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from ntransformer.formats.quant import F16, Q8_0
from ntransformer.program.batch import PAGE_SIZE, Capacity
from ntransformer.program.ops import KvState, Program, Value, inputs

ALIGNMENT = 256
KV_TYPES = MappingProxyType({"f16": F16, "q8_0": Q8_0})


def align(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


@dataclass(frozen=True, slots=True)
class Scratch:
    offsets: Mapping[Value, int]
    nbytes: int


def lay_out_scratch(program: Program, capacity: Capacity) -> Scratch:
    """Gives each value the lowest gap that is free from its writer to its last reader.

    An op's output never overlaps its inputs.
    """
    last_reader = {value: index for index, op in enumerate(program.ops) for value in inputs(op)}
    last_reader[program.logits] = len(program.ops)
    offsets: dict[Value, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for index, op in enumerate(program.ops):
        live = sorted(entry for entry in live if entry[2] >= index)
        size = align(4 * op.dst.width * (capacity.outputs if op.dst.per_output else capacity.rows))
        offset = 0
        for start, end, _ in live:
            if offset + size <= start:
                break
            offset = end
        offsets[op.dst] = offset
        live.append((offset, offset + size, last_reader.get(op.dst, index)))
        total = max(total, offset + size)
    return Scratch(offsets, total)


def cell_bytes(state: KvState, kv_type: str) -> int:
    """One token's keys and values in one layer."""
    return 2 * state.heads * KV_TYPES[kv_type].row_bytes(state.head_size)


def recurrent_bytes(program: Program, capacity: Capacity) -> list[int]:
    """Of each recurrent state, for all sequences."""
    return [align(4 * values * capacity.sequences) for values in program.recurrents]


def kv_bytes(program: Program, capacity: Capacity) -> int:
    cells = capacity.pages * PAGE_SIZE
    return sum(align(cells * cell_bytes(state, capacity.kv_type)) for state in program.states)
