"""From each sequence's part of a step to the batch, and from the result to its new tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.decoding.sampling import GREEDY
from ntransformer.decoding.sequence import Sequence, Update
from ntransformer.program.batch import Batch, Capacity, SamplingParams, Span

Logits = Callable[[range], NDArray[np.float32]]
"""Reads some of the step's outputs."""

_YIELDED = 8
"""A prompt that needs another pass anyway gives up to one row in so many to others' guesses."""


class Tree(NamedTuple):
    """A sequence's last token and then guesses, each after its parent."""

    tokens: tuple[int, ...]
    parents: tuple[int, ...]
    draws: tuple[SamplingParams, ...]
    guesses: int
    """Any rows after these only round the batch up to a shape that the device has met."""


@dataclass(slots=True)
class Part:
    """A sequence's tokens as far as `end`, or in their place a tree."""

    sequence: Sequence
    end: int
    tree: Tree | None = None

    @property
    def rows(self) -> int:
        return len(self.tree.tokens) if self.tree else self.end - self.sequence.state.computed

    @property
    def outputs(self) -> int:
        return len(self.tree.tokens) if self.tree else max(0, self.end - self.sequence.wanted)


def spare_rows(parts: list[Part], capacity: Capacity) -> int:
    """How many guesses the step has room for."""
    last = parts[-1]
    yielded = last.rows // _YIELDED if last.end < len(last.sequence.tokens) else 0
    rows = capacity.rows + yielded - sum(part.rows for part in parts)
    return min(rows, capacity.outputs - sum(part.outputs for part in parts))


def assemble(parts: list[Part], cache: SequenceCache) -> Batch:
    spans: list[Span] = []
    outputs: list[int] = []
    draws: list[SamplingParams] = []
    rows = 0
    for part in parts:
        sequence, state = part.sequence, part.sequence.state
        if tree := part.tree:
            span = cache.branch(state, tree.tokens, tree.parents)
            outputs += range(rows, rows + len(tree.tokens))
            draws += tree.draws
        else:
            part.end = min(part.end, state.computed + cache.capacity.rows - rows)
            span, tokens = cache.chain(state, part.end), sequence.tokens
            for index in range(sequence.wanted, part.end):
                outputs.append(rows + index - span.start)
                draws.append(sequence.sampler.draw(tokens) if index == len(tokens) - 1 else GREEDY)
        spans.append(span)
        rows += len(span.tokens)
    return Batch(tuple(spans), tuple(outputs), tuple(draws))


def commit(
    parts: list[Part], cache: SequenceCache, batch: Batch, drawn: list[int], logits: Logits
) -> list[Update]:
    """Records a step that has succeeded."""
    updates, paths = [], []
    outputs = range(0)
    for part in parts:
        sequence = part.sequence
        outputs = range(outputs.stop, outputs.stop + part.outputs)
        if part.tree:
            update, path = _follow(sequence, part.tree, outputs, drawn, logits)
            paths.append((sequence.state, path))
        else:
            cache.commit(sequence.state, part.end)
            sequence.wanted = max(sequence.wanted, part.end)
            rows = logits(outputs) if outputs and sequence.needs_logits else None
            if part.end < len(sequence.tokens):
                update = Update(sequence, (), rows)
            else:
                update = sequence.accept(drawn[outputs[-1]], batch.draws[outputs[-1]], rows)
        updates.append(update)
    if paths:
        cache.keep(paths)
    return updates


def _follow(
    sequence: Sequence, tree: Tree, outputs: range, drawn: list[int], logits: Logits
) -> tuple[Update, list[int]]:
    """Goes down the tree for as long as the token drawn at a node is that of one of its children.

    Only the rows on this path are read, so a grammar never sees a token that it must take back.
    """
    children: dict[tuple[int, ...], int] = {
        (tree.parents[n], tree.tokens[n]): n for n in range(1, 1 + tree.guesses)
    }
    steps, path = [], [0]
    while True:
        node = path[-1]
        row = logits(outputs[node : node + 1]) if sequence.needs_logits else None
        sequence.wanted += 1
        steps.append(step := sequence.accept(drawn[outputs[node]], tree.draws[node], row))
        if step.finish_reason or (child := children.get((node, *step.tokens))) is None:
            break
        path.append(child)
    sequence.stats.drafted_tokens += tree.guesses
    sequence.stats.accepted_tokens += len(path) - 1
    tokens = tuple(token for each in steps for token in each.tokens)
    rows = [each.logits for each in steps if each.logits is not None]
    return Update(
        sequence, tokens, np.concatenate(rows) if rows else None, step.finish_reason
    ), path
