"""A newcomer beside a request that would take every place, page or row. Time is in passes."""

import random
from dataclasses import replace
from itertools import groupby

import pytest

from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sampling import Sampling
from ntransformer.decoding.scheduler import DUPLICATE_TOKENS
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.decoding.shares import equal_shares, flat
from ntransformer.program.batch import Capacity
from tests.decoding.fake import FakeStepper, by_rows, expected

SHORT = Request(prompt=[4, 3, 2, 1], max_tokens=4)
HYBRID = {"states": 2, "checkpoints": 8, "journal": 8}


class Crowd:
    """Feeds one loop as the server's dispatcher does."""

    def __init__(self, predict=flat, *, rows=64, sequences=8, context=512, pages=32, **states):
        self.stepper = FakeStepper(Capacity(rows, sequences, sequences, context, pages, **states))
        self.loop = Loop(self.stepper, predict=predict)
        self.all, self._queue, self._run = [], [], None

    def __iter__(self):
        return self

    def __next__(self):
        if not self._queue:
            raise StopIteration
        return self._queue.pop(0)

    def submit(self, request, n=1):
        owner = object()
        choices = [Sequence(replace(request, choice=c), self.loop.context) for c in range(n)]
        for sequence in choices:
            sequence.owner = owner
        self._queue += choices
        self.all += choices
        return choices[0]

    def step(self):
        self._run = self._run or self.loop.run(self)
        if next(self._run, None) is None:
            self._run = None
        return self._run is not None or bool(self._queue)

    def passes_to_first_token(self, request):
        sequence, before = self.submit(request), len(self.stepper.batches)
        while len(sequence.tokens) == len(request.prompt):
            self.step()
        return len(self.stepper.batches) - before

    def finish(self):
        assert not all(self.step() for _ in range(50_000)), "a request starves"
        for each in self.all:
            assert each.tokens == each.request.prompt + expected(each.request, self.loop.context)[0]
        assert self.loop.stats().held_pages == 0


@pytest.mark.parametrize("states", [{}, HYBRID], ids=["dense", "hybrid"])
@pytest.mark.parametrize("after", [1, 3, 7])
@pytest.mark.parametrize(
    ("hog", "n"),
    [
        (Request(prompt=[1] * 20, max_tokens=12, sampling=Sampling(temperature=1)), 64),
        (Request(prompt=[1, 2] * 255, max_tokens=1), 1),
    ],
    ids=["64 choices", "the whole context"],
)
def test_a_short_request_starts_in_the_next_pass(hog, n, after, states):
    crowd = Crowd(**states)
    crowd.submit(hog, n)
    for _ in range(after):
        crowd.step()
    assert crowd.passes_to_first_token(SHORT) == 1
    crowd.finish()


@pytest.mark.parametrize(("predict", "rows"), [(flat, 256), (by_rows, 32)])
def test_a_shared_step_is_shortened_only_where_that_costs_no_throughput(predict, rows):
    crowd = Crowd(predict, rows=256, context=1024, pages=80)
    crowd.submit(Request(prompt=[1, 2] * 400, max_tokens=1))
    crowd.step()
    crowd.passes_to_first_token(SHORT)
    assert [batch.rows for batch in crowd.stepper.batches] == [256, rows]


def test_choices_share_their_prompt():
    crowd = Crowd()
    crowd.submit(Request(prompt=[1, 2] * 53, max_tokens=5), 8)
    crowd.finish()
    assert crowd.stepper.rows <= 106 + DUPLICATE_TOKENS + 8 * 5


def test_a_long_request_finishes_among_endless_short_ones():
    crowd = Crowd(pages=16, context=256)
    long = crowd.submit(Request(prompt=[1, 2] * 120, max_tokens=15))
    for number in range(3000):
        if number % 3 == 0:
            crowd.submit(replace(SHORT, prompt=[number % 5, 4] * 9))
        crowd.step()
        if long.finished:
            break
    assert long.finished
    crowd.finish()


@pytest.mark.parametrize("seed", range(12))
def test_any_crowd_gets_the_plain_answers(seed):
    chance = random.Random(seed)
    sizes = {"rows": chance.choice([7, 40]), "sequences": chance.randint(1, 6), "context": 128}
    states = chance.choice([{}, HYBRID])
    crowd = Crowd(chance.choice([flat, by_rows]), pages=chance.randint(8, 14), **sizes, **states)
    for _ in range(12):
        prompt = [chance.randrange(2)] * chance.choice([1, 17, 70, 110]) + [chance.randrange(4)]
        request = Request(prompt=prompt, max_tokens=chance.choice([1, 9, 40]))
        crowd.submit(request, chance.choice([1, 1, 5]))
        for _ in range(chance.randrange(9)):
            crowd.step()
    crowd.finish()


def test_what_one_does_not_need_goes_to_the_rest():
    assert equal_shares([100, 1, 100], 21) == [10, 1, 10]


def test_long_sequences_take_turns_if_together_they_would_push_weights_away():
    def predict(rows, depth, sequences):
        return 1.0 if depth * sequences < 2000 else 50.0

    stepper = FakeStepper(Capacity(512, 8, 4, 2000, 300, frames=120))
    prompts = [[n] * 1100 for n in range(2)]
    sequences = [Sequence(Request(prompt=prompt, max_tokens=300), 2000) for prompt in prompts]
    for owner, sequence in enumerate(sequences):
        sequence.owner = owner
    for _ in Loop(stepper, predict=predict).run(sequences):
        pass
    firsts = [batch.spans[0].pages[0] for batch in stepper.batches]
    assert all(len(batch.spans) == 1 for batch in stepper.batches)
    assert len(list(groupby(firsts))) > 2
    assert stepper.rows == 2 * (1100 + 299)
