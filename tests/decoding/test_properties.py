"""Callers come, read, fail and leave in any order, and each still gets the plain answer."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from ntransformer.cache import recurrent, sequence_cache, windows
from ntransformer.cache.pool import PagePool
from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sampling import Sampling
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.errors import StorageError
from ntransformer.program.batch import Capacity, WindowRoom, pages_for
from ntransformer.speculation.speculator import Speculation
from tests.decoding.fake import FakeDraft, FakeStepper, NoRepeats, expected, logits_of

SETTINGS = settings(stateful_step_count=30, deadline=None, suppress_health_check=list(HealthCheck))

WINDOWS = (WindowRoom(2, 3, 40.0), WindowRoom(17, 4, 8.0), WindowRoom(40, 9, 0.0))

capacities = st.builds(
    Capacity,
    rows=st.sampled_from([1, 7, 16, 40, 200]),
    outputs=st.sampled_from([1, 3, 50]),
    sequences=st.integers(1, 4),
    context=st.sampled_from([50, 64, 100]),
    pages=st.integers(3, 12),
    idle_pages=st.sampled_from([0, 0, 9]),
    windows=st.sampled_from([None, None, *WINDOWS]),
)
recurrent_states = st.fixed_dictionaries(
    {
        "states": st.integers(1, 3),
        "checkpoints": st.sampled_from([0, 1, 2, 8]),
        "journal": st.sampled_from([2, 9, 50]),
        "states_only_guess": st.sampled_from([False, False, False, True]),
    }
)
either_kind = st.just({}) | recurrent_states


@pytest.fixture(autouse=True)
def close_checkpoints(monkeypatch):
    """So that a hundred tokens meet every kind."""
    monkeypatch.setattr(recurrent, "INTERVAL", 32)
    monkeypatch.setattr(recurrent, "SLACK", 20)
    monkeypatch.setattr(sequence_cache, "SLACK", 20)
    monkeypatch.setattr(recurrent, "GENERATION_PROMPT", 2)
    monkeypatch.setattr(windows, "GENERATION_PROMPT", 2)
    monkeypatch.setattr(windows, "INTERVAL", 32)
    monkeypatch.setattr(windows, "_FEWEST_SPARE", 1)


@st.composite
def requests(draw, context, earlier):
    """Prompts are runs of few symbols, so that they often share pages, or go on from an answer."""
    runs = draw(
        st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 15, 16, 32])), min_size=1)
    )
    prompt = draw(st.sampled_from([[], *earlier])) + [token for token, n in runs for _ in range(n)]
    del prompt[context - 1 :]
    return Request(
        prompt=prompt,
        max_tokens=draw(st.sampled_from([0, 1, 5, 40, None])),
        sampling=Sampling(
            temperature=draw(st.sampled_from([0, 1])), repeat_penalty=draw(st.sampled_from([1, 2]))
        ),
        end_tokens=draw(st.sampled_from([frozenset(), frozenset(), frozenset({4})])),
        logits_from=draw(st.none() | st.integers(0, len(prompt) - 1)),
        reuse_prefix=draw(st.sampled_from([True, True, False])),
        processors=draw(st.sampled_from([(), (), (NoRepeats(),)])),
    )


class Caller:
    def __init__(self, loop, wishes):
        self.context = loop.context
        self.sequences = [Sequence(request, loop.context) for request in wishes]
        self.run = loop.run(self.sequences)
        self.tokens = {sequence: [] for sequence in self.sequences}
        self.logits = {sequence: [] for sequence in self.sequences}
        self.ended = set()

    def read(self):
        updates = next(self.run, None)
        if updates is None:
            assert self.ended == set(self.sequences)
            return False
        for sequence, tokens, logits, reason in updates:
            assert sequence not in self.ended
            self.tokens[sequence] += tokens
            self.logits[sequence] += [] if logits is None else logits[:, 0].tolist()
            if reason:
                self.ended.add(sequence)
                self._judge(sequence, reason)
        return True

    def _judge(self, sequence, reason):
        request = sequence.request
        assert (self.tokens[sequence], reason) == expected(request, self.context)
        stats = sequence.stats
        assert stats.accepted_tokens <= min(stats.drafted_tokens, stats.decode_tokens)
        ends = []
        if request.logits_from is not None:
            tokens = request.prompt + self.tokens[sequence]
            last = max(len(request.prompt), len(tokens) - (reason == "length"))
            ends = [logits_of(tokens[:end])[0] for end in range(request.logits_from + 1, last + 1)]
        assert self.logits[sequence] == ends


class Callers(RuleBasedStateMachine):
    loop = None

    def __init__(self):
        super().__init__()
        self.callers, self.texts = [], []

    @initialize(capacity=capacities, states=either_kind)
    def load(self, capacity, states):
        self.stepper = FakeStepper(replace(capacity, **states))
        self.loop = Loop(self.stepper)

    @rule(data=st.data())
    def arrive(self, data):
        wishes = data.draw(
            st.lists(requests(self.loop.context, self.texts[-3:]), min_size=1, max_size=4)
        )
        self.callers.append(Caller(self.loop, wishes))
        self.texts += (sequence.tokens for sequence in self.callers[-1].sequences)

    @precondition(lambda self: self.callers)
    @rule(data=st.data(), steps=st.sampled_from([1, 3, 20]))
    def read(self, data, steps):
        caller = data.draw(st.sampled_from(self.callers))
        if not all(caller.read() for _ in range(steps)):
            self.callers.remove(caller)

    @precondition(lambda self: self.callers)
    @rule(data=st.data())
    def cancel_one(self, data):
        caller = data.draw(st.sampled_from(self.callers))
        sequence = data.draw(st.sampled_from(caller.sequences))
        sequence.cancel()
        caller.ended.add(sequence)

    @precondition(lambda self: self.callers)
    @rule(data=st.data())
    def leave(self, data):
        caller = data.draw(st.sampled_from(self.callers))
        caller.run.close()
        self.callers.remove(caller)

    @precondition(lambda self: self.callers)
    @rule(data=st.data(), error=st.sampled_from([StorageError, KeyboardInterrupt]))
    def fail(self, data, error):
        caller = data.draw(st.sampled_from(self.callers))
        self.stepper.fail_with = error()
        try:
            while caller.read():
                pass
        except error:
            pass
        self.stepper.fail_with = None
        self.callers.remove(caller)

    @rule(anything=st.booleans(), times=st.sampled_from([1, 5]))
    def run_short_of_memory(self, anything, times):
        for _ in range(times):
            self.stepper.shed(anything)

    @invariant()
    def pages_and_slots_are_counted(self):
        cache, states = self.loop.cache, [each.state for each in self.loop.scheduler.sequences]
        held = Counter(page for state in states for page in state.pages)
        pages = range(cache.capacity.pages + cache.capacity.idle_pages)
        assert [cache._paged.pool.holders(page) for page in pages] == [held[page] for page in pages]
        assert cache.held_pages == len(held) <= cache.capacity.pages
        if (manager := cache._paged.windows) is not None:
            seen = Counter(state.pages[n] for state in states for n in state.window)
            assert manager._holders == seen
            assert all(page in manager for page in self.stepper.windows)
            assert self.stepper.windows >= {*manager._kept, *manager._spare}
            written = [s.pages[s.window.start : pages_for(s.computed)] for s in states]
            assert len(set().union(*written)) <= cache.capacity.windows.pages
        if manager := cache._recurrent:
            kept = [*manager._checkpoints, *(each for state in states for each in state.unfiled)]
            slots = [each.slot for each in (*states, *kept) if each.slot is not None]
            slots += manager._slots + manager._checkpoints._free
            assert sorted(slots) == list(range(cache.capacity.states + cache.capacity.checkpoints))

    def teardown(self):
        if self.loop is None:
            return
        for caller in self.callers:
            assert not all(caller.read() for _ in range(20_000)), "a caller starves"
        assert self.loop.stats().held_pages == 0


class SpeculatingCallers(Callers):
    """Whatever the draft guesses. The fakes fail on reading any state of the wrong prefix."""

    @initialize(
        capacity=capacities.map(lambda each: replace(each, outputs=max(4, each.outputs))),
        states=either_kind,
        draft_states=either_kind,
        source=st.sampled_from(["none", "model", "model", "small model", "short model", "self"]),
        right=st.sampled_from([0, 0.7, 1]),
        lookup=st.booleans(),
        depth=st.sampled_from([None, 1, 5]),
        nodes=st.sampled_from([None, None, 1, 6, 40]),
        exhaustive=st.booleans(),
    )
    def load(self, capacity, states, draft_states, source, right, exhaustive, **shape):
        self.stepper = FakeStepper(replace(capacity, **states))
        limits = {"rows": 3, "outputs": 2, "sequences": 2} if source == "small model" else {}
        shared = self.stepper if source == "self" else None
        limits |= states if shared else draft_states
        limits |= {"context": 48} if source == "short model" else {}
        self.draft = FakeDraft(replace(capacity, **limits), right, shared)
        ticks = itertools.count()
        speculation = Speculation(
            predict=lambda *_: 1.0,
            draft=None if source == "none" else self.draft,
            exhaustive=exhaustive and shape["nodes"] is not None,
            clock=lambda: len(self.stepper.batches) + next(ticks) * 1e-4,
            **shape,
        )
        self.loop = Loop(self.stepper, speculation)

    @precondition(lambda self: self.callers)
    @rule(data=st.data(), error=st.sampled_from([StorageError, KeyboardInterrupt]))
    def fail_in_the_draft(self, data, error):
        caller = data.draw(st.sampled_from(self.callers))
        self.draft.fail_with = error()
        try:
            while caller.read():
                pass
        except error:
            pass
        self.draft.fail_with = None
        self.callers.remove(caller)


class Pool(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = PagePool(4)
        self.held = []
        self.idle = []

    @precondition(lambda self: self.pool.has_empty)
    @rule()
    def take(self):
        page = self.pool.take()
        assert page not in self.held + self.idle
        self.held.append(page)

    @precondition(lambda self: self.held or self.idle)
    @rule(data=st.data())
    def share(self, data):
        page = data.draw(st.sampled_from(self.held + self.idle))
        self.pool.share(page)
        self.held.append(page)
        self.idle = [other for other in self.idle if other != page]

    @precondition(lambda self: self.held)
    @rule(data=st.data(), keep=st.booleans())
    def release(self, data, keep):
        page = data.draw(st.sampled_from(self.held))
        self.pool.release(page, keep=keep)
        self.held.remove(page)
        if keep and page not in self.held:
            self.idle.append(page)

    @invariant()
    def all_that_is_not_held_is_available(self):
        assert self.pool.available == 4 - len(set(self.held))
        assert [self.pool.oldest] == (self.idle[:1] or [None])


TestCallers = Callers.TestCase
TestCallers.settings = settings(SETTINGS, max_examples=20)
TestSpeculatingCallers = SpeculatingCallers.TestCase
TestSpeculatingCallers.settings = settings(SETTINGS, max_examples=30)
TestPool = Pool.TestCase
TestPool.settings = settings(SETTINGS, max_examples=30)


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "examples"), [(Callers, 60), (SpeculatingCallers, 70)])
def test_more_callers(machine, examples):
    run_state_machine_as_test(machine, settings=settings(SETTINGS, max_examples=examples))
