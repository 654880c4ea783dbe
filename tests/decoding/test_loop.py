import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import READ_AHEAD, Request, Sequence
from ntransformer.errors import ContextError, InputError
from ntransformer.program.batch import PAGE_SIZE, Capacity, ExpertUses
from ntransformer.speculation.speculator import Speculation
from tests.decoding.fake import FakeDraft, FakeStepper, by_rows, expected


def make(rows=64, sequences=4, context=256, pages=16, kind=FakeStepper, **states):
    stepper = kind(Capacity(rows, sequences, sequences, context, pages, **states))
    return stepper, Loop(stepper)


def finish(loop, *requests):
    sequences = [Sequence(request, loop.context) for request in requests]
    for _ in loop.run(sequences):
        pass
    for request, sequence in zip(requests, sequences, strict=True):
        assert sequence.tokens == request.prompt + expected(request, loop.context)[0]
    return sequences


def test_a_prompt_goes_in_the_largest_chunks():
    stepper, loop = make()
    (sequence,) = finish(loop, Request(prompt=list(range(150)), max_tokens=3))
    assert [batch.rows for batch in stepper.batches] == [64, 64, 22, 1, 1]
    assert [len(batch.outputs) for batch in stepper.batches] == [0, 0, 1, 1, 1]
    stats = sequence.stats
    assert (stats.passes, stats.streamed_bytes, stats.decode_tokens) == (5, 5000, 2)


def test_prompts_fill_the_rows_that_decoding_leaves():
    stepper, loop = make()
    finish(loop, Request(prompt=[1], max_tokens=3), Request(prompt=[2] * 130, max_tokens=1))
    shapes = [[len(span.tokens) for span in batch.spans] for batch in stepper.batches]
    assert shapes == [[1, 63], [1, 63], [1, 4]]


def test_each_turn_wastes_less_than_a_page_even_in_a_full_pool():
    _, loop = make()
    finish(loop, Request(prompt=[9] * 250, max_tokens=1))
    tokens = []
    for turn in range(6):
        (sequence,) = finish(loop, Request(prompt=tokens + [turn] * 13, max_tokens=21))
        assert len(tokens) - sequence.stats.cached_tokens <= PAGE_SIZE
        tokens = sequence.tokens


def test_a_cached_prompt_is_given_up_from_its_end():
    """The other way round, the index would name pages by a parent that holds other tokens."""
    _, loop = make()
    long = Request(prompt=[9] * 250, max_tokens=1)
    finish(loop, long)
    finish(loop, Request(prompt=[1] * 40, max_tokens=1))
    assert finish(loop, long)[0].stats.cached_tokens == 13 * PAGE_SIZE


def test_reuse_can_be_switched_off():
    _, loop = make()
    cached = [
        finish(loop, Request(prompt=[1] * 40, max_tokens=1, reuse_prefix=reuse))[0].stats
        for reuse in (True, False, True)
    ]
    assert [stats.cached_tokens for stats in cached] == [0, 0, 32]


def test_the_youngest_gives_way_when_pages_run_out():
    stepper, loop = make(pages=6)
    old, young = finish(loop, *(Request(prompt=[n] * 20, max_tokens=60) for n in range(2)))
    assert max(len(batch.spans) for batch in stepper.batches) == 2
    assert sum(batch.rows for batch in stepper.batches) > 2 * 79
    assert old.stats.passes == 60
    assert young.stats.cached_tokens == 0


def test_requests_are_drawn_only_as_there_is_room():
    _, loop = make(sequences=2)
    counter = itertools.count()
    run = loop.run(Sequence(Request(prompt=[n], max_tokens=9), 256) for n in counter)
    next(run)
    assert next(counter) == 2


def test_a_forgotten_stream_does_not_hold_up_the_next_call():
    stepper, loop = make(sequences=1)
    forgotten = loop.run([Sequence(Request(prompt=[1] * 200), loop.context)])
    next(forgotten)
    finish(loop, Request(prompt=[2] * 100, max_tokens=1))
    assert len(stepper.batches) == 1 + READ_AHEAD + 2


@pytest.mark.parametrize(("length", "counts"), [(300, "300 tokens.* 256"), (256, "no room")])
def test_a_prompt_past_the_context_names_both_counts(length, counts):
    with pytest.raises(ContextError, match=counts):
        Sequence(Request(prompt=[1] * length), 256)


def test_threads_share_steps():
    class Slow(FakeStepper):
        def step(self, batch):
            time.sleep(0.001)
            return super().step(batch)

    stepper, loop = make(kind=Slow)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: finish(loop, Request(prompt=[n], max_tokens=50)), range(4)))
    assert len(stepper.batches) < 150


def test_a_closed_loop_refuses_unfinished_runs():
    stepper, loop = make()
    run = loop.run([Sequence(Request(prompt=[1]), loop.context)])
    next(run)
    loop.close()
    loop.close()
    with pytest.raises(InputError, match="closed"):
        next(run)
    assert stepper.closed == 1


@pytest.mark.parametrize(
    ("nodes", "hybrid", "stride"),
    [
        (None, False, 1),
        (2, False, 1),
        (2, True, 5),
        pytest.param(2, True, 1, marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_at_any_call_leaves_the_loop_usable(nodes, hybrid, stride):
    """Python delivers signals on entering a function and on leaving a built-in one."""

    def interrupted(loop, countdown):
        def profile(frame, event, _):
            ours = frame.f_globals["__name__"].startswith("ntransformer")
            if ours and event in ("call", "c_return") and next(ticks) == countdown:
                raise KeyboardInterrupt

        ticks = itertools.count()
        sequences = [Sequence(request, loop.context) for request in requests]
        try:
            sys.setprofile(profile)
            list(loop.run(sequences))
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    requests = [Request(prompt=[1] * 16 + [n] * 15, max_tokens=3) for n in range(2)]
    if nodes:
        requests = [Request(prompt=[1] * (77 if hybrid else 29), max_tokens=5)]
    with ThreadPoolExecutor(1) as other_thread:
        for countdown in itertools.count(0, stride):
            stepper, loop = make(pages=4)
            if nodes:
                states = {"states": 2, "checkpoints": 2, "journal": 4} if hybrid else {}
                stepper, _ = make(pages=6, sequences=6, **states)
                draft = FakeDraft(stepper.capacity, 0.7)
                shape = {"nodes": nodes, "depth": 2, "lookup": False}
                loop = Loop(stepper, Speculation(predict=by_rows, draft=draft, **shape))
            if not interrupted(loop, countdown):
                break
            other_thread.submit(finish, loop, *requests).result(timeout=10)
            assert loop.stats().held_pages == 0
    assert countdown > 100


@pytest.mark.parametrize("within", ["logits", "replay"])
def test_ctrl_c_in_one_callers_step_loses_none_of_anothers_tokens(within, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stepper = FakeStepper(Capacity(64, 16, 4, 256, 16, states=2, checkpoints=2, journal=16))
    draft = FakeDraft(stepper.capacity, 1.0, stepper)
    loop = Loop(stepper, Speculation(predict=by_rows, draft=draft, nodes=3))
    request = Request(prompt=[1], max_tokens=30)
    bystander = loop.run([Sequence(request, loop.context)])
    updates = next(bystander)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stepper, within, interrupt)
        finish(loop, Request(prompt=[2], logits_from=0))
    updates += itertools.chain.from_iterable(bystander)
    assert [token for each in updates for token in each.tokens] == expected(request, 256)[0]


def test_prompts_that_arrive_together_compute_their_common_start_once():
    stepper, loop = make(rows=256, pages=32)
    duplicates = [Request(prompt=[7] * 96 + [n] * 4, max_tokens=2) for n in range(3)]
    finish(loop, *duplicates, Request(prompt=[8] * 90, max_tokens=2))
    shapes = [[len(span.tokens) for span in batch.spans] for batch in stepper.batches]
    assert shapes == [[100, 90], [1, 4, 4, 1], [1, 1]]


def test_a_newcomer_waits_rather_than_take_the_page_that_another_needs_next():
    stepper, loop = make(pages=4)
    finish(loop, *(Request(prompt=[n] * 30, max_tokens=8) for n in range(2)))
    assert sum(batch.rows for batch in stepper.batches) == 2 * 37
    assert loop.stats() == (0, 0, 16, 16_000, 0, {})


def test_a_processor_that_fails_ends_only_its_own_sequence():
    def process(logits, drawn):
        if len(drawn) == 2:
            raise InputError("No way on.")

    _, loop = make()
    processed = Sequence(Request(prompt=[1], processors=(process,)), loop.context)
    plain = Sequence(Request(prompt=[2], max_tokens=5), loop.context)
    list(loop.run([processed, plain]))
    assert (len(processed.tokens), str(processed.error)) == (3, "No way on.")
    assert plain.tokens[1:] == expected(plain.request, loop.context)[0]


def test_expert_hits_are_summed_over_a_sequences_own_passes():
    class WithExperts(FakeStepper):
        def step(self, batch):
            passes = len(self.batches) + 1
            self.expert_uses = ExpertUses(3 * passes, passes, 0, 999)
            return super().step(batch)

    _, loop = make(kind=WithExperts)
    for _ in range(2):
        (sequence,) = finish(loop, Request(prompt=[1], max_tokens=2))
        assert sequence.stats.expert_hits == {"vram": 6, "ram": 2, "disk": 0}
    assert loop.stats().expert_hits == {"vram": 12, "ram": 4, "disk": 0}
    assert finish(make()[1], Request(prompt=[1], max_tokens=2))[0].stats.expert_hits == {}
