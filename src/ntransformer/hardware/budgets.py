"""How much of each memory a model may take."""

import logging
from typing import TYPE_CHECKING

from ntransformer.devices.cuda.workspace import DRIVER_RESERVE
from ntransformer.options.loading import Options, parse_size
from ntransformer.planning.placement import Budget
from ntransformer.storage import available

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice

log = logging.getLogger(__name__)

VRAM_MARGIN = 256 << 20
"""Left free when no budget is given, for the desktop to grow into."""

RAM_MARGIN = 2 << 30
PROCESS_RAM = 256 << 20
"""The least that Python and the tokenizer need beside the budget."""


def spare_ram() -> int:
    """What can be taken with no harm to this process or to others."""
    free = available.free_ram()
    return max(0, free - max(PROCESS_RAM, min(RAM_MARGIN, free // 4)))


def find_budget(
    options: Options, gpu: "CudaDevice | None", *, within_means: bool = True, quiet: bool = False
) -> Budget:
    def cap(flag: str, size: str | int, total: int, free: int) -> int:
        asked = parse_size(size, flag, total)
        if not within_means or asked <= free:
            return asked
        if not quiet:
            log.warning("%s is more than is free; using %.1f GiB.", flag, free / 2**30)
        return free

    if options.ram is None:
        ram = spare_ram()
    else:
        free = max(0, available.free_ram() - PROCESS_RAM)
        ram = cap("--ram", options.ram, available.total_ram(), free)
    if gpu is None:
        return Budget(ram)
    memory = gpu.memory()
    ours = memory.free + memory.context
    vram = max(0, ours - VRAM_MARGIN)
    if options.vram is not None:
        vram = cap("--vram", options.vram, memory.total, ours)
    return Budget(ram, vram, memory.context + DRIVER_RESERVE)
