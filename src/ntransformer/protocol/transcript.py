"""Gathers a dialect's blocks and items into the messages and tools of the one chat request."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ntransformer.protocol.bodies import Json
from ntransformer.text.messages import REASONING

_BILLING = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give full and detailed answers."}
_PACKED = "nt1."


class Transcript:
    def __init__(self) -> None:
        self._turns: list[Json] = []
        """The assistant's texts are lists, since joining each piece as it comes is quadratic."""
        self.tools: dict[str, Json] = {}
        self.unlisted: set[str] = set()

    def messages(self) -> list[Json]:
        def joined(turn: Json) -> Json:
            keys = (key for key in ("content", REASONING) if isinstance(turn.get(key), list))
            return turn | {key: "\n".join(filter(None, turn[key])) for key in keys}

        return list(map(joined, self._turns))

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._add("content", text)
        else:
            self._turns.append({"role": role, "content": text})

    def think(self, text: str) -> None:
        if text:
            self._add(REASONING, text)

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._reply().setdefault("tool_calls", []).append(call)

    def result(self, id: str, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": id, "content": text})

    def offer(self, tool: Json) -> None:
        self.tools[tool["function"]["name"]] = tool

    def load(self, tools: Iterable[Json]) -> str:
        """Offers tools in mid-chat, and returns the text that tells of them there.

        Templates list tools at the start, where a new one would cost the whole prefix.
        """
        lines = []
        for tool in tools:
            if (name := tool["function"]["name"]) not in self.tools:
                self.unlisted.add(name)
                self.offer(tool)
            lines.append(json.dumps(tool["function"], ensure_ascii=False))
        return "\n".join(["These tools can now be called:", *lines]) if lines else ""

    def _reply(self) -> Json:
        """All that the assistant says between two others' turns is one message."""
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self._turns.append({"role": "assistant", "content": None})
        return self._turns[-1]

    def _add(self, key: str, text: str) -> None:
        reply = self._reply()
        reply[key] = reply.get(key) or []
        reply[key].append(text)


def function(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    """A tool as Chat Completions has it, so that a prompt is the same in every dialect."""
    fields: Json = {"name": name, "description": description or ""}
    if parameters is not None:
        fields["parameters"] = parameters
    return {"type": "function", "function": fields | ({"strict": True} if strict else {})}


def without_noise(messages: Sequence[Any]) -> list[Any]:
    """Claude Code opens its system prompt with a line for billing, which differs by request."""
    match messages:
        case [{"role": "system" | "developer", "content": content} as first, *rest]:
            pass
        case _:
            return list(messages)
    match content:
        case str() if _BILLING.match(content):
            content = _BILLING.sub("", content)
        case [{"text": str(text)} as part, *others] if _BILLING.match(text):
            text = _BILLING.sub("", text)
            content = [{**part, "text": text}, *others] if text else others
        case _:
            return list(messages)
    return [{**first, "content": content}, *rest] if content else rest


def with_verbosity(messages: list[Any], verbosity: str) -> list[Any]:
    """No open model has a setting for it, so the system prompt asks."""
    if verbosity not in _VERBOSITY or not messages:
        return messages
    roles = (each.get("role") if isinstance(each, dict) else None for each in messages)
    turns = (at for at, role in enumerate(roles) if role not in ("system", "developer"))
    at = next(turns, len(messages))
    return [*messages[:at], {"role": "system", "content": _VERBOSITY[verbosity]}, *messages[at:]]


def pack(reasoning: str) -> str:
    """For the fields that clients hand back unread. It is an encoding, and keeps no secret."""
    return _PACKED + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unpack(packed: str) -> str:
    """What another server made cannot be read, and counts as no reasoning."""
    try:
        mine = packed.startswith(_PACKED)
        return base64.b64decode(packed.removeprefix(_PACKED)).decode() if mine else ""
    except ValueError:
        return ""
