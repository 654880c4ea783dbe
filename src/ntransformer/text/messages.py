"""Chat messages, checked and brought to the form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from ntransformer.errors import InputError

Message = dict[str, Any]

# A closed set, since templates build control tokens from it: '<|' + role + '|>'.
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def check_messages(messages: object) -> list[Message]:
    """Copies in which `content` is a string or None, and a tool call's `arguments` an object."""
    if not _is_list(messages) or not messages:
        raise InputError(
            'messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}].'
        )
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def with_arguments_as_text(message: Message) -> Message:
    """The message with each tool call's `arguments` as a JSON string."""
    if "tool_calls" not in message:
        return message

    def convert(call: Message) -> Message:
        if "function" in call:
            return call | {"function": convert(call["function"])}
        return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}

    return message | {"tool_calls": [convert(call) for call in message["tool_calls"]]}


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must be an object with a role and content.")
    # Clients send null for fields that they do not use, while templates test for presence.
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in ROLES:
        found = f"the role {message['role']!r:.40}" if "role" in message else "no role"
        raise InputError(f"{where} has {found}. Use one of: {', '.join(ROLES)}.")
    if "content" not in given and message["role"] != "assistant":
        raise InputError(f"{where} has no content. Give it as a string.")
    message["content"] = _content(message.get("content"), f"{where}.content")

    calls = message.pop("tool_calls", [])
    if not _is_list(calls):
        raise InputError(f"{where}.tool_calls must be a list.")
    if calls:
        message["tool_calls"] = [
            _call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:
        message["reasoning_content"] = reasoning
        message.setdefault("thinking", reasoning)
    return message


def _content(content: Any, where: str) -> str | None:
    if content is None or isinstance(content, str):
        return content
    if not _is_list(content):
        raise InputError(
            f"{where} must be a string or a list of text parts, not {type(content).__name__}."
        )
    return "\n".join(_part(part, f"{where}[{i}]") for i, part in enumerate(content))


def _part(part: object, where: str) -> str:
    if isinstance(part, Mapping):
        if isinstance(text := part.get("text"), str):
            return text
        if part.get("type", "text") != "text":
            raise InputError(f"{where} has the type {part['type']!r:.40}. Only text is supported.")
    elif isinstance(part, str):
        return part
    raise InputError(f'{where} must be of the form {{"type": "text", "text": "..."}}.')


def _call(call: object, where: str) -> Message:
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        function = _function(call["function"], f"{where}.function")
        return {**call, "type": call.get("type", "function"), "function": function}
    return _function(call, where)


def _function(function: object, where: str) -> Message:
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{where} must be an object with the name of a function.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise InputError(f"{where}.arguments must be an object, or a string that holds a JSON one.")
    return {**function, "arguments": arguments}
