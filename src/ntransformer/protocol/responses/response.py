"""A response, whole or as events."""

import secrets
import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from ntransformer.engine.generation import Delta, Generation
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.protocol.responses import items
from ntransformer.protocol.responses.request import ResponsesBody
from ntransformer.protocol.responses.tools import Offer
from ntransformer.protocol.scores import scored
from ntransformer.protocol.shapes import without_nulls
from ntransformer.text.replies.events import Arguments, CallEnd, CallStart, Content, Reasoning
from ntransformer.text.tokenizer import Tokenizer

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "prompt_cache_key": None,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""The request's fields that a response repeats, and their defaults."""

_COMMENTS_FOR_EACH_EVENT = 7


class Response(ResponseBuilder):
    def __init__(
        self,
        model: str,
        body: ResponsesBody,
        given: Mapping[str, Any],
        generation: Generation,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__([generation], stream=body.stream)
        self._generation, self._tokenizer, self._offers = generation, tokenizer, body.offers
        self._summarized = bool(body.reasoning.summary or body.reasoning.generate_summary)
        self._packed = "reasoning.encrypted_content" in body.include
        sampling, given = generation.sequence.request.sampling, without_nulls(given)
        self._begun: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "truncation": "disabled",
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **{key: given.get(key, default) for key, default in _ECHOED.items()},
        }
        self._items: list[items.Item] = []
        self._open: items.Item | None = None
        self._scores: list[Json] = []
        """Of tokens whose text the reader still holds back."""
        self._numbers, self._silences = count(), count(1)
        self._sent_output = False

    def opening(self) -> list[Json]:
        return [_news("created", self._begun), _news("in_progress", self._begun)]

    def encode(self, events: Sequence[Json]) -> bytes:
        self._sent_output |= any("output_index" in event for event in events)
        return super().encode([e | {"sequence_number": next(self._numbers)} for e in events])

    def keep_alive(self) -> bytes:
        """Codex gives up on a long prefill unless it hears events, but each repeats the tools."""
        if self._sent_output or next(self._silences) % (_COMMENTS_FOR_EACH_EVENT + 1):
            return super().keep_alive()
        return self.encode([_news("in_progress", self._begun)])

    def ending(self, error: ApiError | None) -> bytes:
        """The SDKs raise an `error` event, and Codex reads the failed response."""
        if error is None:
            return b""
        told = error.body()["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": told["message"]}}
        event = told | {"type": "error", "error": told}
        return self.encode([event, _news("failed", self._begun | failed)])

    def response(self) -> Json:
        result = self._generation.result()
        stats, cut = result.stats, result.finish_reason == "length"
        return self._begun | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "output": [item.whole for item in self._items],
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": stats.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(result.tokens),
                "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
                "total_tokens": stats.prompt_tokens + len(result.tokens),
            },
        }

    def _events(self, delta: Delta) -> list[Json]:
        events = []
        self._scores += (scored(self._tokenizer, score) for score in delta.scores)
        for event in delta.events:
            index = len(self._items)
            match event:
                case Reasoning() if not isinstance(self._open, items.Thought):
                    thought = items.Thought(index, summarized=self._summarized, packed=self._packed)
                    events += self._enter(thought)
                case Content() if not isinstance(self._open, items.Text):
                    events += self._enter(items.Text(index))
                case CallStart(_, id, name):
                    offer = self._offers.get(name) or Offer({}, "function", name)
                    events += self._enter(items.call(index, id, offer))
                case CallEnd(_, finished):
                    events += self._close(finished=finished)
            if isinstance(event, Reasoning | Content | Arguments) and self._open:
                if isinstance(self._open, items.Text):
                    self._open.scores += self._scores
                events += self._open.add(event.text)
            self._scores = []
        if delta.finish_reason:
            events += self._close(finished=delta.finish_reason != "length")
            response = self.response()
            events.append(_news(response["status"], response))
        return events

    def _enter(self, item: items.Item) -> list[Json]:
        events = self._close(finished=True)
        self._open = item
        self._items.append(item)
        return events + item.open()

    def _close(self, *, finished: bool) -> list[Json]:
        item, self._open = self._open, None
        return item.close(finished=finished) if item else []


def _news(kind: str, response: Json) -> Json:
    return {"type": f"response.{kind}", "response": response}
