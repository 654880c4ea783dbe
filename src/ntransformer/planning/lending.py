"""Lets a long prompt borrow part of the expert cache's VRAM, so that one pass takes all of it.

Such a pass wants nearly every expert, so its cost is their copies, however many rows it has.
"""

from collections.abc import Iterator
from dataclasses import replace

from ntransformer.planning.account import account, total
from ntransformer.planning.experts import stage_slots
from ntransformer.planning.placement import Placement, Tier
from ntransformer.program.batch import Capacity

OWN_ROWS, WIDE_ROWS = 1024, (8192, 4096, 2048)


def wide_capacities(placement: Placement, wanted: Capacity, tokens: int) -> Iterator[Capacity]:
    """Those worth trying instead of the placement's own, if `tokens` can be in all contexts."""
    ops = placement.program.experts
    # Float experts have no grouped matmul, and their kernel's grid is too small for so many rows.
    if (
        placement.on_gpu
        and placement.caches_experts
        and not placement.uses_disk
        and wanted.outputs <= OWN_ROWS
        and not any(stack.tensor.type.is_float for op in ops for stack in op.stacks)
    ):
        counts = dict.fromkeys(min(rows, tokens) for rows in WIDE_ROWS)
        wider = (rows for rows in counts if rows > max(OWN_ROWS, placement.capacity.rows))
        yield from (replace(wanted, rows=rows, own_rows=OWN_ROWS) for rows in wider)


def with_loan(placement: Placement, scratch: int) -> Placement | None:
    """The largest pool lends that `scratch` and two stages, if RAM has room for what it evicts."""
    pools, capacity = placement.experts, placement.capacity
    if placement.uses_disk or not (placement.caches_experts and capacity.borrows(capacity.rows)):
        return None
    lender = max(pools, key=lambda pool: pool.vram * pool.slot_bytes)
    stages = 2 * stage_slots(pools) * max(pool.slot_bytes for pool in pools)
    lent = -(-(scratch + stages) // lender.slot_bytes)
    lending = (replace(pool, lent=lent) if pool is lender else pool for pool in pools)
    placement = replace(placement, experts=tuple(lending))
    fits = lent <= lender.vram and total(account(placement), Tier.RAM) <= placement.budget.ram
    return placement if fits else None
