"""What speculation gains and what it may cost, on machines whose clocks are simulated."""

import numpy as np
import pytest

from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sampling import Sampling
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.program.batch import Capacity, StepResult
from ntransformer.speculation import speculator
from ntransformer.speculation.costs import distinct_sizes, doublings
from ntransformer.speculation.repeats import Repeats
from ntransformer.speculation.speculator import Speculation
from tests.decoding import fake
from tests.decoding.fake import FakeDraft, FakeStepper, NoRepeats, by_rows
from tests.decoding.test_loop import finish

CAPACITY = Capacity(rows=512, outputs=257, sequences=4, context=1024, pages=64)
REQUEST = Request(prompt=[1, 2, 3] * 5, max_tokens=128, sampling=Sampling(repeat_penalty=2))

# The seconds of a pass and of a draft's step by rows, and of meeting a new shape.
MACHINES = {
    "streamed GPU": (lambda n: min(0.19 + 0.007 * (n - 1), 0.41), lambda n: 0.004, 0.02),
    "resident GPU": (lambda n: 0.0017 + 0.0003 * n if n <= 8 else 0.009, lambda n: 0.0007, 0.001),
    "CPU": (lambda n: max(0.05, 0.012 * n), lambda n: 0.004 + 0.001 * n, 0),
    "slow link": (lambda n: min(0.5 + 0.11 * n, 1.3 + 0.033 * n, 3.5), lambda n: 0.002, 0.02),
    "disk": (lambda n: 0.55 + 0.015 * n, lambda n: 0.005 + 0.002 * n, 0),
}


def speculate(right=1.0, **settings):
    stepper, draft = FakeStepper(CAPACITY), FakeDraft(CAPACITY, right)
    return stepper, draft, Loop(stepper, Speculation(predict=by_rows, draft=draft, **settings))


def speed_up(machine, right, request=REQUEST):
    """The prediction halves what rows cost, so the controller has to find out for itself."""
    pass_seconds, step_seconds, set_up = MACHINES[machine]
    now = 0.0

    def timed(stepper, seconds):
        step, met = stepper.step, {1}

        def timed_step(batch):
            nonlocal now
            now += seconds(batch.rows) + set_up * (batch.rows not in met)
            met.add(batch.rows)
            return step(batch)

        stepper.step = timed_step
        return stepper

    stepper = timed(FakeStepper(CAPACITY), pass_seconds)
    draft = None if right is None else timed(FakeDraft(CAPACITY, right), step_seconds)
    speculation = Speculation(
        predict=lambda n, *_: (pass_seconds(1) + pass_seconds(n)) / 2,
        draft=draft,
        predict_draft=lambda n, *_: step_seconds(n),
        clock=lambda: now,
    )
    finish(Loop(stepper, speculation), request)
    prefill = pass_seconds(len(request.prompt)) + set_up
    sizes = distinct_sizes(1, 256, lambda n: speculation.predict(n, 0, 1))
    assert {batch.rows for batch in stepper.batches[1:]} <= set(sizes)
    return (request.max_tokens - 1) * pass_seconds(1) / (now - prefill)


@pytest.fixture
def large_vocabulary(monkeypatch):
    monkeypatch.setattr(fake, "VOCABULARY", 1000)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("right", [None, 0, 0.3])
@pytest.mark.parametrize("vocabulary", [5, 1000])
def test_bad_guesses_cost_under_five_per_cent(machine, right, vocabulary, monkeypatch):
    """With five tokens, lookup finds many matches, and none of them means anything."""
    monkeypatch.setattr(fake, "VOCABULARY", vocabulary)
    assert speed_up(machine, right) > 0.95


@pytest.mark.parametrize(
    ("machine", "least"), [("streamed GPU", 2.5), ("CPU", 1.6), ("slow link", 2)]
)
def test_a_good_draft_pays(machine, least, large_vocabulary):
    assert speed_up(machine, 0.9) > least


def test_there_are_more_sizes_of_tree_only_where_rows_are_dear():
    assert distinct_sizes(1, 256, MACHINES["resident GPU"][0]) == doublings(1, 256)
    seconds = MACHINES["slow link"][0]
    sizes = distinct_sizes(1, 256, seconds)
    assert sizes[:5] == [1, 2, 3, 4, 6] and sizes[-2:] == [128, 256]
    for rows in range(1, 257):
        assert seconds(min(size for size in sizes if size >= rows)) < 1.2 * seconds(rows)


@pytest.mark.parametrize("machine", ["streamed GPU", "CPU"])
def test_early_misses_do_not_silence_a_good_draft(machine, large_vocabulary):
    requests = (Request(prompt=[first, 2, 3] * 5, max_tokens=48) for first in range(8))
    assert min(speed_up(machine, 0.75, request) for request in requests) > 1.3


@pytest.mark.parametrize("right", [0, 0.9])
def test_a_long_prompt_is_not_read_for_a_short_reply(right, large_vocabulary):
    request = Request(prompt=list(range(500)), max_tokens=20)
    assert speed_up("CPU", right, request) > 0.95


class HeadOnGpu:
    """A large resident model. A shape is lowered when first met, and recorded the second time."""

    def __init__(self, right, set_up=(0, 0), slowdown=lambda depth: 1):
        self.now = self.set_up = 0.0
        self.slowdown = slowdown
        stepper = self.timed(FakeStepper(CAPACITY), self.seconds, set_up)
        draft = FakeDraft(CAPACITY, right, stepper)
        speculation = Speculation(
            predict=self.seconds,
            draft=self.timed(draft, lambda *_: 0.0005, [each / 30 for each in set_up]),
            clock=lambda: self.now,
            set_up=lambda: self.set_up,
        )
        self.loop = Loop(stepper, speculation)

    def seconds(self, rows, depth, sequences=1):
        return 0.0055 * (1 + (rows - 1) / 60 if rows <= 8 else 1.6) * self.slowdown(depth)

    def timed(self, stepper, seconds, set_up):
        step, due = stepper.step, {}

        def timed_step(batch):
            extra = next(due.setdefault(batch.rows, iter(set_up)), 0)
            self.set_up += extra
            self.now += extra + seconds(batch.rows, batch.spans[0].start)
            return step(batch)

        stepper.step = timed_step
        return stepper

    def reply(self, prompt, tokens=128):
        """Its seconds."""
        began = self.now
        finish(self.loop, Request(prompt=prompt, max_tokens=tokens))
        return self.now - began


@pytest.mark.parametrize("set_up", [(0.035, 0.008), (0.08, 0.012)])
def test_slow_set_up_neither_silences_a_good_head_nor_flatters_a_bad_one(set_up, large_vocabulary):
    good, bad = HeadOnGpu(0.8, set_up), HeadOnGpu(0, set_up)
    plain = 128 * good.seconds(1, 0)
    assert (plain + set_up[0] + sum(set_up)) / bad.reply([1, 2, 3]) > 0.95
    good.reply([1, 2, 3])
    assert plain / good.reply([4, 5, 6]) > 1.8


def test_passes_are_not_judged_by_those_of_another_depth(large_vocabulary, monkeypatch):
    """Else a tree in a short chat seems to beat a plain pass, whatever it guesses."""
    monkeypatch.setattr(speculator, "_DEPTH_UNIT", 200)
    gpu = HeadOnGpu(0, slowdown=lambda depth: 1 + 2 * (depth >= 200))
    gpu.reply(list(range(200)), 60)
    assert 128 * gpu.seconds(1, 0) / gpu.reply([1, 2, 3]) > 0.95


def test_lookup_follows_a_text_that_repeats(monkeypatch):
    monkeypatch.setattr(fake, "choose", lambda tokens, draw: tokens[-3])
    assert speed_up("streamed GPU", None) > 5


def test_a_perfect_draft_is_accepted_to_its_depth_and_reads_nothing_twice():
    _, draft, loop = speculate(depth=7, nodes=40, lookup=False)
    (sequence,) = finish(loop, REQUEST)
    stats = sequence.stats
    assert (stats.decode_passes, stats.accepted_tokens, stats.decode_tokens) == (16, 111, 127)
    roots = [batch.rows for batch in draft.batches[1::7]]
    assert [draft.batches[0].rows, *roots] == [15, 1] + [2] * 15
    assert len(sequence.state.pages) == 9


def test_the_draft_keeps_its_kv_for_a_reused_prefix():
    _, draft, loop = speculate(nodes=8)
    (first,) = finish(loop, REQUEST)
    draft.batches.clear()
    finish(loop, Request(prompt=[*first.tokens, 0], max_tokens=4))
    assert draft.batches[0].spans[0].start == 128


def test_a_draft_is_idle_until_there_is_something_to_guess():
    _, draft, loop = speculate(nodes=8)
    finish(loop, Request(prompt=[1] * 100, max_tokens=2))
    assert not draft.batches


def test_exhaustive_rounds_have_full_size_whatever_is_accepted(large_vocabulary):
    stepper, draft, loop = speculate(right=0, depth=16, nodes=64, exhaustive=True, lookup=False)
    (sequence,) = finish(loop, Request(prompt=[1], max_tokens=4))
    assert [batch.rows for batch in stepper.batches] == [1, 65, 65, 65]
    assert sequence.stats.drafted_tokens == 3 * 64
    assert sum(bool(batch.outputs) for batch in draft.batches) == 3 * 16


def test_sequences_speculate_in_the_same_pass():
    stepper, _, loop = speculate(nodes=8)
    finish(loop, *(Request(prompt=[n], max_tokens=40) for n in range(3)))
    assert all(len(span.tokens) > 1 for span in stepper.batches[1].spans)
    assert len(stepper.batches) < 12


def test_as_many_nodes_as_depth_make_a_chain(large_vocabulary):
    stepper, draft, loop = speculate(right=0, depth=3, nodes=3, exhaustive=True, lookup=False)
    finish(loop, Request(prompt=[1], max_tokens=3))
    assert [batch.rows for batch in stepper.batches] == [1, 4, 4]
    assert [len(batch.outputs) for batch in draft.batches] == [1] * 6


@pytest.mark.parametrize("nodes", [None, 7])
def test_guesses_ride_along_with_anothers_prompt(nodes, large_vocabulary):
    capacity = Capacity(rows=64, outputs=32, sequences=4, context=1024, pages=80)
    stepper = FakeStepper(capacity)
    speculation = Speculation(
        predict=lambda rows, *_: 1 + rows / 100,
        draft=FakeDraft(capacity, 1.0, stepper),
        nodes=nodes,
        clock=lambda: float(len(stepper.batches)),
    )
    finish(Loop(stepper, speculation), REQUEST, Request(prompt=list(range(600)), max_tokens=1))
    shapes = [[len(span.tokens) for span in batch.spans] for batch in stepper.batches[1:9]]
    assert shapes == [[8, 56]] * 8


def test_a_sequence_with_no_guess_runs_plainly_beside_one_with_many(monkeypatch):
    monkeypatch.setattr(fake, "choose", lambda tokens, draw: tokens[-3] + (tokens[0] > 9) * 3)
    stepper = FakeStepper(CAPACITY)
    loop = Loop(stepper, Speculation(predict=by_rows, nodes=4))
    finish(loop, REQUEST, Request(prompt=[10, 11, 12], max_tokens=9))
    assert [len(span.tokens) for span in stepper.batches[2].spans] == [9, 1]


def test_processors_and_logits_follow_the_accepted_path(monkeypatch):
    """The draft likes a repeat best, which the processor forbids, and else knows the logits."""

    def answer(batch, rows):
        scores = [fake.logits_of(row) + 9 * (np.arange(5) == row[-1]) for row in rows]
        ranked = [sorted(enumerate(row.tolist()), key=lambda each: -each[1]) for row in scores]
        return StepResult([best[0][0] for best in ranked], ranked)

    _, draft, loop = speculate(depth=3, nodes=3, exhaustive=True, lookup=False)
    monkeypatch.setattr(draft, "_answer", answer)
    greedy, processors = Sampling(temperature=0), (NoRepeats(),)
    request = Request(
        prompt=[1], max_tokens=41, sampling=greedy, processors=processors, logits_from=0
    )
    sequence = Sequence(request, loop.context)
    rows = [update.logits for updates in loop.run([sequence]) for update in updates]
    assert sequence.tokens[1:] == fake.expected(request, loop.context)[0]
    assert (sequence.stats.decode_passes, sequence.stats.accepted_tokens) == (10, 30)
    unprocessed = [fake.logits_of(sequence.tokens[:end]) for end in range(1, 42)]
    np.testing.assert_array_equal(np.concatenate(rows), unprocessed)


def test_repeats_are_found_longest_first_as_the_text_grows():
    tokens = [7, 1, 2, 8, 1, 2, 9]
    repeats = Repeats(tokens)
    assert repeats.matches() == []
    tokens += [2]
    assert repeats.matches() == [(1, 6), (1, 3)]
    tokens += [7, 1, 2]
    assert repeats.matches() == [(3, 3), (2, 6)]
