"""A model with no weights, whose every output depends on the state that was really written."""

import itertools

import numpy as np

from ntransformer.decoding.sampling import Sampler
from ntransformer.program.batch import PAGE_SIZE, ExpertUses, StepResult, pages_for
from ntransformer.program.sampling import draw_token

VOCABULARY = 5


def digest(tokens):
    return hash(tuple(tokens)) % 1_000_003


def choose(tokens, draw):
    return hash((digest(tokens), draw.key, tuple(sorted(draw.penalized)))) % VOCABULARY


def slots_of(span):
    """Of all its sequence's tokens. A call for each would make most of the work."""
    pages = (range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE) for page in span.pages)
    return list(itertools.chain.from_iterable(pages))[: span.end]


def logits_of(tokens):
    return np.array([hash((digest(tokens), n)) % 997 / 200 for n in range(VOCABULARY)], np.float32)


class NoRepeats:
    """A logits processor that, like a grammar, could not take back a token once it has seen it."""

    def __init__(self):
        self.seen = []

    def __call__(self, logits, drawn):
        assert drawn[: len(self.seen)] == self.seen
        self.seen = list(drawn)
        logits[drawn[-1:]] = -np.inf

    def preview(self, drawn, guessed, tokens):
        return [-np.inf if [token] == (drawn + guessed)[-1:] else 0.0 for token in tokens]


def expected(request, context):
    """The new tokens and the finish reason, worked out with no pages and no batches."""
    sampler = Sampler(request.sampling, request.choice)
    tokens, start = list(request.prompt), len(request.prompt)
    while len(tokens) < context and len(tokens) - start != request.max_tokens:
        token = choose(tokens, sampler.draw(tokens))
        if request.processors:
            NoRepeats()(row := logits_of(tokens), tokens[start:])
            token = draw_token(row, sampler.draw(tokens))
        if token in request.end_tokens:
            return tokens[start:], "stop"
        tokens.append(token)
    return tokens[start:], "length"


class FakeStepper:
    """Like real ones, a KV slot and a recurrent state depend on every token so far."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.streamed_bytes = 0
        self.expert_uses = ExpertUses()
        self.batches = []
        self.fail_with = None
        self.closed = 0
        self._kv = [None] * ((capacity.pages + capacity.idle_pages) * PAGE_SIZE)
        self.windows = set()
        """The pages that have their windowed layers' KV."""
        self.shed = None
        self._states = [None] * (capacity.states + capacity.checkpoints)
        self._journal = [None] * capacity.journal
        self._checked = {}

    @property
    def rows(self):
        return sum(batch.rows for batch in self.batches)

    def step(self, batch):
        self._check(batch)
        if self.fail_with is not None:
            for span in batch.spans:
                self._spoil(span)
            error, self.fail_with = self.fail_with, None
            raise error
        self.batches.append(batch)
        self.streamed_bytes += 1000
        seen = [tokens for span in batch.spans for tokens in self._write(span)]
        self._outputs = [seen[row] for row in batch.outputs]
        return self._answer(batch, self._outputs)

    def logits(self, rows):
        return np.array([logits_of(self._outputs[row]) for row in rows])

    def move_kv(self, moves):
        for source, target in moves:
            if self.capacity.windows:
                assert source // PAGE_SIZE in self.windows, "moved a window that has gone"
                self.windows.add(target // PAGE_SIZE)
            self._kv[target] = self._kv[source]

    def replay(self, paths):
        for slot, rows in paths:
            for row in rows:
                assert self._is_state(slot, self._journal[row][:-1]), "replayed out of turn"
                self._states[slot] = self._journal[row]

    def copy_state(self, target, source):
        self._states[target] = () if source is None else self._states[source]

    def read_page(self, page):
        return self._kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE], page in self.windows

    def write_page(self, page, data, *, window):
        self._kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE], had_window = data
        if window and had_window:
            self.windows.add(page)

    def discard(self, page):
        self._kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE] = [None] * PAGE_SIZE
        self.discard_window(page)

    def discard_window(self, page):
        self.windows.discard(page)

    def hand_over_window(self, source, target):
        assert target not in self.windows
        self.windows.remove(source)
        self.windows.add(target)

    def forget_pages(self, shed):
        self._kv[:], self.shed = [None] * len(self._kv), shed
        self.windows.clear()

    def read_state(self, slot):
        return self._states[slot]

    def write_state(self, slot, data):
        self._states[slot] = data

    def close(self):
        self.closed += 1

    def _is_state(self, slot, tokens):
        held = self._states[slot]
        return held == tokens or (self.capacity.states_only_guess and held == ())

    def _spoil(self, span):
        for index in range(span.start, span.end):
            self._kv[span.slot(index)] = None
        if self.capacity.states and span.parents is None:
            for slot in (span.recurrent, *(slot for _, slot in span.checkpoints)):
                self._states[slot] = None

    def _write(self, span):
        chain, start = span.chain_length, span.start
        assert chain <= start or span.parents is None
        if room := self.capacity.windows:
            seen = span.pages[room.first_page(min(start, chain)) : pages_for(start)]
            assert self.windows.issuperset(seen) or room.tokens == 1, "read a window that has gone"
            self.windows.update(span.pages[start // PAGE_SIZE : pages_for(span.end)])
        paths = {-1: ()}
        for index, slot in zip(range(span.end), slots_of(span), strict=True):
            parent = index - 1 if index < chain else chain + span.parents[index - chain]
            if index >= start:
                self._kv[span.slot(index)] = (*paths[parent], span.tokens[index - start])
            held = paths[index] = self._kv[slot]
            assert held is not None, "read KV that was never written"
            if self._checked.get(id(held), (None, None))[1] is not paths[parent]:
                assert held[:-1] == paths[parent], "read the KV of another prefix"
                self._checked[id(held)] = held, paths[parent]
        if self.capacity.states:
            self._advance(span, paths)
        return [paths[index] for index in range(span.start, span.end)]

    def _advance(self, span, paths):
        capacity, chain = self.capacity, span.chain_length
        assert 0 <= span.recurrent < capacity.states
        if span.parents is None:
            assert not span.start or self._is_state(span.recurrent, paths[span.start - 1])
            self._states[span.recurrent] = paths[span.end - 1]
            for length, slot in span.checkpoints:
                assert span.start < length <= span.end
                assert slot >= capacity.states
                self._states[slot] = paths[length - 1]
            return
        assert self._is_state(span.recurrent, paths[chain - 1])
        for index in range(chain, span.end):
            if index >= span.start:
                self._journal[span.journal + index - chain] = paths[index]
            assert self._journal[span.journal + index - chain] == paths[index]

    def _answer(self, batch, rows):
        return StepResult([choose(row, draw) for row, draw in zip(rows, batch.draws, strict=True)])

    def _check(self, batch):
        capacity, spans = self.capacity, batch.spans
        assert not self.closed
        assert 0 < batch.rows <= capacity.rows
        assert len(batch.outputs) <= capacity.outputs
        assert len(spans) <= capacity.sequences
        assert all(span.tokens and span.end <= capacity.context for span in spans)
        written = [slot for span in spans for slot in slots_of(span)[span.start :]]
        read = set().union(*(slots_of(span)[: span.start] for span in spans))
        assert len(set(written)) == len(written)
        assert read.isdisjoint(written)
        assert not capacity.states or len({span.recurrent for span in spans}) == len(spans)


class FakeDraft(FakeStepper):
    """Ranks the target's token first in a share of its rows. In the rest it is as sure, and wrong.

    It checks its state as the target does. Given the target, it writes in the target's.
    """

    def __init__(self, capacity, right, target=None):
        super().__init__(capacity)
        self.right = right
        self.shares_state = target is not None
        if target is not None:
            self._kv, self._states, self._journal = target._kv, target._states, target._journal
            self.windows = target.windows

    def _answer(self, batch, rows):
        ranked = []
        for row, draw in zip(rows, batch.draws, strict=True):
            luck = hash((digest(row), 1))
            wrong = luck % 100 >= 100 * self.right
            first = choose(row, draw) + wrong * (1 + luck // 100 % (VOCABULARY - 1))
            ranks = range(1 + luck // 1000 % 3)
            ranked.append([((first + rank) % VOCABULARY, -2.0 * rank) for rank in ranks])
        return StepResult([best[0][0] for best in ranked], ranked=ranked)


def by_rows(rows, depth, sequences):
    """A prediction for tests that time nothing."""
    return float(rows)
