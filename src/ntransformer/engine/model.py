"""A loaded model: the public Python API."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Self, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from ntransformer.decoding import sequence as decoding
from ntransformer.engine.core import Engine
from ntransformer.engine.generation import Delta, Generation, PrefillProgress, Result, Settings
from ntransformer.engine.prompts import Messages, Prompt, is_chat
from ntransformer.errors import InputError
from ntransformer.planning.plan import Plan
from ntransformer.progress import Progress
from ntransformer.text.replies.events import Event

T = TypeVar("T")


class Model:
    """Made by `ntransformer.load`. Any number of threads and unfinished streams may share it.

    A prompt is text to continue, a list of token ids, or a list of chat messages. The settings are
    `max_tokens` (256; for a chat None, which is no limit), `temperature` (0.7), `top_k` (40),
    `top_p` (0.9), `min_p` (0), `repeat_penalty` (1), `seed` (42), `stop`, `ignore_eos` and
    `save_prompt`. Sampling that the model's file recommends comes before these defaults.
    """

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self._engine = engine
        self._loop, self._prompter = engine.loop, engine.prompter
        self._progress = progress

    @property
    def plan(self) -> Plan:
        """Which tier holds how much of the model, and the speed that this predicts."""
        return self._engine.plan

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Result:
        """Continues the prompt."""
        return self.generate_many([prompt], **settings)[0]

    def chat(self, messages: Messages, **settings: Unpack[Settings]) -> Result:
        """Answers the last of the messages, each a mapping with a "role" and a "content"."""
        if not is_chat(messages):
            raise InputError('A chat is a list such as [{"role": "user", "content": "Hello"}].')
        return self.generate(messages, **settings)

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Generator[str, None, Result]:
        """Yields the text of `generate` as it comes. Closing or dropping it stops the work."""
        generation = self._begin(prompt, settings)
        return self._stream(generation, lambda delta: [delta.text] if delta.text else [])

    def events(
        self, prompt: Prompt, **settings: Unpack[Settings]
    ) -> Generator[Event, None, Result]:
        """As `stream`, but yields a chat's `Reasoning` as well as its `Content`."""
        return self._stream(self._begin(prompt, settings), lambda delta: delta.events)

    def generate_many(
        self, prompts: Iterable[Prompt], **settings: Unpack[Settings]
    ) -> list[Result]:
        """Gives what `generate` would for each prompt, sharing the passes over the weights."""
        self._loop.check_open()
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("generate_many takes a list of prompts. For one, use generate.")
        generations = [self._begin(prompt, settings) for prompt in prompts]
        with closing(self._deltas(generations)) as deltas:
            for _ in deltas:
                pass
        return [generation.result() for generation in generations]

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary]: row i scores the token that would follow `tokens[: i + 1]`."""
        self._loop.check_open()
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
        self._loop.check_open()
        return self._prompter.tokenizer.encode(text, special=True)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of the tokens. Control tokens have none."""
        self._loop.check_open()
        ids, tokenizer = self._prompter.ids(tokens), self._prompter.tokenizer
        # SentencePiece puts a space before a whole text, but a continuation's is real.
        whole = not tokenizer.adds_bos or ids[:1] == [tokenizer.bos]
        return tokenizer.decode(ids, strip_space=whole)

    def close(self) -> None:
        """Frees the model's memory."""
        self._loop.close()

    def __enter__(self) -> Self:
        self._loop.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, prompt: Prompt, settings: Settings) -> Generation:
        self._loop.check_open()
        return self._engine.check(Generation(self._prompter, self._loop.context, prompt, settings))

    def _deltas(self, generations: list[Generation]) -> Generator[Delta, None, None]:
        prefill = PrefillProgress(generations, self._progress)
        with closing(self._engine.run(generations)) as steps:
            for deltas in steps:
                prefill.note(deltas)
                yield from deltas

    def _stream(
        self, generation: Generation, parts: Callable[[Delta], Iterable[T]]
    ) -> Generator[T, None, Result]:
        with closing(self._deltas([generation])) as deltas:
            for delta in deltas:
                yield from parts(delta)
        return generation.result()
