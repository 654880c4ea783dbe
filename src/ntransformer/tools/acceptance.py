"""Acceptance for benchmarks, where random weights would make every guess wrong."""

from collections.abc import Iterator
from typing import Any

from ntransformer.decoding.loop import Stepper
from ntransformer.program.batch import Batch, Span, StepResult


class AcceptingStepper:
    """Of each tree it keeps the next of `counts` guesses, whatever they are, and no more.

    The pass and the rollback do all their usual work. The text is nonsense.
    """

    def __init__(self, stepper: Stepper, counts: Iterator[int]) -> None:
        self._stepper, self._counts = stepper, counts

    def step(self, batch: Batch) -> StepResult:
        result, first = self._stepper.step(batch), 0
        outputs = {row: index for index, row in enumerate(batch.outputs)}
        for span in batch.spans:
            # A benchmark's prompt draws only at its last row.
            if len(span.tokens) > 1 and (output := outputs.get(first)) is not None:
                own = result.tokens[output : output + len(span.tokens)]
                for node, token in _draws(span, next(self._counts), own):
                    result.tokens[output + node] = token
            first += len(span.tokens)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stepper, name)


def _draws(tree: Span, count: int, own: list[int]) -> Iterator[tuple[int, int]]:
    """Nodes, each with the token to draw there. A tree's first nodes are its likeliest path.

    The last keeps the model's `own` draw if it can, since one token over and over would keep
    choosing the same experts.
    """
    parents, node = tree.parents or tuple(range(-1, len(tree.tokens) - 1)), 0
    while node < count and parents[node + 1 : node + 2] == (node,):
        yield node, tree.tokens[node + 1]
        node += 1
    guessed = {token for token, parent in zip(tree.tokens, parents, strict=True) if parent == node}
    if own[node] in guessed:
        yield node, min(set(range(len(guessed) + 1)) - guessed)
