"""The memory account. Every allocation is a line, and a memory's lines stay within its budget."""

from collections.abc import Iterable
from typing import NamedTuple

from ntransformer.planning import experts
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Budget, Placement, Tier, draft_matrices
from ntransformer.program.batch import Capacity
from ntransformer.program.mailbox import Mailbox
from ntransformer.program.memory import RecurrentLayout, kv_bytes
from ntransformer.program.ops import Program, matrices, vectors


class Line(NamedTuple):
    memory: Tier
    item: str
    nbytes: int


def total(lines: Iterable[Line], memory: Tier) -> int:
    return sum(line.nbytes for line in lines if line.memory == memory)


def driver_line(budget: Budget) -> Line:
    return Line(Tier.VRAM, "driver", budget.vram_overhead)


def reservations(program: Program, device: Tier, capacity: Capacity, workspace: int) -> list[Line]:
    """What a program holds however its matrices are placed."""
    layout, kv = RecurrentLayout.of(program), kv_bytes(program, capacity)
    pointers = experts.pointer_table_bytes(program.experts)
    return [
        Line(Tier.VRAM, "pointer tables", pointers if device == Tier.VRAM else 0),
        Line(Tier.RAM, "pointer tables", 2 * pointers),
        Line(device, "vectors", footprint(program.vectors)),
        Line(device, "draft weights", footprint(draft_matrices(program))),
        Line(device, "KV", kv),
        Line(device, "states", capacity.states * layout.slot_bytes),
        Line(device, "journal", capacity.journal * layout.journal_row_bytes),
        Line(device, "scratch", workspace - kv - layout.device_bytes(capacity)),
        Line(Tier.RAM, "checkpoints", layout.checkpoint_bytes(capacity)),
    ]


def host_vector_bytes(program: Program, away: Iterable[int], *, caches_experts: bool) -> int:
    """Beside a GPU, the CPU keeps its own copy of the norms of what it may compute."""
    ops = (*(program.ops[op] for op in away), *(program.experts if caches_experts else ()))
    return footprint(vector for op in ops for vector in vectors(op))


def mailbox_bytes(program: Program, rows: int) -> int:
    """With the CPU's scratch for what it is handed."""
    if not rows:
        return 0
    routed, width = program.experts, program.table.columns
    used = max((op.used for op in routed), default=1)
    ffns = (program.ops[op] for g in program.groups if g.kind == "ffn" for op in g.ops)
    dense = max((width + op.dst.width for op in ffns), default=0)
    values = max((dense, *(used * (width + op.gate.rows) for op in routed)))
    # Each is held once as floats, and once more as it is staged for the product.
    return Mailbox.of(rows, width, used).nbytes + 2 * 4 * rows * values


def account(placement: Placement) -> list[Line]:
    """All but the driver's line, which a model and its draft model share."""
    program, device, pools = placement.program, placement.device_tier, placement.experts
    lines = reservations(program, device, placement.capacity, placement.workspace)
    held = {
        tier: [matrix for op in placement.ops_in(tier) for matrix in matrices(program.ops[op])]
        for tier in placement.budget.limits
    }
    lines += (Line(tier, "weights", footprint(each)) for tier, each in held.items())
    tables = (table for table in placement.tables_in_ram if table not in held[Tier.RAM])
    lines += (
        Line(Tier.RAM, "embeddings", footprint(tables)),
        Line(Tier.VRAM, "ring", placement.link_ring),
        Line(Tier.RAM, "ring", placement.disk_ring),
        Line(Tier.RAM, "experts", experts.ram_taken(program, pools)),
    )
    if placement.on_gpu:
        away = placement.ops_in(Tier.RAM, Tier.DISK)
        norms = host_vector_bytes(program, away, caches_experts=placement.caches_experts)
        lines += (
            Line(Tier.VRAM, "experts", experts.vram_taken(pools)),
            Line(Tier.RAM, "vectors", norms),
            Line(Tier.RAM, "mailbox", mailbox_bytes(program, placement.mailbox_rows)),
        )
    return [line for line in lines if line.nbytes]
