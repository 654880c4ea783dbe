"""From a prompt and its settings to text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from ntransformer.decoding import sequence as decoding
from ntransformer.decoding.logits_processors import LogitsProcessor
from ntransformer.decoding.sampling import Sampling
from ntransformer.decoding.sequence import FinishReason, Request, Stats, Update
from ntransformer.engine.chat import Chat, ChatRequest, prepare
from ntransformer.engine.logprobs import Logprob, score
from ntransformer.engine.prompts import Prompt, Prompter, is_chat
from ntransformer.engine.result import Result
from ntransformer.progress import Progress
from ntransformer.text.replies.events import Content, Event, gather
from ntransformer.text.replies.reader import Reader
from ntransformer.text.stream import TextStream

MAX_TOKENS = 256
"""For a raw completion, which unlike a turn of chat has no natural end."""


class Settings(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    seed: int
    stop: str | Sequence[str] | None
    ignore_eos: bool
    save_prompt: bool


def read_sampling(settings: Settings, defaults: Mapping[str, Any] | None = None) -> Sampling:
    given: dict[str, Any] = {k: v for k, v in settings.items() if k in Sampling.__annotations__}
    return Sampling(**{**(defaults or {}), **given})


def token_limit(prompt: Prompt | Chat, settings: Settings) -> int | None:
    chat = isinstance(prompt, Chat) or is_chat(prompt)
    return settings.get("max_tokens", None if chat else MAX_TOKENS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Extras:
    """What a request may ask for beyond the settings."""

    choice: int = 0
    processors: tuple[LogitsProcessor, ...] = ()
    logprobs: int | None = None
    """Scores each new token, and so many of the likeliest in its place."""
    score_prompt: bool = False


PLAIN = Extras()


class Delta(NamedTuple):
    """What one step adds to a generation."""

    generation: "Generation"
    text: str
    """Of a chat, only the content."""
    scores: list[Logprob]
    """Of the tokens that begin in the text."""
    tokens: int
    """How many were drawn, whether their text is settled or not."""
    finish_reason: FinishReason | None
    events: Sequence[Event] = ()
    """All that is new, in order: reasoning, content and the parts of calls."""

    @property
    def past_prompt(self) -> bool:
        return bool(self.tokens or self.finish_reason)


class Generation:
    """One answer in the making. Whatever is wrong with its prompt or settings is raised here."""

    def __init__(
        self,
        prompter: Prompter,
        context: int,
        prompt: Prompt | Chat,
        settings: Settings,
        extras: Extras = PLAIN,
    ) -> None:
        tokenizer, sampling = prompter.tokenizer, read_sampling(settings, prompter.sampling)
        if is_chat(prompt):
            prompt = prepare(prompter, ChatRequest(messages=prompt), context, trim=True)
        chat = prompt if isinstance(prompt, Chat) else None
        tokens = prompt.tokens if isinstance(prompt, Chat) else prompter.encode(prompt, context)
        # Only an end token can follow the end of a grammar.
        endless = settings.get("ignore_eos") and not (chat and chat.bound)
        first_scored = 0 if extras.score_prompt else len(tokens) - 1
        request = Request(
            sampling=sampling,
            prompt=tokens,
            max_tokens=token_limit(prompt, settings),
            end_tokens=frozenset() if endless else tokenizer.end_tokens,
            choice=extras.choice,
            processors=(*extras.processors, *(chat.processors() if chat else ())),
            logits_from=None if extras.logprobs is None else first_scored,
        )
        self.sequence = decoding.Sequence(request, context)
        self.save_prompt = bool(settings.get("save_prompt"))
        self.prompt_scores: list[Logprob] = []
        """Of the prompt's tokens from the second on."""
        self.end_score: Logprob | None = None
        stop = settings.get("stop") or ()
        self._reader = chat.reader(stop) if chat else Reader(TextStream(tokenizer, stop))
        self._best = extras.logprobs or 0
        self._next_scored = first_scored + 1
        self._unsettled: list[Logprob] = []
        self._events: list[Event] = []
        self._tokens: list[int] = []
        self._result: Result | None = None

    def result(self) -> Result:
        if self.sequence.error is not None:
            raise self.sequence.error
        assert self._result is not None, "the generation has not run"
        return self._result

    def absorb(self, update: Update) -> Delta:
        if self._result is not None:
            return Delta(self, "", [], 0, None)
        reader, stream = self._reader, self._reader.stream
        reason, before = update.finish_reason, len(self._tokens)
        events: list[Event] = []
        rows = iter(() if update.logits is None else self._score_prompt(update.logits))
        for token in update.tokens:
            if (row := next(rows, None)) is not None:
                self._unsettled.append(score(row, token, self._best, stream.length))
            self._tokens.append(token)
            events += reader.push(token)
            if reader.done:
                break
        else:
            if (row := next(rows, None)) is not None and self.sequence.end_token is not None:
                self.end_score = score(row, self.sequence.end_token, self._best, stream.length)
        if reason or reader.done:
            events += reader.end(cut=reason == "length")
            reason = "stop" if reader.done else reason
        self._events += events
        if reason:
            self._finish(reason)
        # The tokens of a stop string must not leak through their scores.
        whole = reason is not None and not stream.stopped
        scores = [each for each in self._unsettled if whole or each.offset < stream.settled]
        del self._unsettled[: len(scores)]
        text = "".join(event.text for event in events if isinstance(event, Content))
        return Delta(self, text, scores, len(self._tokens) - before, reason, events)

    def _finish(self, reason: FinishReason) -> None:
        self.sequence.cancel()
        reasoning, content, calls = gather(self._events)
        self._result = Result(
            text=content,
            tokens=self._tokens,
            finish_reason=reason,
            stats=self._stats(),
            reasoning=reasoning,
            tool_calls=calls,
            reasoning_tokens=self._reader.reasoning_tokens,
            stop_string=self._reader.stream.stop,
        )

    def _stats(self) -> Stats:
        """Guesses that were accepted beyond a stop string do not count."""
        stats = self.sequence.stats
        if not self._reader.done:
            return replace(stats)
        tokens = max(0, len(self._tokens) - 1)
        accepted = max(0, tokens - stats.decode_passes)
        return replace(stats, decode_tokens=tokens, accepted_tokens=accepted)

    def _score_prompt(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the rows that are left, which are those of new tokens."""
        tokens = self.sequence.request.prompt[self._next_scored :][: len(rows)]
        self.prompt_scores += map(score, rows, tokens, repeat(self._best))
        self._next_scored += len(tokens)
        return rows[len(tokens) :]


class PrefillProgress:
    """Reports how much of the prompts has been read. Cached tokens would spoil an estimate."""

    def __init__(self, generations: Iterable[Generation], progress: Progress) -> None:
        self._unread = {each: each.sequence.stats.prompt_tokens for each in generations}
        self._done, self._total = 0, sum(self._unread.values())
        self._progress = progress
        progress("prefill", 0, self._total)

    def note(self, deltas: list[Delta]) -> None:
        if not self._unread:
            return
        for delta in deltas:
            generation, sequence = delta.generation, delta.generation.sequence
            if generation not in self._unread:
                continue
            stats, before = sequence.stats, self._unread.pop(generation)
            if before == stats.prompt_tokens:
                before -= stats.cached_tokens
                self._total -= stats.cached_tokens
            if not delta.past_prompt:
                left = stats.prompt_tokens - sequence.state.computed
                self._unread[generation] = max(1, min(before, left))
            self._done += before - self._unread.get(generation, 0)
        self._progress("prefill", self._done, self._total)
