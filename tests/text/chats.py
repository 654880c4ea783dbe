"""Chats for the published templates. The script that records `transformers` reads them too."""

import hashlib
from datetime import datetime


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def _tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": f"Gives the {name} <météo>", "parameters": schema}
    return {"type": "function", "function": function}


def _call(number, name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def _answer(number, content):
    return {"role": "tool", "tool_call_id": f"call{number:05}", "content": content}


SYSTEM = {"role": "system", "content": "Be brief.\nSay 'sí' & \"no\"."}
TURNS = [user("  Hello 🦙\n"), assistant("안녕 <b>\n"), user("{{ 1 }} \\ And?")]
TOOLS = [
    _tool(
        "weather",
        city={"type": "string", "description": "Such as 東京"},
        unit={"type": "string", "enum": ["°C", "°F"], "default": "°C", "description": "Unit"},
        days={"type": "array", "items": {"type": "integer"}, "description": "From today"},
    ),
    _tool("time"),
]
FIRST, SECOND = _call(1, "weather", city="Zürich", days=[1, 2]), _call(2, "time")
CALLED = [SYSTEM, user("Is it cold?"), assistant("", tool_calls=[FIRST]), _answer(1, '{"t": "3°"}')]
THOUGHT = assistant("Yes", reasoning_content="Hmm", thinking="Hmm")
BOTH = assistant("Let me see.", tool_calls=[FIRST, SECOND])

CHATS = {
    "one turn": ([user("Hello")], {}),
    "empty turn": ([user("")], {}),
    "system": ([SYSTEM, *TURNS], {}),
    "no system": (TURNS, {}),
    "finished": ([SYSTEM, *TURNS[:2]], {"add_generation_prompt": False}),
    "roles that do not alternate": ([user("A"), user("B")], {}),
    "a late system": ([*TURNS[:2], SYSTEM, user("B")], {}),
    "thinking off": ([SYSTEM, *TURNS], {"enable_thinking": False}),
    "more thinking": (TURNS, {"thinking": True, "reasoning_effort": "high"}),
    "thought in the text": ([user("A"), assistant("<think>\nHmm\n</think>\n\nYes"), user("B")], {}),
    "thought apart": ([user("A"), THOUGHT], {"add_generation_prompt": False}),
    "documents": (TURNS, {"documents": [{"doc_id": 1, "title": "Été", "text": "Hot"}]}),
    "tools": (TURNS, {"tools": TOOLS}),
    "a call": (CALLED, {"tools": TOOLS}),
    "after a call": ([*CALLED, assistant("Rather."), user("Thanks")], {"tools": TOOLS}),
    "two calls": ([user("A"), BOTH, _answer(1, "3°"), _answer(2, "noon")], {"tools": TOOLS}),
}


class OneDay(datetime):
    @classmethod
    def now(cls):
        return cls(2025, 3, 4)


def outcomes(render):
    """For each chat, a digest of `render(messages, **variables)`, or None where that gives None."""
    found = {}
    for name, (messages, variables) in CHATS.items():
        text = render(messages, **{"add_generation_prompt": True} | variables)
        found[name] = text and hashlib.sha256(text.encode()).hexdigest()[:12]
    return found
