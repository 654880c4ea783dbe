"""Changes to a row of logits that the devices do not make. Such a row is drawn on the host."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class LogitsProcessor(Protocol):
    """`drawn` are the new tokens so far. From one call to the next it only grows."""

    def __call__(self, logits: NDArray[np.float32], drawn: list[int]) -> None:
        """Changes the logits in place. An `Error` ends only its sequence."""

    def preview(self, drawn: list[int], guessed: list[int], tokens: list[int]) -> list[float]:
        """What it would add to the logit of each of `tokens`, were `guessed` drawn first."""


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

    def preview(self, drawn: list[int], guessed: list[int], tokens: list[int]) -> list[float]:
        counted = drawn + guessed if self.presence or self.frequency else []
        counted = list(filter(set(tokens).__contains__, counted))
        return [
            self.tokens.get(token, 0.0) - self.presence * (count > 0) - self.frequency * count
            for token, count in zip(tokens, map(counted.count, tokens), strict=True)
        ]
