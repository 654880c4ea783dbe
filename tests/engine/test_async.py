"""Async calls give what the others do, share passes, and never hold up the event loop."""

import asyncio
import gc
import threading
import weakref
from contextlib import aclosing

import pytest

import ntransformer
from tests.server.live import HELLO, Puppet, write_model

ENDLESS = {"max_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory, cache_home):
    return write_model(tmp_path_factory.mktemp("model") / "m.gguf", context=8192)


def load(path):
    return ntransformer.load(path, device="cpu", threads=1, spec="off")


@pytest.fixture
def model(path):
    with load(path) as loaded:
        loaded._loop._stepper = Puppet(loaded._loop._stepper)
        yield loaded


def test_many_calls_give_the_same_tokens_in_shared_passes_and_one_thread(model):
    prompts, settings = [f"Number {n}" for n in range(40)], {"max_tokens": 30, "ignore_eos": True}

    async def main():
        return await asyncio.gather(*(model.agenerate(each, **settings) for each in prompts))

    threads = threading.active_count()
    results = asyncio.run(main())
    assert model._loop.stats().passes < 40 * 30 / 2 and threading.active_count() <= threads + 1
    assert [r.tokens for r in results] == [
        r.tokens for r in model.generate_many(prompts, **settings)
    ]


def test_streams_and_chats_in_one_event_loop_after_another(model):
    async def streamed():
        return "".join([piece async for piece in model.astream(HELLO, max_tokens=20)])

    expected = model.chat(HELLO, max_tokens=20, logprobs=1)
    result = asyncio.run(model.achat(HELLO, max_tokens=20, logprobs=1))
    assert asyncio.run(streamed()) == expected.text and result.logprobs == expected.logprobs


def test_the_event_loop_runs_and_cancels_while_a_pass_is_held(model):
    puppet = model._loop._stepper

    async def main():
        puppet.open.clear()
        first = asyncio.create_task(model.agenerate("One", **ENDLESS))
        assert await asyncio.to_thread(puppet.entered.wait, 60)
        second = asyncio.create_task(model.agenerate("Two", max_tokens=3, ignore_eos=True))
        first.cancel()
        with pytest.raises(asyncio.CancelledError):
            await first
        assert not puppet.rows
        puppet.open.set()
        return await second

    assert len(asyncio.run(main()).tokens) == 3
    stats = model._loop.stats()
    assert stats.running == 0 and stats.passes <= 4


def test_leaving_a_stream_stops_its_work(model):
    model._loop._stepper.seconds = 0.005

    async def main():
        async with aclosing(model.astream("Hi", **ENDLESS)) as pieces:
            await anext(pieces)
        assert model._background._dispatcher.unfinished == 0

    asyncio.run(main())
    assert model._loop.stats().running == 0


def test_failures_reach_the_caller_and_spare_the_next(model):
    async def main():
        with pytest.raises(ntransformer.ContextError):
            await model.agenerate("?" * 9000)
        model._loop._stepper.fail_with = ntransformer.StorageError("The disk failed.")
        with pytest.raises(ntransformer.StorageError):
            await model.agenerate("Hi")
        return await model.agenerate("Hi", max_tokens=2, ignore_eos=True)

    assert len(asyncio.run(main()).tokens) == 2


def test_closing_the_model_fails_what_is_unfinished(model):
    puppet = model._loop._stepper
    puppet.seconds = 0.005

    async def main():
        task = asyncio.create_task(model.agenerate("Hi", **ENDLESS))
        assert await asyncio.to_thread(puppet.entered.wait, 60)
        await asyncio.to_thread(model.close)
        for call in (task, model.agenerate("Hi")):
            with pytest.raises(ntransformer.InputError, match="closed"):
                await call

    asyncio.run(main())


def test_a_dropped_model_is_freed(path):
    model = load(path)
    asyncio.run(model.agenerate("Hi", max_tokens=2))
    runner = weakref.ref(model._loop._stepper)
    del model
    gc.collect()
    assert runner() is None
