"""Chat messages and tools, checked and brought to one form."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from ntransformer.errors import InputError

Message = dict[str, Any]
Tool = dict[str, Any]

# A closed set, since templates build control tokens from it: '<|' + role + '|>'.
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
SYSTEM_ROLES = ("system", "developer")
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")

MOST_CALLS = 20_000
_MOST_BRACKETS = 250_000
"""Arguments with more stay text: no other thread runs while they are parsed."""


def check_messages(messages: object) -> list[Message]:
    """Copies in which `content` is a string, results have the role "tool", and reasoning one key.

    A call's `arguments` are an object, or else the text that holds none.
    """
    if not _is_list(messages) or not messages:
        raise InputError(
            'messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}].'
        )
    lists = (each.get("tool_calls") for each in messages if isinstance(each, Mapping))
    if sum(map(len, filter(_is_list, lists))) > MOST_CALLS:
        raise InputError(f"A chat may hold {MOST_CALLS:,} tool calls at most. Send fewer.")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def texts_in_every_prompt(chat: list[Message], tools: list[Tool]) -> Iterator[str]:
    """Whatever the template. Of the assistant's own text, it may drop the thoughts."""
    for message in chat:
        if message["role"] != "assistant":
            yield message["content"].strip()
        for call in message.get("tool_calls", ()):
            given = call["function"]["arguments"]
            for value in [given] if isinstance(given, str) else given.values():
                yield value if isinstance(value, str) else str(value)
    yield from (str(tool["function"]["description"]) for tool in tools)


def check_tools(tools: object) -> list[Tool]:
    """Copies with the fields that templates count on and the APIs let a client leave out."""
    if not _is_list(tools) or not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError("tools must be a list of objects, each the JSON schema of a function.")
    return [_tool(tool, f"tools[{i}]") for i, tool in enumerate(tools)]


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _tool(tool: Mapping[str, Any], where: str) -> Tool:
    if "function" not in tool:
        tool = {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    function = dict(_named(tool["function"], f"{where}.function"))
    function["description"] = function.get("description") or ""
    if function.get("parameters") is None:
        function["parameters"] = {"type": "object", "properties": {}, "additionalProperties": False}
    return {**tool, "type": "function", "function": function}


def _message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must be an object with a role and content.")
    # Clients send null for fields that they do not use, while templates test for presence.
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in ROLES:
        found = f"the role {message['role']!r:.40}" if "role" in message else "no role"
        raise InputError(f"{where} has {found}. Use one of: {', '.join(ROLES)}.")
    if message["role"] in ("function", "ipython"):
        message["role"] = "tool"
    if "content" not in given and message["role"] not in ("assistant", "tool"):
        raise InputError(f"{where} has no content. Give it as a string.")
    if message.get("images"):
        raise InputError(f"{where} has images. Only text is supported.")

    thoughts = [message.pop(key) for key in REASONING_KEYS if key in message]
    thoughts = [thought for thought in thoughts if isinstance(thought, str) and thought][:1]
    content = message.get("content") or message.pop("refusal", None) or message.get("content", "")
    if message["role"] == "assistant" and _is_list(content):
        thoughts += [part["thinking"] for part in content if _is_thought(part)]
        content = [part for part in content if not _is_thought(part)]
    message["content"] = _content(content, f"{where}.content")
    if thoughts and message["role"] == "assistant":
        message[REASONING] = "\n".join(thoughts)

    calls = message.pop("tool_calls", [])
    if not _is_list(calls):
        raise InputError(f"{where}.tool_calls must be a list.")
    calls = [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    if "function_call" in message:
        calls.append(_call(message.pop("function_call"), f"{where}.function_call"))
    if calls and message["role"] != "assistant":
        raise InputError(f"{where} has tool_calls. Only the assistant's messages can.")
    return message | {"tool_calls": calls} if calls else message


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("thinking"), str)


def _content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not _is_list(content):
        raise InputError(
            f"{where} must be a string or a list of text parts, not {type(content).__name__}."
        )
    return "\n".join(_part(part, f"{where}[{i}]") for i, part in enumerate(content))


def _part(part: object, where: str) -> str:
    if isinstance(part, Mapping):
        if isinstance(text := part.get("text", part.get("refusal")), str):
            return text
        if part.get("type", "text") != "text":
            raise InputError(f"{where} has the type {part['type']!r:.40}. Only text is supported.")
    elif isinstance(part, str):
        return part
    raise InputError(f'{where} must be of the form {{"type": "text", "text": "..."}}.')


def _call(call: object, where: str) -> Message:
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        function = _named(call["function"], f"{where}.function")
    else:
        call = function = _named(call, where)
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": _arguments(function, where)},
    }


def _named(function: object, where: str) -> Mapping[str, Any]:
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{where} must be an object with the name of a function.")
    return function


def _arguments(function: Mapping[str, Any], where: str) -> Mapping[str, Any] | str:
    """A model can write broken arguments, and its client then sends them with every request."""
    given = function.get("arguments") or {}
    if isinstance(given, Mapping):
        return given
    if not isinstance(given, str):
        raise InputError(f"{where} has arguments that are neither an object nor a string.")
    if given.count("[") + given.count("{") > _MOST_BRACKETS:
        return given
    try:
        value = json.loads(given, strict=False)
        as_json(value).encode()  # An escape can spell half a surrogate pair.
    except (ValueError, RecursionError):
        return given
    return value if isinstance(value, dict) else given
