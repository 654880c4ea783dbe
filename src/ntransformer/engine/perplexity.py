"""Perplexity, scored by llama-perplexity's rules so that the two figures can be compared."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.engine.loading import Source
from ntransformer.engine.options import Options
from ntransformer.engine.wiring import start
from ntransformer.errors import InputError
from ntransformer.progress import Progress, silent

DEFAULT_CHUNK = 512
SHORTEST_CHUNK = 4


@dataclass(frozen=True, slots=True)
class Score:
    perplexity: float
    standard_error: float
    chunks: int
    scored_tokens: int


def measure(
    source: Source,
    options: Options,
    text: str,
    *,
    most_chunks: int | None = None,
    tokenizer_pre: str | None = None,
    progress: Progress = silent,
) -> Score:
    """The context is the size of a chunk. Control tokens in the text are read as plain text."""
    options = replace(options, ctx_size=options.ctx_size or min(DEFAULT_CHUNK, source.spec.context))
    tokenizer = source.prompter(pre=tokenizer_pre).tokenizer
    tokens = tokenizer.encode(text.removesuffix("\n"))
    bos = tokenizer.bos if tokenizer.adds_bos else None
    chunks = split(tokens, options.context(source.spec.context), most_chunks, bos)
    with closing(Loop(start(source.file, options, progress))) as loop:
        return score(loop, chunks, progress)


def split(tokens: list[int], size: int, most: int | None, bos: int | None) -> list[list[int]]:
    """Whole chunks only. If the model wants a BOS, it takes the place of each one's first token."""
    if size < SHORTEST_CHUNK:
        raise InputError(f"Perplexity needs a context of {SHORTEST_CHUNK} or more, not {size}.")
    if len(tokens) < size:
        raise InputError(
            f"The text has {len(tokens)} tokens, and one chunk needs {size}. "
            "Give a longer text or a smaller --ctx-size."
        )
    starts = range(0, len(tokens) - size + 1, size)[:most]
    return [[tokens[i] if bos is None else bos, *tokens[i + 1 : i + size]] for i in starts]


def score(loop: Loop, chunks: list[list[int]], progress: Progress = silent) -> Score:
    """Only the second half of a chunk is scored, so that every prediction has some context."""
    size = len(chunks[0])
    first = size // 2
    total = len(chunks) * (size - 1 - first)
    targets: dict[Sequence, list[int]] = {}

    def begin(chunk: list[int]) -> Sequence:
        request = Request(prompt=chunk[:-1], max_tokens=0, logits_from=first, reuse_prefix=False)
        sequence = Sequence(request, loop.context)
        targets[sequence] = chunk[first + 1 :]
        return sequence

    losses: list[float] = []
    progress("score", 0, total)
    for updates in loop.run(map(begin, chunks)):
        for sequence, _, logits, finish_reason in updates:
            if logits is not None:
                losses += map(_loss, logits, targets[sequence])
                del targets[sequence][: len(logits)]
            if finish_reason:
                del targets[sequence]
        progress("score", len(losses), total)

    perplexity = math.exp(min(math.fsum(losses) / total, 700))
    spread = float(np.std(losses)) / math.sqrt(max(1, total - 1))
    return Score(perplexity, perplexity * spread, len(chunks), total)


def _loss(logits: NDArray[np.float32], target: int) -> float:
    shifted = logits - logits.max()
    return math.log(np.exp(shifted).sum(dtype=np.float64)) - float(shifted[target])
