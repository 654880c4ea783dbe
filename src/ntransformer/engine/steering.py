"""Logits processors that depend on where a reply stands: in its thought, or in a call."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ntransformer.decoding.logits_processors import LogitsProcessor
from ntransformer.text.replies.events import Event, gather
from ntransformer.text.replies.forms import NAME, Form, Shape, Tools
from ntransformer.text.replies.reader import ReplyReader
from ntransformer.text.replies.transcript import Call
from ntransformer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ntransformer.text.schema import Schema

Logits = NDArray[np.float32]


class Follower:
    """Reads a reply as it is drawn. A generation's own reader hears of tokens a step later."""

    def __init__(self, reader: ReplyReader) -> None:
        self._reader = reader
        self._events: list[Event] = []
        self._read = 0

    def after(self, drawn: list[int]) -> ReplyReader:
        for token in drawn[self._read :]:
            self._events += self._reader.push(token)
        self._read = len(drawn)
        return self._reader

    def check(self, schemas: Mapping[str | None, "Schema"], drawn: list[int]) -> None:
        """The calls so far against their tools' schemas, or else the answer against None's."""
        self.after(drawn)
        _, content, calls = gather(self._events)
        for call in calls:
            if call.name in schemas:
                schemas[call.name].check(call.arguments)
        if not calls and None in schemas:
            schemas[None].check(content)


class ThinkingBudget:
    """Closes the thought for the model, in the tokens that it would use itself."""

    def __init__(
        self, follower: Follower, budget: int, tokenizer: Tokenizer, form: Form, tools: Tools
    ) -> None:
        self._follower, self._tokenizer = follower, tokenizer
        thought = form.thought
        closing = thought.pad + thought.closer + form.after_thought
        # Where each message names its channel, the next must not be another thought.
        next_ones = {form.before_answer}
        if form.channels:
            next_ones |= {form.channels.calling.replace(NAME, name) for name in tools}
        self._endings = [_encode(tokenizer, closing + each) for each in next_ones]
        self._most = budget - bool(thought.pad)
        self._start: int | None = None

    def __call__(self, logits: Logits, drawn: list[int]) -> None:
        if allowed := self._allowed(drawn, []):
            kept = logits[allowed]
            logits.fill(-np.inf)
            logits[allowed] = kept if kept.max() > -np.inf else 0

    def preview(self, drawn: list[int], guessed: list[int], tokens: list[int]) -> list[float]:
        allowed = self._allowed(drawn, guessed)
        return [0.0 if token in allowed or not allowed else -np.inf for token in tokens]

    def _allowed(self, drawn: list[int], guessed: list[int]) -> list[int]:
        """Empty if any token is."""
        reader = self._follower.after(drawn)
        if self._start is not None and not self._next(drawn[self._start :]):
            self._start = None
        spent = reader.transcript.thinking and reader.reasoning_tokens >= self._most
        # A character is let finish, which takes three more tokens at most.
        whole = reader.stream.between_characters or reader.reasoning_tokens >= self._most + 3
        if self._start is None and spent and whole:
            self._start = len(drawn)
        return [] if self._start is None else self._next(drawn[self._start :] + guessed)

    def _next(self, done: list[int]) -> list[int]:
        n = len(done)
        return [ending[n] for ending in self._endings if ending[:n] == done and n < len(ending)]


class Primed:
    """A guide for text that began before the drawn tokens from `start` on."""

    def __init__(self, guide: LogitsProcessor, before: list[int], start: int = 0) -> None:
        self._guide, self._before, self._start = guide, before, start

    def __call__(self, logits: Logits, drawn: list[int]) -> None:
        self._guide(logits, self._before + drawn[self._start :])

    def preview(self, drawn: list[int], guessed: list[int], tokens: list[int]) -> list[float]:
        return self._guide.preview(self._before + drawn[self._start :], guessed, tokens)


class StrictCalls:
    """Leaves the model free until it has named a strict tool, and then binds the arguments."""

    def __init__(
        self,
        follower: Follower,
        tokenizer: Tokenizer,
        schemas: Mapping[str | None, "Schema"],
        guide: Callable[[str, Shape], LogitsProcessor],
    ) -> None:
        self._follower, self._tokenizer = follower, tokenizer
        self._schemas, self._make_guide = schemas, guide
        self._call: Call | None = None
        self._guide: Primed | None = None
        self._checked = 0

    def __call__(self, logits: Logits, drawn: list[int]) -> None:
        transcript = self._follower.after(drawn).transcript
        if guide := self._current(drawn):
            guide(logits, drawn)
        elif transcript.calls > self._checked and not transcript.open_call:
            self._checked = transcript.calls
            self._follower.check(self._schemas, drawn)

    def preview(self, drawn: list[int], guessed: list[int], tokens: list[int]) -> list[float]:
        """Guesses may run past the call's end, so none is ruled out."""
        return [0.0] * len(tokens)

    def _current(self, drawn: list[int]) -> Primed | None:
        reader = self._follower.after(drawn)
        if (call := reader.transcript.open_call) is not self._call:
            self._call, self._guide = call, None
            if call and call.bound:
                at, shape = call.bound
                begun = _encode(self._tokenizer, "".join(reader.tape.items[at:]))
                self._guide = Primed(self._make_guide(call.name, shape), begun, len(drawn))
        return self._guide


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, special=True, add_bos=False)
