"""The keys of a model's metadata that lie under its architecture's name."""

import math
from collections.abc import Mapping

import numpy as np

from ntransformer.errors import ModelError


class Settings:
    def __init__(self, metadata: Mapping[str, object], architecture: str) -> None:
        self.architecture = architecture
        self._metadata = metadata
        self.lacks: list[str] = []
        self.has_size_label = "general.size_label" in metadata
        """llama.cpp's converter always writes one, and ours never does."""

    def number(self, key: str, default: float | None = None) -> float:
        """A positive one. Where there is a default, files may store 0 to ask for it."""
        value = self._get(key)
        if default is not None and not self.has(key):
            return default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._fault(key, "a positive number")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return math.ceil(self.number(key, default))

    def counts(self, key: str, length: int | None = None) -> tuple[int, ...]:
        """A list of whole numbers from 0 up, or its first `length`."""
        value = self._get(key)
        is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "iub"
        numbers = (
            tuple(map(int, value[:length])) if isinstance(value, np.ndarray) and is_whole else ()
        )
        if not numbers or min(numbers) < 0 or len(numbers) < (length or 0):
            raise self._fault(key, f"a list of {length or 'some'} counts")
        return numbers

    def of_layer(self, key: str, layer: int, default: int | None = None) -> int:
        """A count that files give for each layer, or once for all."""
        if isinstance(self._get(key), np.ndarray):
            return self.counts(key, layer + 1)[layer]
        return self.count(key, default)

    def has(self, key: str) -> bool:
        value = self._get(key)
        return value is not None and not (isinstance(value, int | float) and value == 0)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key)
        if value is not None and not isinstance(value, int):
            raise self._fault(key, "true or false")
        return default if value is None else bool(value)

    def text(self, key: str, default: str) -> str:
        value = self._get(key)
        if value is not None and not isinstance(value, str):
            raise self._fault(key, "a name")
        return default if value is None else value

    def holds_for(self, layer: int, key: str, period: int) -> bool:
        """Reads a flag for each layer, or a period n that stands for "all but every n-th layer".

        `period` is for a file with neither; 0 means all layers.
        """
        value = self._get(key)
        if isinstance(value, np.ndarray):
            if layer >= len(value):
                raise self._fault(key, "a flag for each layer")
            return bool(value[layer])
        period = self.count(key, period)
        return not period or (layer + 1) % period != 0

    def require(self, holds: bool, fault: str) -> None:
        """Tracing goes on, so that all that a file lacks is named at once."""
        if not holds:
            self.lacks.append(fault)

    def _get(self, key: str) -> object:
        return self._metadata.get(f"{self.architecture}.{key}")

    def _fault(self, key: str, needed: str) -> ModelError:
        found = "missing" if self._get(key) is None else f"{self._get(key)!r:.40}"
        return ModelError(
            f"The model's {self.architecture}.{key} is {found}, where {needed} is needed. "
            "Download or convert it again."
        )
