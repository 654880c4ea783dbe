"""Earlier tool calls, paired with their results."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count

from ntransformer.text.messages import Message

_SHORT_ID = re.compile(r"(?:.*_)?([A-Za-z0-9]{9})")


def link_results(chat: list[Message]) -> None:
    """Gives each call an id, and each result the id and the name of its call."""
    numbers = count(1)
    names: dict[str, str] = {}
    unanswered: dict[str, None] = {}
    for message in chat:
        if message["role"] == "assistant":
            calls = message.get("tool_calls", ())
            for call in calls:
                call["id"] = call["id"] or f"call{next(numbers):05}"
                names[call["id"]] = call["function"]["name"]
            unanswered = dict.fromkeys(call["id"] for call in reversed(calls))
        elif message["role"] == "tool":
            id = str(message.get("tool_call_id", ""))
            id = id or (unanswered.popitem()[0] if unanswered else f"call{next(numbers):05}")
            unanswered.pop(id, None)
            message["tool_call_id"] = id
            if id in names:
                message.setdefault("name", names[id])


def shorten_ids(chat: list[Message]) -> None:
    """To nine letters and digits. An id depends on no later turn, so the prefix stays the same."""
    short: dict[str, str] = {}
    taken: set[str] = set()

    def shorten(id: str) -> str:
        if id not in short:
            short[id] = next(each for each in _short_forms(id) if each not in taken)
            taken.add(short[id])
        return short[id]

    for message in chat:
        for call in message.get("tool_calls", ()):
            call["id"] = shorten(call["id"])
        if message["role"] == "tool":
            message["tool_call_id"] = shorten(message["tool_call_id"])


def _short_forms(id: str) -> Iterator[str]:
    if own := _SHORT_ID.fullmatch(id):
        yield own[1]
    for attempt in count():
        yield hashlib.sha256(f"{attempt} {id}".encode()).hexdigest()[:9]


def in_order_of_calls(chat: list[Message], *, one_a_turn: bool) -> list[Message]:
    """Results follow in the order of their calls. With `one_a_turn`, each follows its own."""
    turns: list[Message] = []
    rest = deque(chat)
    while rest:
        message = rest.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results: dict[str, deque[Message]] = defaultdict(deque)
        while rest and rest[0]["role"] == "tool":
            results[rest[0]["tool_call_id"]].append(rest[0])
            rest.popleft()
        if not one_a_turn:
            turns.append(message)
        ids = {call["id"] for call in calls}
        strays = deque(each for id in results if id not in ids for each in results[id])
        for call in calls:
            if one_a_turn:
                turns.append(message | {"tool_calls": [call]})
                message = {"role": "assistant", "content": ""}
            if waiting := results[call["id"]] or strays:
                turns.append(waiting.popleft())
        turns += [*(each for id in results if id in ids for each in results[id]), *strays]
    return turns
