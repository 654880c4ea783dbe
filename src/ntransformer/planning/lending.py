"""Lets a long prompt borrow part of the expert cache's VRAM, so that one pass takes all of it.

Such a pass wants nearly every expert, so its cost is reading them, however many rows it has.
"""

from collections.abc import Iterator
from dataclasses import replace

from ntransformer.planning.account import account, mailbox_bytes, total
from ntransformer.planning.experts import stage_slots
from ntransformer.planning.placement import Placement, Tier
from ntransformer.program.batch import Capacity

OWN_ROWS, WIDE_ROWS = 1024, (8192, 4096, 2048)

MAILBOX_SHARE = 1 / 8
"""Of the RAM that is left, what handing a wide pass's rows to the CPU may take from the context."""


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
    """The largest pool lends that `scratch` and two stages, if RAM can hold those experts too."""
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


def with_wide_mailbox(placement: Placement) -> Placement:
    """So that the CPU can take the experts that few of a wide pass's rows choose."""
    program, own, rows = placement.program, placement.mailbox_rows, placement.capacity.rows
    if own < placement.capacity.own_rows:
        return placement
    room = MAILBOX_SHARE * (placement.budget.ram - total(account(placement), Tier.RAM))
    while rows > own and mailbox_bytes(program, rows) - mailbox_bytes(program, own) > room:
        rows //= 2
    return replace(placement, mailbox_rows=max(own, rows))
