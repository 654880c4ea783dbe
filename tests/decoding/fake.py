"""A model with no weights, whose every output depends on the KV slots that were really written."""

import numpy as np

from ntransformer.decoding.sampling import Sampler
from ntransformer.program.batch import PAGE_SIZE, StepResult

VOCABULARY = 5


def digest(tokens):
    return hash(tuple(tokens)) % 1_000_003


def choose(tokens, draw):
    return hash((digest(tokens), draw.key, tuple(sorted(draw.penalized)))) % VOCABULARY


def expected(request, context):
    """The new tokens and the finish reason, worked out with no pages and no batches."""
    sampler = Sampler(request.sampling, request.choice)
    tokens = list(request.prompt)
    while len(tokens) < context and len(tokens) - len(request.prompt) != request.max_tokens:
        token = choose(tokens, sampler.draw(tokens))
        if token in request.end_tokens:
            return tokens[len(request.prompt) :], "stop"
        tokens.append(token)
    return tokens[len(request.prompt) :], "length"


class FakeStepper:
    """Like real KV, a cell depends on its token and on all before it."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.streamed_bytes = 0
        self.batches = []
        self.fail_with = None
        self.closed = 0
        self._cells = [None] * (capacity.pages * PAGE_SIZE)

    def step(self, batch):
        self._check(batch)
        if self.fail_with is not None:
            for span in batch.spans:
                for cell in range(span.start, span.end):
                    self._cells[span.slot(cell)] = None
            error, self.fail_with = self.fail_with, None
            raise error
        self.batches.append(batch)
        self.streamed_bytes += 1000
        seen = []
        for span in batch.spans:
            tokens = ()
            for cell in range(span.start):
                held = self._cells[span.slot(cell)]
                assert held is not None, "read a cell that was never written"
                assert held[:-1] == tokens, "read a cell of another prefix"
                tokens = held
            for cell, token in enumerate(span.tokens, span.start):
                tokens = self._cells[span.slot(cell)] = (*tokens, token)
                seen.append(tokens)
        rows = [seen[row] for row in batch.outputs]
        logits = np.array([[digest(row)] for row in rows], np.float32)
        drawn = [choose(row, draw) for row, draw in zip(rows, batch.draws, strict=True)]
        return StepResult(drawn, logits if batch.keep_logits else None)

    def close(self):
        self.closed += 1

    def _check(self, batch):
        capacity = self.capacity
        assert not self.closed
        assert 0 < batch.rows <= capacity.rows
        assert len(batch.outputs) <= capacity.outputs
        assert len(batch.spans) <= capacity.sequences
        assert all(span.tokens and span.end <= capacity.context for span in batch.spans)
        written = [span.slot(cell) for span in batch.spans for cell in range(span.start, span.end)]
        read = {span.slot(cell) for span in batch.spans for cell in range(span.start)}
        assert len(set(written)) == len(written)
        assert read.isdisjoint(written)
