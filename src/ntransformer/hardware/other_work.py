"""Whether other programs keep the processor busy, by the kernel's count of its ticks."""

import os
import time
from pathlib import Path

from ntransformer.storage.nvme.pci import text

BUSY_SHARE = 0.2
"""Of the time of the CPUs that this process may use. A probe's threads wait for the slowest."""

FEWEST_TICKS = 5
"""Fewer than these show nothing, for or against."""


class OtherWork:
    """Counts from when it is made."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._began, self._before = time.perf_counter(), self._ticks()

    def is_busy(self, seconds: float) -> bool | None:
        """Once it has watched for that long. None if it cannot tell."""
        time.sleep(max(0.0, self._began + seconds - time.perf_counter()))
        others, every = (now - then for now, then in zip(self._ticks(), self._before, strict=True))
        if others > BUSY_SHARE * every:
            return True if others >= FEWEST_TICKS else None
        return False if every - others >= 2 * FEWEST_TICKS else None

    def _ticks(self) -> tuple[float, float]:
        """Those of other programs, a hypervisor's other guests among them, and all."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        names, idle, every = {f"cpu{cpu}" for cpu in allowed}, 0, 0
        for row in map(str.split, text(self._root / "proc/stat").splitlines()):
            if row and row[0] in names:
                ticks = [int(count) for count in row[1:9]]
                idle, every = idle + sum(ticks[3:5]), every + sum(ticks)
        return every - idle - time.process_time() * os.sysconf("SC_CLK_TCK"), every
