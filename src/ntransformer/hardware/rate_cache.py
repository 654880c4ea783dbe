"""A file of what has been measured lately. It only saves time, so no fault in it is an error."""

import contextlib
import json
import math
import time
from collections.abc import Collection
from pathlib import Path

from ntransformer.planning.rates import Rates
from ntransformer.stored import atomic_write

CACHE_SECONDS = 7 * 24 * 3600

Measured = dict[str, float]
"""Some of the fields of `Rates`, as a rule."""


class RateCache:
    def __init__(self, path: Path, names: Collection[str] = Rates.__dataclass_fields__) -> None:
        self._path, self._names = path, set(names)

    def load(self) -> dict[str, tuple[float, Measured]]:
        """By key, each with the time when it was measured."""
        try:
            return {
                key: (when, rates)
                for key, (when, rates) in json.loads(self._path.read_text()).items()
                if 0 <= time.time() - when < CACHE_SECONDS
                and rates.keys() <= self._names
                and all(0 < rate < math.inf for rate in rates.values())
            }
        except (OSError, ValueError, TypeError, AttributeError):
            return {}

    def store(self, key: str, rates: Measured, when: float | None = None) -> None:
        entries = self.load() | {key: (when or time.time(), rates)}
        with contextlib.suppress(OSError), atomic_write(self._path) as file:
            file.write(json.dumps(entries, indent=1).encode())
