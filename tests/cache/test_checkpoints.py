"""What a hybrid computes again. The fake model fails on any state that is not the right one."""

import random
from itertools import product, zip_longest
from unittest.mock import Mock

import pytest

from ntransformer.cache.checkpoints import INTERVAL
from ntransformer.cache.recurrent import SLACK
from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.cache.state import SequenceState
from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.errors import StorageError
from ntransformer.program.batch import Capacity
from ntransformer.speculation.speculator import Speculation
from tests.decoding.fake import FakeDraft, FakeStepper, by_rows, expected
from tests.decoding.test_loop import finish


def hybrid(checkpoints=12, states=2, pages=400, drafts=False, **more):
    capacity = Capacity(512, 32, 8, 4096, pages, "f16", states, checkpoints, journal=16, **more)
    stepper = FakeStepper(capacity)
    draft = FakeDraft(capacity, 0.9, stepper)
    speculation = Speculation(predict=by_rows, draft=draft, nodes=7) if drafts else None
    return stepper, Loop(stepper, speculation)


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def ask(loop, prompt, new=1):
    """The whole text, and how many of the prompt's tokens were computed."""
    (sequence,) = finish(loop, Request(prompt=prompt, max_tokens=new))
    return sequence.tokens, len(prompt) - sequence.stats.cached_tokens


@pytest.mark.parametrize(("rewritten", "checkpoints"), [(0, 4), (3, 4), (32, 4), (0, 12)])
def test_chats_that_take_turns_compute_little_more_than_what_is_new(rewritten, checkpoints):
    """A template that drops reasoning rewrites the end of the last prompt, and all of the reply."""
    _, loop = hybrid(checkpoints)
    rng = random.Random(1)
    chats = [text(1100, seed) for seed in range(2)]
    for turn in range(12):
        new = text(rng.choice([35, 50, 90]), turn)
        prompt = chats[turn % 2] + new
        whole, computed = ask(loop, prompt, rng.choice([1, 20, 55]))
        assert turn < 2 or computed <= len(new) + SLACK
        chats[turn % 2] = prompt[:-rewritten] if rewritten else whole


def answer(cache, prompt, reply):
    """`ask` with no model, for long texts."""
    state = SequenceState(list(prompt))
    cache.match(state, len(prompt) - 1)
    computed = len(prompt) - state.computed
    for more in ([], reply[:-1]):
        state.tokens += more
        assert cache.reserve(state)
        cache.commit(state, cache.chain(state, len(state.tokens)).end)
    cache.free(state)
    return computed


@pytest.mark.parametrize("drops_reasoning", [False, True])
@pytest.mark.parametrize(
    ("checkpoints", "chats", "side_requests"), [(32, 2, 2), (10, 2, 2), (6, 2, 0), (4, 1, 2)]
)
def test_long_replies_and_side_requests_cost_a_chat_nothing(
    checkpoints, chats, side_requests, drops_reasoning
):
    """Replies pass regular checkpoints, and an agent asks for a title or a summary in between."""
    rng = random.Random(0)

    def some(*lengths):
        return rng.choices(range(1000), k=rng.choice(lengths))

    capacity = Capacity(4096, 32, 8, 32768, 2048, "f16", 2, checkpoints, journal=16)
    cache = SequenceCache(Mock(capacity=capacity))
    known, unread = [some(3000) for _ in range(chats)], [3000] * chats
    for _, chat in product(range(12), range(chats)):
        new, reply = some(10, 35, 90, 300), some(30, 400, 900, 1500)
        prompt = known[chat] + new
        assert answer(cache, prompt, reply) <= unread[chat] + len(new) + SLACK
        kept = some(10, 200) if drops_reasoning else []
        known[chat] = prompt[:-3] + kept if drops_reasoning else prompt + reply
        unread[chat] = len(kept)
        for _ in range(side_requests):
            answer(cache, some(200), some(60))


@pytest.mark.parametrize("drafts", [False, True])
def test_a_reply_leaves_checkpoints_on_its_way_too(drafts):
    _, loop = hybrid(drafts=drafts)
    whole, _ = ask(loop, text(INTERVAL - 10), 90)
    assert ask(loop, [*whole[: INTERVAL + 20], 1000])[1] == 21


def test_an_edit_costs_at_most_an_interval_even_after_many_turns():
    _, loop = hybrid(checkpoints=8)
    chat = []
    for turn in range(11):
        chat, _ = ask(loop, chat + text(230, turn), 2)
    for edit in (2300, 2047, 1024, 700):
        assert ask(loop, [*chat[:edit], 1000])[1] <= 1 + INTERVAL


def test_a_shared_system_prompt_is_computed_twice_however_many_come():
    stepper, loop = hybrid(checkpoints=6, states=4)
    finish(loop, *(Request(prompt=text(320) + text(70, n), max_tokens=1) for n in range(1, 25)))
    assert stepper.rows == 2 * 320 + 24 * 70


@pytest.mark.parametrize("length", [570, 900])
def test_several_answers_to_a_prompt_of_many_passes_compute_it_once(length):
    stepper, loop = hybrid(states=4)
    finish(loop, *(Request(prompt=text(length), max_tokens=1, choice=n) for n in range(3)))
    assert stepper.rows <= length + 2 * SLACK


@pytest.mark.parametrize("streams", [2, 3])
def test_streams_read_in_turn_compute_each_token_once(streams):
    """With two slots, the third stream's states go to a checkpoint and come back."""
    stepper, loop = hybrid()
    requests = [Request(prompt=text(200, seed), max_tokens=40) for seed in range(streams)]
    sequences = [Sequence(request, loop.context) for request in requests]
    for _ in zip_longest(*(filter(None, loop.run([sequence])) for sequence in sequences)):
        pass
    assert stepper.rows == streams * 239
    assert (loop.stats().preemptions > 0) == (streams > 2)
    for request, sequence in zip(requests, sequences, strict=True):
        assert sequence.tokens[200:] == expected(request, loop.context)[0]


def test_a_pool_of_one_context_still_resumes_in_mid_page():
    _, loop = hybrid(pages=10)
    whole, _ = ask(loop, text(70), 71)
    assert ask(loop, [*whole, *text(15)])[1] == 16


def test_a_failed_step_costs_only_what_followed_the_last_checkpoint():
    stepper, loop = hybrid()
    prompt = text(300)
    run = loop.run([Sequence(Request(prompt=prompt), loop.context)])
    next(run)
    stepper.fail_with = StorageError()
    with pytest.raises(StorageError):
        next(run)
    assert ask(loop, prompt)[1] == 44


def test_without_checkpoints_nothing_is_reused_unless_only_a_head_needs_them():
    for only_guess, computed in ((False, 100), (True, 4)):
        _, loop = hybrid(checkpoints=0, states_only_guess=only_guess)
        assert [ask(loop, text(100))[1] for _ in range(2)] == [100, computed]


def test_a_snapshot_carries_a_prefix_to_another_cache():
    (_, first), (_, second) = hybrid(), hybrid()
    prompt = text(1200)
    ask(first, prompt)
    snapshot = first.cache.snapshot(prompt)
    assert (snapshot.pages, snapshot.checkpoints) == (73, [INTERVAL, 1168])
    second.cache.restore(prompt, snapshot)
    assert ask(second, prompt)[1] == 32
