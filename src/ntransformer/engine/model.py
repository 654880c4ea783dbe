"""A loaded model: the public Python API."""

import os
import threading
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, NoReturn, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from ntransformer.decoding import sequence as decoding
from ntransformer.engine.core import Engine
from ntransformer.engine.generation import PrefillProgress
from ntransformer.engine.keywords import Keywords, Messages, Prompt, begin, plain
from ntransformer.engine.prompts import is_chat
from ntransformer.engine.reply import Event, Reply
from ntransformer.engine.result import Result
from ntransformer.errors import InputError
from ntransformer.planning.plan import Plan
from ntransformer.progress import Progress
from ntransformer.text.replies.events import Content

if TYPE_CHECKING:
    from ntransformer.engine.background import Background


class Model:
    """Made by `ntransformer.load`. Any number of threads, tasks and open streams may share it.

    A prompt is text to continue, a list of token ids, or a list of chat messages. The settings are
    `max_tokens` (256; for a chat None, which is no limit), `temperature` (0.7), `top_k` (40),
    `top_p` (0.9), `min_p` (0), `repeat_penalty` (1), `seed` (42), `stop`, `ignore_eos`,
    `save_prompt`, `json_schema`, `grammar` and `logprobs`. A chat also takes `tools`,
    `tool_choice`, `parallel_tool_calls`, `reasoning` and `reasoning_budget`. Sampling that the
    model's file recommends comes before these defaults.
    """

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self._engine = engine
        self._loop, self._prompter = engine.loop, engine.prompter
        self._progress = progress
        self._process = os.getpid()
        self._background: Background | None = None
        self._background_lock = threading.RLock()

    @property
    def plan(self) -> Plan:
        """Which tier holds how much of the model, and the speed that this predicts."""
        return self._engine.plan

    def generate(self, prompt: Prompt, **settings: Unpack[Keywords]) -> Result:
        """Continues the prompt."""
        return self.generate_many([prompt], **settings)[0]

    def chat(self, messages: Messages, **settings: Unpack[Keywords]) -> Result:
        """Answers the last message. Each has a "role" and a "content", or is an earlier result."""
        return self.generate(_as_chat(messages), **settings)

    def stream(self, prompt: Prompt, **settings: Unpack[Keywords]) -> Generator[str, None, Result]:
        """Yields the text of `generate` as it comes. Closing or dropping it stops the work."""
        reply = self._begin(prompt, settings)

        def texts() -> Generator[str, None, Result]:
            with closing(self._events([reply])) as events:
                yield from (event.text for event in events if isinstance(event, Content))
            return reply.result()

        return texts()

    def events(self, prompt: Prompt, **settings: Unpack[Keywords]) -> Generator[Event, None, None]:
        """As `stream`, but of `Reasoning`, `Content`, `ToolCall` and `ScoredToken` objects, and
        last the `Result`."""
        reply = self._begin(prompt, settings)

        def events() -> Generator[Event, None, None]:
            yield from self._events([reply])
            yield reply.result()

        return events()

    def generate_many(
        self, prompts: Iterable[Prompt], **settings: Unpack[Keywords]
    ) -> list[Result]:
        """Gives what `generate` would for each prompt, sharing the passes over the weights."""
        self._check_usable()
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("generate_many takes a list of prompts. For one, use generate.")
        replies = [self._begin(prompt, settings) for prompt in prompts]
        with closing(self._events(replies)) as events:
            for _ in events:
                pass
        return [reply.result() for reply in replies]

    async def agenerate(self, prompt: Prompt, **settings: Unpack[Keywords]) -> Result:
        """`generate` for asyncio. Calls that overlap share passes, and cancelling stops one."""
        async with aclosing(self.aevents(prompt, **settings)) as events:
            (result,) = [event async for event in events if isinstance(event, Result)]
        return result

    async def achat(self, messages: Messages, **settings: Unpack[Keywords]) -> Result:
        """`chat` for asyncio."""
        return await self.agenerate(_as_chat(messages), **settings)

    async def astream(
        self, prompt: Prompt, **settings: Unpack[Keywords]
    ) -> AsyncGenerator[str, None]:
        """`stream` for asyncio."""
        async with aclosing(self.aevents(prompt, **settings)) as events:
            async for event in events:
                if isinstance(event, Content):
                    yield event.text

    async def aevents(
        self, prompt: Prompt, **settings: Unpack[Keywords]
    ) -> AsyncGenerator[Event, None]:
        """`events` for asyncio."""
        import asyncio

        self._check_usable()
        reply, background = await asyncio.to_thread(
            lambda: (self._begin(prompt, settings), self._in_background())
        )
        prefill = PrefillProgress([reply.generation], self._progress)
        async with aclosing(background.deltas(reply.generation)) as deltas:
            async for delta in deltas:
                prefill.note([delta])
                for event in reply.absorb(delta):
                    yield event
                    self._check_process()
        yield reply.result()

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary]: row i scores the token that would follow `tokens[: i + 1]`."""
        self._check_usable()
        ids = self._prompter.ids(tokens)
        if not ids:
            return np.empty((0, self._prompter.tokenizer.size), np.float32)
        request = decoding.Request(prompt=ids, max_tokens=0, logits_from=0, reuse_prefix=False)
        sequence = decoding.Sequence(request, self._loop.context)
        logits = np.empty((len(ids), self._prompter.tokenizer.size), np.float32)
        done = 0
        self._progress("prefill", 0, len(ids))
        with closing(self._loop.run([sequence])) as steps:
            for rows in (u.logits for updates in steps for u in updates if u.logits is not None):
                logits[done : done + len(rows)] = rows
                done += len(rows)
                self._progress("prefill", done, len(ids))
        return logits

    def tokenize(self, text: str) -> list[int]:
        """The text as `generate` reads it: with a BOS if the model wants one."""
        self._check_usable()
        return self._prompter.tokenizer.encode(text, special=True)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of the tokens. Control tokens have none."""
        self._check_usable()
        ids, tokenizer = self._prompter.ids(tokens), self._prompter.tokenizer
        # SentencePiece puts a space before a whole text, but a continuation's is real.
        whole = not tokenizer.adds_bos or ids[:1] == [tokenizer.bos]
        return tokenizer.decode(ids, strip_space=whole)

    def close(self) -> None:
        """Frees the model's memory. In a forked child it does nothing."""
        if os.getpid() != self._process:
            return
        with self._background_lock:
            if self._background is not None:
                self._background.close()
            self._loop.close()

    def __enter__(self) -> Self:
        self._check_usable()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        """A pool of processes pickles what it is given, and ctypes' refusal explains nothing."""
        raise InputError(
            "A model cannot be copied or sent to another process. Load it in the process that "
            "uses it, or share its passes with generate_many or threads."
        )

    def _check_process(self) -> None:
        """A forked child has neither the threads nor the GPU, and its locks may stay held."""
        if os.getpid() != self._process:
            raise InputError(
                "The model was loaded before this process was forked, so it cannot run here. Load "
                'it in the process that uses it, or start that with "spawn". Threads can share one.'
            )

    def _check_usable(self) -> None:
        self._check_process()
        self._loop.check_open()

    def _begin(self, prompt: Prompt, settings: Keywords) -> Reply:
        self._check_usable()
        generation = begin(self._prompter, self._loop.context, prompt, settings)
        return Reply(self._engine.check(generation), self._prompter.tokenizer)

    def _events(self, replies: list[Reply]) -> Generator[Event, None, None]:
        self._check_process()
        by_generation = {reply.generation: reply for reply in replies}
        prefill = PrefillProgress(by_generation, self._progress)
        with closing(self._engine.run(by_generation)) as steps:
            for deltas in steps:
                prefill.note(deltas)
                for delta in deltas:
                    for event in by_generation[delta.generation].absorb(delta):
                        yield event
                        self._check_process()

    def _in_background(self) -> "Background":
        from ntransformer.engine.background import Background

        with self._background_lock:
            if self._background is None:
                self._background = Background(self._engine)
            return self._background


def _as_chat(messages: Messages) -> Messages:
    if not is_chat(given := plain(messages)):
        raise InputError('A chat is a list such as [{"role": "user", "content": "Hello"}].')
    return given
