"""From a prompt and its settings to text."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from ntransformer.decoding import sequence as decoding
from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sampling import Sampling
from ntransformer.decoding.sequence import FinishReason, Request, Stats, Update
from ntransformer.engine.prompts import Prompt, Prompter, is_chat
from ntransformer.progress import Progress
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """A finished generation."""

    text: str
    """Without the prompt, and cut before the first stop string."""
    tokens: list[int]
    """The new tokens, without an end token."""
    finish_reason: FinishReason
    """Is "stop" for an end token or a stop string, "length" for `max_tokens` or a full context."""
    stats: Stats


def read_sampling(settings: Settings) -> Sampling:
    if unknown := settings.keys() - Settings.__optional_keys__:
        known = ", ".join(Settings.__annotations__)
        raise TypeError(f"Unknown setting {min(unknown)!r}. The settings are: {known}.")
    given: dict[str, Any] = {k: v for k, v in settings.items() if k in Sampling.__annotations__}
    return Sampling(**given)


def token_limit(prompt: Prompt, settings: Settings) -> int | None:
    return settings.get("max_tokens", None if is_chat(prompt) else MAX_TOKENS)


class Generation:
    """One answer in the making. Whatever is wrong with its prompt or settings is raised here."""

    def __init__(
        self, prompter: Prompter, context: int, prompt: Prompt, settings: Settings
    ) -> None:
        chat, tokenizer = is_chat(prompt), prompter.tokenizer
        request = Request(
            sampling=read_sampling(settings),
            prompt=prompter.encode(prompt, context),
            max_tokens=token_limit(prompt, settings),
            end_tokens=frozenset() if settings.get("ignore_eos") else tokenizer.end_tokens,
        )
        self.sequence = decoding.Sequence(request, context)
        self._text = TextStream(tokenizer, settings.get("stop") or (), strip_space=chat)
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._result: Result | None = None

    def result(self) -> Result:
        assert self._result is not None, "the generation has not run"
        return self._result

    def absorb(self, update: Update) -> str:
        """The text that this update settles."""
        if self._result is not None:
            return ""
        text, reason = "", update.finish_reason
        for token in update.tokens:
            self._tokens.append(token)
            text += self._text.push(token)
            if self._text.stopped:
                break
        if reason:
            text += self._text.flush()
        self._pieces.append(text)
        if reason := "stop" if self._text.stopped else reason:
            self.sequence.cancel()
            self._result = Result(
                text="".join(self._pieces),
                tokens=self._tokens,
                finish_reason=reason,
                stats=replace(self.sequence.stats),
            )
        return text


def run(
    loop: Loop, generations: Iterable[Generation], progress: Progress
) -> Generator[str, None, None]:
    """Finishes the generations, yielding their text as it settles."""
    by_sequence = {generation.sequence: generation for generation in generations}
    prefill = _Prefill(list(by_sequence), progress)
    with closing(loop.run(by_sequence)) as steps:
        for updates in steps:
            if prefill.unread:
                prefill.note(updates)
            for update in updates:
                if text := by_sequence[update.sequence].absorb(update):
                    yield text


class _Prefill:
    """Reports how much of the prompts has been read. Cached tokens would spoil an estimate."""

    def __init__(self, sequences: list[decoding.Sequence], progress: Progress) -> None:
        self.unread = {sequence: sequence.stats.prompt_tokens for sequence in sequences}
        self._done, self._total = 0, sum(self.unread.values())
        self._progress = progress
        progress("prefill", 0, self._total)

    def note(self, updates: list[Update]) -> None:
        for sequence, tokens, _, finish_reason in updates:
            if sequence not in self.unread:
                continue
            stats, before = sequence.stats, self.unread.pop(sequence)
            if before == stats.prompt_tokens:
                before -= stats.cached_tokens
                self._total -= stats.cached_tokens
            if not (tokens or finish_reason):
                self.unread[sequence] = max(1, min(before, stats.prompt_tokens - sequence.filled))
            self._done += before - self.unread.get(sequence, 0)
        self._progress("prefill", self._done, self._total)
