"""What a reader tells of a reply while it arrives, and what that adds up to."""

import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Until the call's end, nothing is told but its arguments. Calls count from 0."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next piece of a JSON object."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    index: int
    finished: bool = True


Event = Reasoning | Content | CallStart | Arguments | CallEnd


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A function that the model wants called."""

    id: str
    name: str
    arguments: str
    """A JSON object, as text."""
    finished: bool = True
    """False if the model broke off, or was cut off. The arguments are then not valid JSON."""


def gather(events: Iterable[Event]) -> tuple[str, str, list[ToolCall]]:
    """The reasoning, the content and the calls."""
    reasoning, content, calls = [], [], []
    arguments: list[str] = []
    for event in events:
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Content(text):
                content.append(text)
            case CallStart():
                start, arguments = event, []
            case Arguments(_, text):
                arguments.append(text)
            case CallEnd(_, finished):
                text = "".join(arguments)
                calls.append(
                    ToolCall(id=start.id, name=start.name, arguments=text, finished=finished)
                )
    return "".join(reasoning), "".join(content), calls


def call_id() -> str:
    """Mistral's templates accept only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
