"""Shows slow stages on stderr: bars on a terminal, an occasional line anywhere else."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Self

from ntransformer.cli import console

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

BAR_DELAY = 0.4
"""Seconds that a stage may take unseen. Most end sooner, and never pay for importing rich."""

LINE_INTERVAL = 10.0

_STAGES = MappingProxyType(
    {
        "download": ("Downloading", None),
        "headers": ("Reading headers", "files"),
        "compare": ("Comparing", "quantizations"),
        "convert": ("Converting", None),
        "write": ("Writing", None),
        "load": ("Loading", None),
        "verify": ("Verifying", None),
        "measure": ("Measuring the machine", "probes"),
        "calibrate": ("Calibrating", "tokens"),
        "compile": ("Compiling", "kernels"),
        "prefill": ("Reading the prompt", "tokens"),
        "batch": ("Answering", "rows"),
        "score": ("Scoring", "tokens"),
        "bench": ("Timing", "runs"),
    }
)


@dataclass(slots=True)
class _Stage:
    label: str
    unit: str | None
    began: float
    first: int
    """What was already done when the stage began, as after a resumed download."""
    done: int = 0
    total: int = 0
    updated: float = 0.0
    predicted: float = 0.0
    """Seconds in all, for as long as nothing is done to estimate from."""

    def summary(self) -> str:
        now = time.monotonic()
        if self.unit is None:
            amount = f"{console.size(self.done)} of {console.size(self.total)}"
        else:
            amount = f"{self.done:,} of {self.total:,} {self.unit}"
        if self.done <= self.first:
            if (left := self.began + self.predicted - now) >= 1:
                return f"{amount}, about {_duration(left)} left"
            return f"{amount}, {_duration(now - self.began)} so far"
        rest = (self.total - self.done) * (self.updated - self.began) / (self.done - self.first)
        return f"{amount}, about {_duration(max(1, self.updated + rest - now))} left"


class Bars:
    """A `Progress`. Drawing has its own thread, since one report may be a minute from the next."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._stages: dict[str, _Stage] = {}
        self._predictions: dict[str, Callable[[int], float]] = {}
        self._live: Live | None = None
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._painter = threading.Thread(target=self._paint, name="progress", daemon=True)

    def __enter__(self) -> Self:
        if not self._quiet:
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self.clear()

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        with self._lock:
            if done < total:
                label, unit = _STAGES.get(stage, (stage.capitalize(), "steps"))
                state = self._stages.setdefault(stage, _Stage(label, unit, now, done))
                state.done, state.total, state.updated = done, total, now
                if predict := self._predictions.pop(stage, None):
                    state.predicted = predict(total)
            elif self._stages.pop(stage, None) and not self._stages:
                self._erase()

    def expect(self, stage: str, predict: Callable[[int], float]) -> None:
        """`predict` gets the total when the stage next begins, and gives its seconds."""
        self._predictions[stage] = predict

    def clear(self) -> None:
        """Drops stages that were cut short."""
        with self._lock:
            self._stages.clear()
            self._erase()

    def _erase(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            live.stop()

    def _paint(self) -> None:
        live = console.is_live()
        delay, interval = (BAR_DELAY, 0.1) if live else (LINE_INTERVAL / 2, LINE_INTERVAL)
        while not self._over.wait(interval):
            with self._lock:
                now = time.monotonic()
                slow = [stage for stage in self._stages.values() if now - stage.began >= delay]
                if live and slow:
                    self._draw(slow)
                elif slow:
                    console.tell("; ".join(f"{stage.label}: {stage.summary()}" for stage in slow))

    def _draw(self, stages: list[_Stage]) -> None:
        from rich.console import Console
        from rich.live import Live

        if self._live is None:
            self._live = Live(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()
        self._live.update(_table(stages), refresh=True)


def _table(stages: list[_Stage]) -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    table = Table.grid(padding=(0, 1))
    for stage in stages:
        bar = ProgressBar(stage.total, stage.done, width=20, pulse=stage.done == 0)
        table.add_row(stage.label, bar, stage.summary())
    return table


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
