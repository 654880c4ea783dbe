"""The items of a response's output, and the events that tell of each as it grows."""

import json
import secrets
from abc import ABC, abstractmethod
from contextlib import suppress

from ntransformer.protocol.bodies import Json
from ntransformer.protocol.responses.tools import SEARCH, Offer
from ntransformer.protocol.transcript import pack


class Item(ABC):
    def __init__(self, index: int, prefix: str) -> None:
        self._index, self._id = index, f"{prefix}_{secrets.token_hex(12)}"
        self._pieces: list[str] = []
        self.whole: Json = {}
        """Once it is closed."""

    def open(self) -> list[Json]:
        return [self._news("added", self._item(None), "in_progress"), *self._opening()]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return self._deltas(text)

    def close(self, *, finished: bool) -> list[Json]:
        text = "".join(self._pieces)
        done = self._news("done", self._item(text), "completed" if finished else "incomplete")
        self.whole = done["item"]
        return [*self._closing(text), done]

    @abstractmethod
    def _item(self, text: str | None) -> Json:
        """With no text, as it is announced."""

    def _opening(self) -> list[Json]:
        return []

    def _deltas(self, text: str) -> list[Json]:
        return []

    def _closing(self, text: str) -> list[Json]:
        return []

    def _news(self, kind: str, item: Json, status: str) -> Json:
        item = {"id": self._id, **item, "status": status}
        return {"type": f"response.output_item.{kind}", "output_index": self._index, "item": item}

    def _event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}


class Text(Item):
    def __init__(self, index: int) -> None:
        super().__init__(index, "msg")
        self.scores: list[Json] = []
        self._told = 0

    def _part(self, text: str) -> Json:
        scores = self.scores if text else []
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}

    def _item(self, text: str | None) -> Json:
        content = [] if text is None else [self._part(text)]
        return {"type": "message", "role": "assistant", "content": content}

    def _opening(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=self._part(""))]

    def _deltas(self, text: str) -> list[Json]:
        scores, self._told = self.scores[self._told :], len(self.scores)
        return [self._event("output_text.delta", content_index=0, delta=text, logprobs=scores)]

    def _closing(self, text: str) -> list[Json]:
        return [
            self._event("output_text.done", content_index=0, text=text, logprobs=self.scores),
            self._event("content_part.done", content_index=0, part=self._part(text)),
        ]


class Thought(Item):
    """Many clients show only a summary, so the reasoning also serves as its own."""

    def __init__(self, index: int, *, summarized: bool, packed: bool) -> None:
        super().__init__(index, "rs")
        self._summarized, self._packed = summarized, packed

    def _item(self, text: str | None) -> Json:
        item: Json = {"type": "reasoning", "summary": [], "content": []}
        if text is not None:
            item["content"] = [{"type": "reasoning_text", "text": text}]
            item["summary"] = [{"type": "summary_text", "text": text}] * self._summarized
            item["encrypted_content"] = pack(text) if self._packed else None
        return item

    def _opening(self) -> list[Json]:
        return self._parts("added", "")

    def _deltas(self, text: str) -> list[Json]:
        return self._texts("delta", delta=text)

    def _closing(self, text: str) -> list[Json]:
        return [*self._texts("done", text=text), *self._parts("done", text)]

    def _parts(self, kind: str, text: str) -> list[Json]:
        part = {"type": "reasoning_text", "text": text}
        events = [self._event(f"content_part.{kind}", content_index=0, part=part)]
        if self._summarized:
            part = {"type": "summary_text", "text": text}
            events.append(self._event(f"reasoning_summary_part.{kind}", summary_index=0, part=part))
        return events

    def _texts(self, kind: str, **fields: str) -> list[Json]:
        events = [self._event(f"reasoning_text.{kind}", content_index=0, **fields)]
        if self._summarized:
            events.append(self._event(f"reasoning_summary_text.{kind}", summary_index=0, **fields))
        return events


class Call(Item):
    def __init__(self, index: int, id: str, offer: Offer) -> None:
        super().__init__(index, "fc")
        self._head = {"call_id": f"call_{id}", "name": offer.name}
        if offer.namespace:
            self._head["namespace"] = offer.namespace

    def _item(self, text: str | None) -> Json:
        return {"type": "function_call", **self._head, "arguments": text or ""}

    def _deltas(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def _closing(self, text: str) -> list[Json]:
        name = self._head["name"]
        return [self._event("function_call_arguments.done", name=name, arguments=text)]


class CustomCall(Call):
    """Its input is one of the arguments, so it is known only at their end."""

    def _item(self, text: str | None) -> Json:
        return {"type": "custom_tool_call", **self._head, "input": _input(text or "")}

    def _deltas(self, text: str) -> list[Json]:
        """Empty, to show that the stream lives."""
        return [self._event("custom_tool_call_input.delta", delta="")]

    def _closing(self, text: str) -> list[Json]:
        return [
            self._event("custom_tool_call_input.delta", delta=_input(text)),
            self._event("custom_tool_call_input.done", input=_input(text)),
        ]


class SearchCall(Item):
    def __init__(self, index: int, id: str) -> None:
        super().__init__(index, "tsc")
        self._head = {"type": "tool_search_call", "call_id": f"call_{id}", "execution": "client"}

    def _item(self, text: str | None) -> Json:
        return {**self._head, "arguments": _arguments(text or "")}


def call(index: int, id: str, offer: Offer) -> Item:
    if offer.kind == SEARCH:
        return SearchCall(index, id)
    return (CustomCall if offer.kind == "custom" else Call)(index, id, offer)


def _arguments(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        return dict(json.loads(text))
    return {}


def _input(arguments: str) -> str:
    match _arguments(arguments):
        case {"input": str(text)}:
            return text
    return arguments
