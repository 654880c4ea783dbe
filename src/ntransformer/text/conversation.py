"""What a prompt is made from, and what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Ending = Literal["reply", "continue", "closed"]
"""Whether a reply is begun, the last message is left open as a prefill, or neither."""
Stage = Literal["open", "thinking", "answer"]
"""Where a reply starts: free to begin a thought, inside one, or past it and the answer's header."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """Messages and tools in the form of Chat Completions, as the client gave them."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    thinking: bool | None = None
    effort: str | None = None
    ending: Ending = "reply"
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template. They win over `thinking` and `effort`."""


class ChatPrompt(NamedTuple):
    tokens: list[int]
    stage: Stage
