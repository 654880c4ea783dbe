"""The memory account. Every allocation is a line, and a memory's lines stay within its budget."""

from collections.abc import Iterable
from typing import NamedTuple

from ntransformer.planning import experts
from ntransformer.planning.packing import BLOCK, footprint
from ntransformer.planning.placement import Budget, Placement, Tier, draft_matrices
from ntransformer.program.batch import Capacity
from ntransformer.program.frames import kv_bytes
from ntransformer.program.mailbox import Mailbox
from ntransformer.program.memory import ALIGNMENT, RecurrentLayout, align
from ntransformer.program.ops import Program, matrices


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
    return [
        Line(device, "bookkeeping", _bookkeeping_bytes(program)),
        Line(device, "vectors", footprint(program.vectors)),
        Line(device, "draft weights", footprint(draft_matrices(program))),
        Line(device, "KV", kv),
        Line(device, "states", capacity.states * layout.slot_bytes),
        Line(device, "journal", capacity.journal * layout.journal_row_bytes),
        Line(device, "scratch", workspace - kv - layout.device_bytes(capacity)),
        Line(Tier.RAM, "checkpoints", capacity.checkpoints * checkpoint_bytes(program)),
    ]


def checkpoint_bytes(program: Program) -> int:
    """Of one. Each is pinned by itself, in whole pages."""
    return align(RecurrentLayout.of(program).slot_bytes, BLOCK)


def host_reservations(program: Program, rows: int, *, caches_experts: bool) -> list[Line]:
    """Beside a GPU that lacks some weights. The CPU keeps the norms of what it may compute."""
    log = experts.choice_log_bytes(program.experts, rows) if caches_experts else 0
    return [
        Line(Tier.RAM, "vectors", footprint(program.vectors)),
        Line(Tier.RAM, "bookkeeping", _bookkeeping_bytes(program) + log),
    ]


def mailbox_bytes(program: Program, rows: int) -> int:
    """With the CPU's scratch for what it is handed."""
    if not rows:
        return 0
    routed, width = program.experts, program.table.columns
    used = max((op.used for op in routed), default=1)
    ffns = (program.ops[op] for g in program.groups if g.kind == "ffn" for op in g.ops)
    dense = max((width + op.dst.width for op in ffns), default=0)
    values = max((dense, *(used * (width + op.gate.rows) for op in routed)))
    # Each is held as a float, and staged for the product as a float or in fewer bits or both.
    return Mailbox.of(rows, width, used).nbytes + align(10 * rows * values, BLOCK) + BLOCK


def account(placement: Placement) -> list[Line]:
    """All but the driver's line, which a model and its draft model share."""
    lines = _at_level(placement)
    # Weights that have stepped down once keep their copies in RAM.
    if placement.on_gpu and placement.top is not placement:
        later = total(_at_level(placement.top), Tier.RAM) - total(lines, Tier.RAM)
        lines.append(Line(Tier.RAM, "room to step down", later))
    return [line for line in lines if line.nbytes]


def _at_level(placement: Placement) -> list[Line]:
    program, device, pools = placement.program, placement.device_tier, placement.experts
    lines = reservations(program, device, placement.capacity, placement.workspace)
    held = {
        tier: [matrix for op in placement.ops_in(tier) for matrix in matrices(program.ops[op])]
        for tier in placement.budget.limits
    }
    lines += (Line(tier, "weights", footprint(set(each))) for tier, each in held.items())
    tables = (table for table in placement.tables_in_ram if table not in held[Tier.RAM])
    lines += (
        Line(Tier.RAM, "embeddings", footprint(tables)),
        Line(Tier.VRAM, "ring", placement.link_ring),
        Line(Tier.RAM, "ring", placement.disk_ring),
        Line(Tier.RAM, "experts", experts.ram_taken(program, pools)),
    )
    frames, growth = placement.work.frames, placement.growth
    gained = placement.frames - frames.own_frames(placement.capacity)
    lines += (
        Line(device, "KV", gained * frames.nbytes),
        Line(Tier.RAM, "KV", (growth.far_frames - growth.idle_frames) * frames.nbytes),
        Line(Tier.RAM, "idle KV", growth.idle_frames * frames.nbytes),
    )
    if placement.on_gpu:
        lines += (
            Line(Tier.VRAM, "experts", experts.vram_taken(pools)),
            Line(Tier.RAM, "mailbox", mailbox_bytes(program, placement.mailbox_rows)),
        )
    if placement.passing_vram:
        rows = placement.capacity.rows
        lines += host_reservations(program, rows, caches_experts=placement.caches_experts)
    return lines


def unlisted_ram(placement: Placement) -> int:
    """A model that is all in VRAM has bookkeeping in RAM too, but runs even under --ram 0."""
    is_resident = placement.on_gpu and not placement.top.passing_vram
    return _bookkeeping_bytes(placement.program) * is_resident


def _bookkeeping_bytes(program: Program) -> int:
    """The pointer table, and each allocation's padding. A layer's experts may have their own."""
    routed = program.experts
    padding = 2 * BLOCK + len(routed) * ALIGNMENT
    return padding + experts.pointer_table_bytes(routed)
