"""How an executor divides its one allocation. Pure, so that a plan can be made without a GPU."""

from ctypes import sizeof
from dataclasses import dataclass, replace
from itertools import accumulate

from ntransformer.devices.cuda.gpu import STRUCTS
from ntransformer.devices.cuda.tilings import EXPERT_TILINGS
from ntransformer.devices.cuda.walks import most_path_nodes
from ntransformer.program.batch import Capacity, pages_for
from ntransformer.program.frames import FrameLayout, kv_bytes
from ntransformer.program.memory import RecurrentLayout, align, lay_out_scratch
from ntransformer.program.ops import Attention, Experts, Index, Linear, Op, Program

DRIVER_RESERVE = 96 << 20
"""For what the driver allocates after planning: kernel code, graphs and rounding."""

TOKEN_TILE = 128
"""The staged input of a many-row matmul is padded to this many rows."""

STEP_COLUMNS, STEP_BYTES = 128, 176
"""As in staged.cuh."""

SPLIT_QUERY_ROWS = 16 * 1024
"""Room for the partial results of attention or an indexer that is split along the keys."""

SPLIT_COUNTERS = 1024


@dataclass(frozen=True, slots=True)
class RowRoom:
    """Offsets of what grows with a batch's rows and is of no use to the next. Values come first."""

    staged: int
    hidden: int
    """Of experts, as are the `sorted` choices."""
    sorted: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Workspace:
    """Offsets. The `RowRoom` comes first."""

    recurrents: int
    """The live slots, and then the journal."""
    replayed: int
    """Tells `replay` of each recurrent state."""
    partials: int
    counters: int
    """Attention's, and then that of `Deal`."""
    step: int
    kv: int
    nbytes: int


def step_bytes(program: Program, capacity: Capacity) -> int:
    """The most that describing one batch takes: see step.py."""
    row = 4 + sizeof(STRUCTS.Tile) + sum(table.row_bytes for table in program.tables)
    row += 4 * (choices := sum(op.used for op in program.experts))
    # A page's frames are listed twice if they are staged, and then each is copied from and to.
    parts = FrameLayout.of(program, capacity.kv_type).parts
    pages = capacity.listed_pages + capacity.sequences + pages_for(capacity.tree_nodes)
    words = choices + 3 * capacity.tree_nodes + 2 * parts * (1 + 4 * pages)
    if program.recurrents:
        row += sizeof(STRUCTS.Walk) + sizeof(STRUCTS.Checkpoint)
        words += most_path_nodes(capacity.journal)
    output = 4 + sizeof(STRUCTS.SamplingParams)
    return align(capacity.rows * row + capacity.outputs * output + 4 * words + 256)


def lay_out_rows(program: Program, capacity: Capacity) -> RowRoom:
    sizes = (
        lay_out_scratch(program, capacity).nbytes,
        max(_staged_bytes(op, capacity) for op in program.every_op),
        max((4 * capacity.rows * op.used * op.gate.rows for op in program.experts), default=0),
        max((3 * 4 * _most_places(op, capacity) for op in program.experts), default=0),
    )
    return RowRoom(*accumulate(map(align, sizes)))


def without_borrowing(capacity: Capacity) -> Capacity:
    return replace(capacity, rows=capacity.own_rows or capacity.rows, own_rows=0)


def lay_out(program: Program, capacity: Capacity) -> Workspace:
    head_sizes = [op.kv.head_size for op in program.every_op if isinstance(op, Attention | Index)]
    sizes = (
        lay_out_rows(program, without_borrowing(capacity)).nbytes,
        RecurrentLayout.of(program).device_bytes(capacity),
        sizeof(STRUCTS.ReplayedState) * len(program.recurrents),
        4 * SPLIT_QUERY_ROWS * (max(head_sizes) + 4) if head_sizes else 0,
        4 * (SPLIT_COUNTERS + 1),
        step_bytes(program, capacity),
        kv_bytes(program, capacity),
    )
    return Workspace(*accumulate(map(align, sizes)))


def workspace_bytes(program: Program, capacity: Capacity) -> int:
    return lay_out(program, capacity).nbytes


def expert_tiles(op: Experts, rows: int, tile_tokens: int) -> int:
    """The most that the rows' choices can fill, when no two experts share one."""
    choices = rows * op.used
    return choices // tile_tokens + min(choices, op.count)


def staged_bytes(rows: int, columns: int) -> int:
    """Of a matmul's input, in whole tiles."""
    return _staged(align(rows, TOKEN_TILE), columns)


def _most_places(op: Experts, capacity: Capacity) -> int:
    return max(expert_tiles(op, capacity.rows, t.tokens) * t.tokens for t in EXPERT_TILINGS)


def _staged_bytes(op: Op, capacity: Capacity) -> int:
    match op:
        case Linear():
            rows = capacity.outputs if op.src.per_output else capacity.rows
            return staged_bytes(rows, op.src.width)
        case Experts():
            return _staged(_most_places(op, capacity), max(op.src.width, op.gate.rows))
    return 0


def _staged(rows: int, columns: int) -> int:
    return rows * -(-columns // STEP_COLUMNS) * STEP_BYTES
