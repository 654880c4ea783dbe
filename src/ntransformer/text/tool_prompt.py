"""Tools for a model whose template knows none: they are spelt out in the messages."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ntransformer.text.messages import Message, check_messages

_INSTRUCTIONS = """You can call these functions:
{tools}
To call one, write its name and arguments like this:
<tool_call>
{{"name": "the function", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def for_template(
    source: str, messages: object, tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    """The messages, changed only if this template would pass over their tools in silence."""
    chat = check_messages(messages)
    knows_tools = re.search(r"\btools\b" if tools else "tool", source)
    return chat if knows_tools else _spell_out(chat, tools)


def _spell_out(chat: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    spelt: list[Message] = []
    for before, message in zip([None, *chat], chat, strict=False):
        if message["role"] != "tool":
            spelt.append(_with_calls_as_text(message))
            continue
        result = f"<tool_response>\n{message['content'] or ''}\n</tool_response>"
        # Many templates insist that the roles alternate.
        if before and before["role"] == "tool":
            result = f"{spelt.pop()['content']}\n{result}"
        spelt.append({"role": "user", "content": result})
    if not tools:
        return spelt
    text = _INSTRUCTIONS.format(
        tools="\n".join(_json(tool.get("function", tool)) for tool in tools)
    )
    if spelt[0]["role"] in ("system", "developer"):
        text = f"{spelt.pop(0)['content'] or ''}\n\n{text}"
    return [{"role": "system", "content": text}, *spelt]


def _with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (call.get("function", call) for call in message["tool_calls"])
    calls = (_json({"name": each["name"], "arguments": each["arguments"]}) for each in functions)
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
