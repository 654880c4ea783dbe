"""Changes to a row of logits that the devices do not make. Such a row is drawn on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LogitsProcessor = Callable[[NDArray[np.float32], list[int]], None]
"""Changes the logits in place, given the new tokens so far. An `Error` ends only its sequence."""


@dataclass(frozen=True, slots=True)
class Bias:
    """OpenAI's `logit_bias`, `presence_penalty` and `frequency_penalty`."""

    tokens: Mapping[int, float]
    presence: float = 0.0
    frequency: float = 0.0

    def __call__(self, logits: NDArray[np.float32], drawn: list[int]) -> None:
        if self.tokens:
            logits[list(self.tokens)] += list(self.tokens.values())
        if drawn and (self.presence or self.frequency):
            seen, counts = np.unique(drawn, return_counts=True)
            logits[seen] -= self.presence + self.frequency * counts
