"""A model with no weights, whose every output depends on the KV slots that were really written."""

import numpy as np

from ntransformer.decoding.sampling import Sampler
from ntransformer.program.batch import PAGE_SIZE, ExpertUses, StepResult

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
        self.expert_uses = ExpertUses()
        self.batches = []
        self.fail_with = None
        self.closed = 0
        self._cells = [None] * (capacity.pages * PAGE_SIZE)
        self._states = [None] * capacity.sequences

    def step(self, batch):
        self._check(batch)
        if self.capacity.recurrent:
            self._advance_states(batch)
        if self.fail_with is not None:
            for span in batch.spans:
                for cell in range(span.start, span.end):
                    self._cells[span.slot(cell)] = None
            error, self.fail_with = self.fail_with, None
            raise error
        self.batches.append(batch)
        self.streamed_bytes += 1000
        seen = [tokens for span in batch.spans for tokens in self._write(span)]
        return self._answer(batch, [seen[row] for row in batch.outputs])

    def move_kv(self, moves):
        for source, target in moves:
            self._cells[target] = self._cells[source]

    def _advance_states(self, batch):
        """In place, and so even in a step that then fails."""
        assert len({span.recurrent for span in batch.spans}) == len(batch.spans)
        for span in batch.spans:
            assert span.parents is None
            before = self._cells[span.slot(span.start - 1)] if span.start else ()
            assert not span.start or self._states[span.recurrent] == before, "another's state"
            self._states[span.recurrent] = (*before, *span.tokens)

    def _write(self, span):
        chain = span.chain_length
        assert chain <= span.start or span.parents is None
        paths = {-1: ()}
        for cell in range(span.end):
            parent = cell - 1 if cell < chain else chain + span.parents[cell - chain]
            if cell >= span.start:
                self._cells[span.slot(cell)] = (*paths[parent], span.tokens[cell - span.start])
            held = paths[cell] = self._cells[span.slot(cell)]
            assert held is not None, "read a cell that was never written"
            assert held[:-1] == paths[parent], "read a cell of another prefix"
        return [paths[cell] for cell in range(span.start, span.end)]

    def _answer(self, batch, rows):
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


class FakeDraft(FakeStepper):
    """Ranks the target's token first in a share of its rows. In the rest it is as sure, and wrong.

    It checks its KV as the target does. Given the target, it writes in the target's cells.
    """

    def __init__(self, capacity, right, target=None):
        super().__init__(capacity)
        self.right = right
        self.shares_kv = target is not None
        if target is not None:
            self._cells = target._cells

    def step(self, batch):
        if self.fail_with is not None:
            error, self.fail_with = self.fail_with, None
            raise error
        return super().step(batch)

    def _answer(self, batch, rows):
        ranked = []
        for row, draw in zip(rows, batch.draws, strict=True):
            luck = hash((digest(row), 1))
            wrong = luck % 100 >= 100 * self.right
            first = choose(row, draw) + wrong * (1 + luck // 100 % (VOCABULARY - 1))
            ranks = range(1 + luck // 1000 % 3)
            ranked.append([((first + rank) % VOCABULARY, -2.0 * rank) for rank in ranks])
        return StepResult([best[0][0] for best in ranked], ranked=ranked)
