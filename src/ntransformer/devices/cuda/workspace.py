"""How an executor divides its one allocation. Pure, so that a plan can be made without a GPU."""

from dataclasses import dataclass
from itertools import accumulate

from ntransformer.program.batch import MAX_PENALIZED, PAGE_SIZE, Capacity
from ntransformer.program.memory import align, kv_bytes, lay_out_scratch
from ntransformer.program.ops import Attention, Embed, Linear, Program

DRIVER_RESERVE = 96 << 20
"""For what the driver allocates after planning: kernel code, graphs and rounding."""

TOKEN_TILE = 128
"""The staged input of a many-row matmul is padded to this many rows."""

STEP_COLUMNS, STEP_BYTES = 128, 176
"""As in staged.cuh."""

SPLIT_QUERY_ROWS = 16 * 512
"""Room for the partial results of attention that is split along the keys."""

SPLIT_COUNTERS = 512

TILE_WORDS = 8
DRAW_WORDS = 8 + MAX_PENALIZED
"""The sizes of `Tile` and `Draw` in step.cuh."""


@dataclass(frozen=True, slots=True)
class Workspace:
    """Offsets."""

    scratch: int
    staged: int
    partials: int
    counters: int
    step: int
    kv: int
    nbytes: int


def step_bytes(program: Program, capacity: Capacity) -> int:
    """The most that describing one batch takes: see step.py."""
    embedding = max((op.table.row_bytes for op in program.ops if isinstance(op, Embed)), default=0)
    # Sequences may share pages, so each is allowed a whole context's table and tree.
    sequence = -(-capacity.context // PAGE_SIZE) + 2 * capacity.context
    words = (1 + TILE_WORDS) * capacity.rows + (1 + DRAW_WORDS) * capacity.outputs
    return align(4 * (words + capacity.sequences * sequence) + capacity.rows * embedding + 256)


def lay_out(program: Program, capacity: Capacity) -> Workspace:
    head_sizes = [op.kv.head_size for op in program.ops if isinstance(op, Attention)]
    sizes = (
        lay_out_scratch(program, capacity).nbytes,
        max(
            (_staged_bytes(op, capacity) for op in program.ops if isinstance(op, Linear)), default=0
        ),
        4 * SPLIT_QUERY_ROWS * (max(head_sizes) + 4) if head_sizes else 0,
        4 * SPLIT_COUNTERS,
        step_bytes(program, capacity),
        kv_bytes(program, capacity),
    )
    return Workspace(*accumulate(map(align, sizes), initial=0))


def workspace_bytes(program: Program, capacity: Capacity) -> int:
    return lay_out(program, capacity).nbytes


def _staged_bytes(op: Linear, capacity: Capacity) -> int:
    rows = capacity.outputs if op.src.per_output else capacity.rows
    return align(rows, TOKEN_TILE) * -(-op.src.width // STEP_COLUMNS) * STEP_BYTES
