"""Tools and calls that a model's template would drop or refuse are spelt out in the messages."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ntransformer.text.messages import Message, check_messages
from ntransformer.text.reply_forms import HERMES, Form, form_of

_INSTRUCTIONS = """You can call these functions:
{tools}
To call one, write its name and arguments like this:
<tool_call>
{{"name": "the function", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def for_template(
    source: str, messages: object, tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    """The messages, changed only as far as this template needs."""
    chat = check_messages(messages)
    if not re.search(r"\btools\b" if tools else "tool", source):
        return _spell_out(chat, tools)
    if "tool_calls" not in source:
        return [_with_calls_as_text(message, form_of(source)) for message in chat]
    return _one_call_a_turn(chat) if "tool_calls[0]" in source else chat


def _one_call_a_turn(chat: list[Message]) -> list[Message]:
    """Each call is followed by its result: the one with its id, or else the next."""
    turns: list[Message] = []
    rest = deque(chat)
    while rest:
        message, results = rest.popleft(), []
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        while rest and rest[0]["role"] in ("tool", "ipython"):
            results.append(rest.popleft())
        for call in calls:
            turns.append(message | {"tool_calls": [call]})
            message = {"role": message["role"], "content": None}
            if results:
                ids = [result.get("tool_call_id") for result in results]
                turns.append(results.pop(ids.index(call.get("id")) if call.get("id") in ids else 0))
        turns += results
    return turns


def _spell_out(chat: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    spelt: list[Message] = []
    for before, message in zip([None, *chat], chat, strict=False):
        if message["role"] != "tool":
            spelt.append(_with_calls_as_text(message, HERMES))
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


def _with_calls_as_text(message: Message, form: Form) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (call.get("function", call) for call in message["tool_calls"])
    before, after = form.forced
    calls = (before.replace("NAME", f["name"]) + _json(f["arguments"]) + after for f in functions)
    content = "\n".join(filter(None, [message["content"], *calls]))
    return {"role": message["role"], "content": content}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
