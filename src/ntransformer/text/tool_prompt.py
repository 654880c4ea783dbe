"""Tools, calls and results that a template would drop or refuse, spelt out as text."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ntransformer.text.messages import SYSTEM_ROLES, Message, Tool, as_json
from ntransformer.text.replies.forms import Form

_INSTRUCTIONS = """You can call these functions:
{tools}
To call one, write its name and arguments like this:
{call}"""
_PLAIN_TYPES = ("string", "number", "integer", "boolean", "object")


def with_tools_described(chat: list[Message], tools: list[Tool], form: Form) -> list[Message]:
    text = _INSTRUCTIONS.format(
        tools="\n".join(as_json(tool["function"]) for tool in tools),
        call=form.write([("the_function", {"an_argument": "its value"})]),
    )
    if chat and chat[0]["role"] in SYSTEM_ROLES:
        return [chat[0] | {"content": f"{chat[0]['content']}\n\n{text}"}, *chat[1:]]
    return [{"role": "system", "content": text}, *chat]


def with_calls_as_text(message: Message, form: Form) -> Message:
    if "tool_calls" not in message:
        return message
    rest = dict(message)
    functions = (call["function"] for call in rest.pop("tool_calls"))
    calls = form.write([(function["name"], function["arguments"]) for function in functions])
    return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}


def results_as_user_turn(results: list[Message]) -> Message:
    texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return {"role": "user", "content": "\n".join(texts)}


def simplified(tool: Tool, renders: Callable[[Tool], bool]) -> Tool:
    """The fullest form of a tool that renders. What leaves its schema goes into a description."""
    forms = (tool | {"function": function} for function in _plainer(tool["function"]))
    return next(filter(renders, forms), tool)


def _plainer(function: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield function
    schema = function["parameters"]
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    properties, required = rest.pop("properties", {}), rest.pop("required", [])
    if isinstance(schema, Mapping) and isinstance(properties, Mapping):
        rest.pop("type", None)
        plain = {name: _plain_property(each) for name, each in properties.items()}
        yield function | {
            "description": _described(function["description"], rest),
            "parameters": {"type": "object", "properties": plain, "required": required},
        }
    yield function | {
        "description": _described(function["description"], schema),
        "parameters": {"type": "object", "properties": {}},
    }


def _plain_property(schema: object) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    kind = rest.pop("type") if rest.get("type") in _PLAIN_TYPES else "object"
    return {"type": kind, "description": _described(rest.pop("description", ""), rest)}


def _described(description: object, schema: object) -> str:
    return f"{description or ''} Schema: {as_json(schema)}".lstrip() if schema else str(description)
