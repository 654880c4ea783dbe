"""Log-probabilities, from the model's own logits, before any temperature, filter or grammar."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.program.batch import SamplingParams
from ntransformer.program.sampling import rank_tokens


class Logprob(NamedTuple):
    token: int
    logprob: float
    best: list[tuple[int, float]]
    """The likeliest tokens in its place, from the first down."""
    offset: int = 0
    """Where a new token's text begins in the answer."""


def score(logits: NDArray[np.float32], token: int, best: int, offset: int = 0) -> Logprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    top = rank_tokens(logits, SamplingParams(), best) if best else []
    ranked = [(each, float(logprobs[each])) for each, _ in top]
    return Logprob(token, float(logprobs[token]), ranked, offset)
