"""Planning for a system that pins only some of its RAM, as WSL2 does.

What cannot work unpinned comes first: the mailbox and the checkpoints. Weights get the rest, and
those left over are copied more slowly. Kernels are counted on to read RAM only if all is pinned.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ntransformer.errors import BudgetError
from ntransformer.planning.account import account, checkpoint_bytes, total
from ntransformer.planning.capacity import FEW_CHECKPOINTS
from ntransformer.planning.context import pages_within
from ntransformer.planning.drafts import Draft, ModelDraft
from ntransformer.planning.layout import Modes
from ntransformer.planning.placement import Placement, Tier
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import PAGE_SIZE, Capacity
from ntransformer.program.mailbox import Mailbox

HEADROOM = 128 << 20
"""For each step's rows, the log of routers' choices, and the driver's own staging of copies."""

CHECKPOINT_SHARE, FEW_CHECKPOINTS_SHARE = 1 / 8, 1 / 2
"""Of what can be pinned. A chat needs the first few."""

Placed = tuple[Placement, Draft | None]


class Pinning(NamedTuple):
    nbytes: float = math.inf
    reaches: bool = True
    """Whether kernels can read pinned RAM where it lies."""
    maps: bool = False
    """The driver has pinned RAM of its own beyond the limit, so a mailbox is sure of room."""


FREE = Pinning()


class UnpinnedError(BudgetError):
    def __init__(self) -> None:
        super().__init__(
            "This much context needs KV in RAM, where this system cannot pin it for the GPU. "
            "The budget of VRAM must hold it all."
        )


def lay_out_within(
    pinning: Pinning, lay_out: Callable[[Capacity, Modes], Placed], wanted: Capacity, modes: Modes
) -> Placed:
    """With no wide mailbox under any limit, and with no mailbox, fewer checkpoints, a shorter
    context or no idle KV if it comes to that."""
    if pinning == FREE:
        return lay_out(wanted, modes)
    modes = replace(modes, wide_mailbox=False)
    while True:
        placement, draft = _with_few_checkpoints(pinning, *lay_out(wanted, modes))
        is_cramped = _mailbox_bytes(placement) > max(0, pinning.nbytes - HEADROOM)
        if modes.offload and is_cramped and not pinning.maps:
            modes = replace(modes, offload=False)
            continue
        pages = pages_within(placement, placement.top.frames, modes.parallel)
        rates = with_pinning(Rates(), pinning, placement, draft)
        if pages == placement.capacity.pages or reads_far_pages(placement, rates):
            return placement, draft
        if modes.least_pages is not None and pages >= modes.least_pages:
            wanted = replace(wanted, pages=pages, context=min(wanted.context, pages * PAGE_SIZE))
        elif modes.idle_share:
            # Idle conversations fill whatever RAM there is, so more of it would mean a refusal.
            modes = replace(modes, idle_share=0)
        else:
            raise UnpinnedError


def with_pinning(
    rates: Rates, pinning: Pinning, placement: Placement, draft: Draft | None
) -> Rates:
    if pinning == FREE:
        return rates
    models = _models(placement, draft)
    checkpoints = sum(each.capacity.checkpoints * checkpoint_bytes(each.program) for each in models)
    left = pinning.nbytes - HEADROOM - _mailbox_bytes(placement) - checkpoints
    return replace(rates, pinned=max(0, left), reachable=max(0, left) if pinning.reaches else 0)


def unpinned_bytes(placement: Placement, rates: Rates) -> float:
    """Of the weights in RAM. The ring that the disk fills is pinned before any of them."""
    ring = placement.top.disk_ring
    room = rates.pinned - ring if ring <= rates.pinned else rates.pinned
    return max(0, _weights_in_ram(placement) - room)


def as_copied(placement: Placement, rates: Rates) -> Rates:
    """With the link's rate over the placement's mix of pinned and unpinned RAM."""
    if rates.pinned == math.inf or rates.unpinned >= rates.link:
        return rates
    disk = placement.tier_bytes[Tier.DISK]
    disk += sum(pool.disk * pool.expert_bytes for pool in placement.experts)
    slow = unpinned_bytes(placement, rates) + disk * (placement.top.disk_ring > rates.pinned)
    if not slow:
        return rates
    share = slow / (_weights_in_ram(placement) + disk)
    return replace(rates, link=1 / (share / rates.unpinned + (1 - share) / rates.link))


def fetches_experts(placement: Placement, rates: Rates) -> bool:
    """Whether a kernel can copy every expert that lies in RAM."""
    return rates.reachable > 0 and not unpinned_bytes(placement, rates)


def reads_far_pages(placement: Placement, rates: Rates) -> bool:
    """Pages are pinned last, as they come to be used."""
    return rates.reachable == math.inf or total(account(placement), Tier.RAM) <= rates.reachable


def describe_pinning(
    placement: Placement, rates: Rates, pinning: Pinning, cpu_assist: str
) -> Iterator[str]:
    if pinning != FREE and cpu_assist != "off" and not placement.growth.offloads:
        yield "This system pins too little RAM to hand work to the CPU, so --cpu-assist is off."
    if placement.on_gpu and (slow := unpinned_bytes(placement, rates)):
        rate = min(rates.unpinned, rates.link)
        yield (
            f"This system pins only {pinning.nbytes / 2**30:.1f} GiB of RAM, so "
            f"{slow / 1e9:.1f} GB of weights reach the GPU at {rate / 1e9:.3g} GB/s instead of "
            f"{rates.link / 1e9:.3g}. The plan allows for that. See 'ntransformer doctor'."
        )


def _models(placement: Placement, draft: Draft | None) -> list[Placement]:
    return [placement, *([draft.placement] if isinstance(draft, ModelDraft) else [])]


def _weights_in_ram(placement: Placement) -> int:
    slots = sum(pool.ram_slots * pool.slot_bytes for pool in placement.experts)
    return placement.tier_bytes[Tier.RAM] + slots


def _mailbox_bytes(placement: Placement) -> int:
    program, rows = placement.program, placement.top.mailbox_rows
    used = max((op.used for op in program.experts), default=1)
    return Mailbox.of(rows, program.table.columns, used).nbytes if rows else 0


def _with_few_checkpoints(pinning: Pinning, placement: Placement, draft: Draft | None) -> Placed:
    """Each is pinned at its first use, and so would take what was left for the mailbox."""
    models = _models(placement, draft)
    slot = sum(checkpoint_bytes(each.program) for each in models if each.capacity.checkpoints)
    if not slot or pinning.nbytes == math.inf:
        return placement, draft
    few = min(FEW_CHECKPOINTS, int(FEW_CHECKPOINTS_SHARE * pinning.nbytes) // slot)
    most = max(1, few, int(CHECKPOINT_SHARE * pinning.nbytes) // slot)
    first, *second = (
        replace(m, capacity=replace(m.capacity, checkpoints=min(most, m.capacity.checkpoints)))
        for m in models
    )
    return first, ModelDraft(second[0]) if second else draft
