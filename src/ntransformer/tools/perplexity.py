"""Perplexity, scored by llama-perplexity's rules so that the two figures can be compared."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np
from numpy.typing import NDArray

from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.engine.loading import Source
from ntransformer.engine.wiring import start
from ntransformer.errors import InputError
from ntransformer.options.loading import Options
from ntransformer.progress import Progress, silent
from ntransformer.stored import cache_folder
from ntransformer.tools.divergence import Divergence

DEFAULT_CHUNK = 512
SHORTEST_CHUNK = 4
KEPT_LOGIT_BYTES = 4 << 30
"""On disk. For a longer text the exact and the lossy model take turns."""


@dataclass(frozen=True, slots=True)
class Score:
    perplexity: float
    standard_error: float
    chunks: int
    scored_tokens: int
    kl_divergence: float | None = None
    """This and the rest are given with a lossy mode: the mean of KL(exact || lossy), in nats."""
    top1_agreement: float | None = None
    exact_perplexity: float | None = None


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
    size = options.ctx_size or min(DEFAULT_CHUNK, source.spec.context)
    # A draft's memory makes more matrices stream, and so decides which are requantized.
    options = replace(options, ctx_size=size, spec=options.spec if options.requant_q4k else "off")
    tokenizer = source.prompter(pre=tokenizer_pre).tokenizer
    tokens = tokenizer.encode(text.removesuffix("\n"))
    bos = tokenizer.bos if tokenizer.adds_bos else None
    chunks = split(tokens, options.context(source.spec.context), most_chunks, bos)
    if options.is_lossy:
        return _compare(source, options, chunks, progress)
    rows = _predictions(source, options, chunks, progress, quiet=False)
    return _summary([_loss(logits, target) for _, logits, target in rows], len(chunks))


def _compare(
    source: Source, options: Options, chunks: list[list[int]], progress: Progress
) -> Score:
    """One model is loaded at a time, so the budget holds."""
    unchanged = replace(options.exact(), spec="off")
    exact: list[float] = []
    lossy: list[float] = []
    with closing(Divergence(cache_folder(), source.vocabulary)) as divergence:
        turn = max(1, KEPT_LOGIT_BYTES // (divergence.row_bytes * _scored(chunks[0])))
        for first in range(0, len(chunks), turn):
            some = chunks[first : first + turn]
            rows = _predictions(source, unchanged, some, progress, quiet=True)
            for index, logits, target in rows:
                exact.append(_loss(logits, target))
                divergence.keep(index, logits)
            rows = _predictions(source, options, some, progress, quiet=first > 0)
            for index, logits, target in rows:
                lossy.append(_loss(logits, target))
                divergence.compare(index, logits)
    return replace(
        _summary(lossy, len(chunks)),
        kl_divergence=divergence.mean_kl,
        top1_agreement=divergence.top1_agreement,
        exact_perplexity=_summary(exact, len(chunks)).perplexity,
    )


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


def _predictions(
    source: Source, options: Options, chunks: list[list[int]], progress: Progress, quiet: bool
) -> Iterator[tuple[int, NDArray[np.float32], int]]:
    """Loads the model, and yields each scored row's number, its logits and the true token.

    Only the second half of a chunk is scored, so that every prediction has some context.
    """
    first, each = len(chunks[0]) // 2, _scored(chunks[0])
    rows: dict[Sequence, Iterator[tuple[int, int]]] = {}

    def begin(number: int, chunk: list[int]) -> Sequence:
        request = Request(prompt=chunk[:-1], max_tokens=0, logits_from=first, reuse_prefix=False)
        sequence = Sequence(request, loop.context)
        rows[sequence] = enumerate(chunk[first + 1 :], number * each)
        return sequence

    runner = start(source.file, options, progress, draft_file=source.draft(options), quiet=quiet)
    with closing(Loop(runner)) as loop:
        done, total = 0, each * len(chunks)
        progress("score", 0, total)
        for updates in loop.run(starmap(begin, enumerate(chunks))):
            for sequence, _, logits, finish_reason in updates:
                for row in () if logits is None else logits:
                    index, target = next(rows[sequence])
                    yield index, row, target
                    done += 1
                if finish_reason:
                    del rows[sequence]
            progress("score", done, total)


def _scored(chunk: list[int]) -> int:
    return len(chunk) - 1 - len(chunk) // 2


def _summary(losses: list[float], chunks: int) -> Score:
    total = len(losses)
    perplexity = math.exp(min(math.fsum(losses) / total, 700))
    spread = float(np.std(losses)) / math.sqrt(max(1, total - 1))
    return Score(perplexity, perplexity * spread, chunks, total)


def _loss(logits: NDArray[np.float32], target: int) -> float:
    shifted = logits - logits.max()
    return math.log(np.exp(shifted).sum(dtype=np.float64)) - float(shifted[target])
