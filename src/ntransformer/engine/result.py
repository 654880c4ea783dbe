"""A finished generation, as a caller gets it."""

from dataclasses import dataclass, field
from typing import Any

from ntransformer.decoding.sequence import FinishReason, Stats
from ntransformer.text.messages import REASONING
from ntransformer.text.replies.events import ToolCall


@dataclass(frozen=True, slots=True)
class ScoredToken:
    id: int
    text: str
    """A part of a character is U+FFFD."""
    logprob: float
    """By the model's own logits, before any temperature, filter or grammar."""
    top: list["ScoredToken"] = field(default_factory=list)
    """The likeliest tokens in its place, from the first down."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """A finished generation. A chat takes it among its messages, as the assistant's."""

    text: str
    """Without the prompt, and cut before the first stop string."""
    tokens: list[int]
    """The new tokens, without an end token."""
    finish_reason: FinishReason
    """Is "stop" for an end token or a stop string, "length" for `max_tokens` or a full context."""
    stats: Stats
    reasoning: str = ""
    """What the model thought before it answered a chat. It is no part of `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0
    """How many of `tokens` went into the reasoning."""
    stop_string: str | None = None
    """The stop string that ended the text, if one did."""
    logprobs: list[ScoredToken] = field(default_factory=list)
    """If they were asked for: one for each of `tokens`, but for those of a stop string."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as Chat Completions has it, ready to be saved as JSON."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message[REASONING] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message
