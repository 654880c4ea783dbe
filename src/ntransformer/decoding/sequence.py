"""A request, its state while it runs, and what its caller hears of it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntransformer.cache.state import SequenceState
from ntransformer.decoding.logits_processors import LogitsProcessor
from ntransformer.decoding.sampling import Sampler, Sampling
from ntransformer.errors import ContextError, Error, InputError
from ntransformer.program.batch import SamplingParams
from ntransformer.program.sampling import draw_token

FinishReason = Literal["stop", "length"]

READ_AHEAD = 4
"""Steps that a sequence may take in other callers' batches while its own caller is away."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompt: list[int]
    max_tokens: int | None = None
    """None goes on until an end token or the end of the context."""
    sampling: Sampling = field(default_factory=Sampling)
    choice: int = 0
    """Tells apart several answers to one prompt and seed."""
    end_tokens: frozenset[int] = frozenset()
    logits_from: int | None = None
    """Asks for the logits that follow each token from this index on."""
    reuse_prefix: bool = True
    processors: tuple[LogitsProcessor, ...] = ()

    def check(self, context: int) -> None:
        limit, length = self.max_tokens, len(self.prompt)
        if limit is not None and not (isinstance(limit, Integral) and limit >= 0):
            raise InputError(f"The number of new tokens must be 0 or more, not {limit!r:.40}.")
        if not length:
            raise InputError("The prompt is empty. Give at least one token.")
        if length > context or (length == context and limit != 0):
            fault = "leaving no room for a reply" if length == context else "which is too few"
            raise ContextError(
                f"The prompt has {length} tokens and the context holds {context}, {fault}. "
                "Shorten the prompt or raise --ctx-size.",
                tokens=length,
                context=context,
            )


@dataclass(slots=True)
class Stats:
    """What one generation cost. Passes shared with other requests count in full for each."""

    prompt_tokens: int
    prompt_seconds: float = 0.0
    """From the prompt's first pass to the first new token."""
    decode_seconds: float = 0.0
    """From the first new token to the last."""
    passes: int = 0
    streamed_bytes: int = 0
    """Weights moved between tiers during those passes."""
    cached_tokens: int = 0
    """Prompt tokens whose state was already there."""
    decode_tokens: int = 0
    """Tokens drawn during `decode_seconds`: all but the first, an end token included."""
    decode_passes: int = 0
    drafted_tokens: int = 0
    """Guesses that a pass verified. Those pruned before it do not count."""
    accepted_tokens: int = 0
    """Guesses that saved a pass: with `decode_passes` they make up `decode_tokens`."""
    draft_seconds: float = 0.0
    """The part of `decode_seconds` spent on making trees."""
    expert_hits: dict[str, int] = field(default_factory=dict)
    """How often a chosen expert lay in "vram", "ram" and "disk". Empty if none is cached."""


class Update(NamedTuple):
    """What one step did for one sequence."""

    sequence: "Sequence"
    tokens: tuple[int, ...] = ()
    """Newly drawn. An end token is left out."""
    logits: NDArray[np.float32] | None = None
    """The next rows of those that the request asked for."""
    finish_reason: FinishReason | None = None


class Sequence:
    def __init__(self, request: Request, context: int) -> None:
        request.check(context)
        length = len(request.prompt)
        self.request = request
        self.sampler = Sampler(request.sampling, request.choice)
        self.tokens = list(request.prompt)
        self.state = SequenceState(self.tokens, request.reuse_prefix)
        self.max_length = (
            context if request.max_tokens is None else min(context, length + request.max_tokens)
        )
        self.needs_logits = request.logits_from is not None or bool(request.processors)
        self.wanted = length - 1 if request.logits_from is None else request.logits_from
        """The first token whose output is still to come."""
        self._delivered = length, self.wanted
        self.owner: Hashable = None
        """Whom it is for: a step is shared equally among owners. By default, its caller."""
        self.reached = 0
        """How far it had been computed when it last gave up its state."""
        self.allowance = READ_AHEAD
        self.finished = False
        self.cancelled = False
        self.end_token: int | None = None
        self.error: Error | None = None
        """What ended this sequence alone."""
        self.inbox: list[Update] = []
        self.stats = Stats(length)
        self._clock = 0.0

    def cancel(self) -> None:
        """Safe in any thread or finalizer: the scheduler frees its state when next it runs."""
        self.cancelled = True

    def pause(self) -> None:
        self.allowance = 0

    def resume(self) -> None:
        self.allowance = READ_AHEAD

    @property
    def is_decoding(self) -> bool:
        return self.state.computed + 1 == len(self.tokens) > self.stats.prompt_tokens

    def accept(self, token: int, draw: SamplingParams, rows: NDArray[np.float32] | None) -> Update:
        """Takes the token drawn after the last one. If it `needs_logits`, `rows` ends with those.

        The request's processors change them, and the token is then drawn again.
        """
        logits = None if self.request.logits_from is None else rows
        if len(self.tokens) == self.max_length:
            return Update(self, (), logits, "length")
        self.stats.decode_tokens = len(self.tokens) - self.stats.prompt_tokens
        if self.request.processors and rows is not None:
            row, drawn = rows[-1].copy(), self.tokens[self.stats.prompt_tokens :]
            try:
                for process in self.request.processors:
                    process(row, drawn)
            except Error as error:
                self.error = error
                return Update(self, (), logits, "stop")
            token = draw_token(row, draw)
        if token in self.request.end_tokens:
            self.end_token = token
            return Update(self, (), logits, "stop")
        self.tokens.append(token)
        full = len(self.tokens) == self.max_length
        return Update(self, (token,), logits, "length" if full else None)

    def deliver(self, update: Update) -> None:
        self._delivered = len(self.tokens), self.wanted
        self.finished = update.finish_reason is not None
        self.allowance -= 1
        self.inbox.append(update)

    def rewind(self) -> None:
        """Takes back what an interrupted step drew but did not deliver, to be drawn again."""
        length, self.wanted = self._delivered
        del self.tokens[length:]

    def count_pass(
        self, began: float, ended: float, streamed_bytes: int, hits: dict[str, int]
    ) -> None:
        """Comes before the commit. The time between passes counts, since a user waits for it."""
        stats = self.stats
        if not stats.passes:
            self._clock, stats.cached_tokens = began, self.state.computed
        if len(self.tokens) == stats.prompt_tokens:
            stats.prompt_seconds += ended - self._clock
        else:
            stats.decode_seconds += ended - self._clock
            stats.decode_passes += 1
        self._clock = ended
        stats.passes += 1
        stats.streamed_bytes += streamed_bytes
        if hits:
            stats.expert_hits = {tier: stats.expert_hits.get(tier, 0) + hits[tier] for tier in hits}
