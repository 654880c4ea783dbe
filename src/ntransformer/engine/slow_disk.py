"""The line before a load that the disk will make slow: how slow, and what would mend it."""

from collections.abc import Callable
from pathlib import Path

from ntransformer.errors import BudgetError
from ntransformer.hardware import system
from ntransformer.hardware.budgets import PROCESS_RAM
from ntransformer.options.loading import Options
from ntransformer.planning.placement import Placement, Tier
from ntransformer.planning.plan import Plan
from ntransformer.storage import available

LARGE_BYTES = 1 << 30
"""Less than this loads soon enough from any mount."""

MOST_TRIALS = 4
MIB = 1 << 20


def describe_disk(
    plan: Plan, options: Options, path: Path, with_ram: Callable[[int], Plan]
) -> str | None:
    """`with_ram` plans the same run for another budget."""
    mount = (
        None if options.reader.address else system.slow_mount_advice(path.resolve(), system.ROOT)
    )
    whole = plan.vram_bytes + plan.ram_bytes + plan.disk_bytes
    if not (streamed := _streamed(plan.placement)):
        return f"Loading will take long: {mount}" if mount and whole >= LARGE_BYTES else None
    verb = "are read from the disk as needed" if plan.placement.experts else "stream from the disk"
    return (
        f"{_size(streamed)} of the model's {_size(whole)} {verb}, for about "
        f"{plan.predicted_decode_tok_s:.3g} tok/s. {_remedy(plan, options, with_ram)}"
    ) + (f" {mount}" if mount else "")


def _remedy(plan: Plan, options: Options, with_ram: Callable[[int], Plan]) -> str:
    if plan.placement.growth.is_capped:
        return "GPUNVME_MAX_VRAM_LAYERS and GPUNVME_MAX_RAM_LAYERS limit what memory holds."
    # More RAM also buys larger chunks and more KV, so what streams now may not be enough.
    ram, free = plan.placement.budget.ram, available.free_ram() - PROCESS_RAM
    for _ in range(MOST_TRIALS):
        ram = -(-(ram + _streamed(plan.placement)) // MIB) * MIB
        if ram > free:
            break
        try:
            plan = with_ram(ram)
        except BudgetError:  # KV in RAM is read only while all that lies there can be pinned
            return "More RAM could not be pinned with this much KV. Shorten -c, then raise --ram."
        if not _streamed(plan.placement):
            return f"--ram {ram // MIB}MiB would hold it all."
    if options.ram is not None and ram <= free:
        return "Raise --ram."
    if available.total_ram() < available.installed_ram():
        return "Raise the container's memory limit, or take a smaller quantization."
    if system.is_wsl(system.ROOT):
        return "Give WSL2 more memory in .wslconfig, or take a smaller quantization."
    return "Free or add RAM, or take a smaller quantization."


def _streamed(placement: Placement) -> int:
    """Without the embedding tables, of which a token reads one row."""
    experts = sum(pool.disk * pool.expert_bytes for pool in placement.experts)
    return placement.tier_bytes[Tier.DISK] + experts


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.3g} MB"
