"""How much RAM the system lets a GPU pin. WSL2 has a limit that nothing reports, so it is tried."""

import math
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ntransformer.errors import BudgetError, DeviceError
from ntransformer.hardware import system
from ntransformer.hardware.budgets import spare_ram
from ntransformer.hardware.rate_cache import Measured, RateCache
from ntransformer.planning.pinning import FREE, Pinning
from ntransformer.progress import Progress
from ntransformer.storage.memory import HostBuffer

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice

CACHE_NAME, FIELDS = "pinning-v1.json", ("tried", "pinned", "reaches", "maps")
PIECE = 64 << 20
MAILBOX_PIECES = 8
"""So many hold any mailbox. With fewer, the driver's own way of getting pinned RAM is tried too."""

LIMIT_SECONDS = 24 * 3600
"""Other programs pin from the same allowance, so a limit is soon tried again."""

NEARLY = 0.9
"""A budget follows what is free, so one that is a little larger does not call for another trial."""


def find_pinning(
    gpu: "CudaDevice", ram: int, cache: Path, progress: Progress, *, afresh: bool
) -> Pinning:
    """For a budget of `ram`. Other systems are taken to pin it all, since a trial takes seconds."""
    if not system.is_wsl(system.ROOT):
        return FREE
    # Pinned RAM cannot be swapped out, and `plan` may be given a larger machine's budget.
    wanted = max(PIECE, min(ram, spare_ram()))
    found = None if afresh else _recall(cache)
    if found is None or NEARLY * wanted > found["tried"] == found.get("pinned"):
        found = _try(gpu, wanted, progress)
        RateCache(cache / CACHE_NAME, FIELDS).store(os.uname().nodename, found)
    return _as_pinning(found)


def last_found(cache: Path) -> Pinning | None:
    found = _recall(cache)
    return None if found is None else _as_pinning(found)


def _as_pinning(found: Measured) -> Pinning:
    pinned = found.get("pinned", 0)
    return Pinning(
        pinned if pinned < found["tried"] else math.inf, "reaches" in found, "maps" in found
    )


def _recall(cache: Path) -> Measured | None:
    when, found = RateCache(cache / CACHE_NAME, FIELDS).load().get(os.uname().nodename, (0, {}))
    if "tried" not in found:
        return None
    is_stale = _as_pinning(found).nbytes < math.inf and time.time() - when > LIMIT_SECONDS
    return None if is_stale else found


def _try(gpu: "CudaDevice", wanted: int, progress: Progress) -> Measured:
    """A cache holds no zeros, so they are left out."""
    link, pieces = gpu.link, wanted // PIECE
    memory, pinned = HostBuffer(pieces * PIECE), 0
    with ExitStack() as cleanup:
        while pinned < memory.nbytes and link.pin(memory.address + pinned, PIECE):
            cleanup.callback(link.unpin, memory.address + pinned)
            progress("measure", pinned // PIECE, pieces)
            pinned += PIECE
        reaches = pinned > 0 and link.reaches(memory.address)
    progress("measure", pieces, pieces)
    found = {"tried": memory.nbytes, "pinned": pinned, "reaches": int(reaches)}
    if pinned < min(memory.nbytes, MAILBOX_PIECES * PIECE):
        with suppress(BudgetError, DeviceError):
            gpu.free(gpu.allocate_mapped(MAILBOX_PIECES * PIECE))
            found["maps"] = 1
    return {name: value for name, value in found.items() if value}
