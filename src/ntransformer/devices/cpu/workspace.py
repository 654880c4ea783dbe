"""Where an executor keeps what, worked out without the compiled library."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ntransformer.devices.base import READ_PAST_END
from ntransformer.devices.cpu.library import C
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import Capacity
from ntransformer.program.frames import kv_bytes
from ntransformer.program.memory import RecurrentLayout, align, lay_out_scratch
from ntransformer.program.ops import (
    Attention,
    Experts,
    HeadLinear,
    Linear,
    Op,
    Program,
    Value,
    inputs,
)

STACK_BYTES = 1 << 20
"""Of each worker. The kernels keep up to 256 KiB there: tiles, or a head's recurrent state."""

_THREADS_PER_SPLIT_ROW = 4
"""With fewer threads than this for each row, attention has enough tasks without splitting rows."""


@dataclass(frozen=True, slots=True)
class Workspace:
    """Offsets into one buffer of `nbytes`."""

    values: Mapping[Value, int]
    embeddings: range
    staging: range
    kv: int
    recurrents: range
    """The live slots, and then the journal."""
    nbytes: int


def lay_out_workspace(program: Program, capacity: Capacity, threads: int) -> Workspace:
    scratch = lay_out_scratch(program, capacity)
    end = scratch.nbytes

    def reserve(nbytes: int) -> range:
        nonlocal end
        start, end = end, end + align(nbytes)
        return range(start, start + nbytes)

    values = dict(scratch.offsets)
    for value in (value for op in program.every_op for value in inputs(op)):
        if value not in values:  # No op writes it: it comes through `Executor.write`.
            values[value] = reserve(4 * value.width * _most_rows(value, capacity)).start
    embeddings = reserve(capacity.rows * sum(table.row_bytes for table in program.tables))
    reserve(READ_PAST_END)
    staging = reserve(
        max((_staging_bytes(op, capacity, threads) for op in program.every_op), default=0)
    )
    kv = reserve(kv_bytes(program, capacity)).start
    recurrents = reserve(RecurrentLayout.of(program).device_bytes(capacity))
    return Workspace(values, embeddings, staging, kv, recurrents, end)


def workspace_bytes(program: Program, capacity: Capacity, threads: int) -> int:
    """Activations, staging, KV, live recurrent states and the journal, but no checkpoints."""
    return lay_out_workspace(program, capacity, threads).nbytes


def _most_rows(value: Value, capacity: Capacity) -> int:
    return capacity.outputs if value.per_output else capacity.rows


def _staged_row_bytes(columns: int, weights: Iterable[Tensor]) -> int:
    slabs = -(-columns // C.constants["SLAB"]) * C.constants["SLAB_BYTES"]
    forms = {None if weight.type.is_float else weight.type for weight in weights}
    return sum(slabs if form else 4 * columns for form in forms)


def _staging_bytes(op: Op, capacity: Capacity, threads: int) -> int:
    if isinstance(op, Linear):
        return _most_rows(op.dst, capacity) * _staged_row_bytes(op.src.width, op.weights)
    if isinstance(op, HeadLinear):
        return (
            capacity.rows * op.weight.shape[0] * _staged_row_bytes(op.weight.columns, [op.weight])
        )
    if isinstance(op, Experts):
        uses, hidden = capacity.rows * op.used, op.gate.rows
        first = _staged_row_bytes(op.src.width, (op.gate.tensor, op.up.tensor))
        second = 4 * hidden + _staged_row_bytes(hidden, (op.down.tensor,))
        return align(uses * C.constants["USE_BYTES"]) + uses * (first + second)
    if isinstance(op, Attention) and threads > 1:
        rows = min(capacity.rows, -(-threads // _THREADS_PER_SPLIT_ROW))
        segments = -(-capacity.context // C.constants["SEGMENT"])
        return rows * op.heads * segments * 4 * (2 + op.kv.head_size)
    return 0
