"""The events that tell of a response as a whole, and the numbers that all its events carry."""

import secrets
import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.framing import Framing
from ntransformer.protocol.shapes import without_nulls

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "prompt_cache_key": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
"""The request's fields that a response repeats, and their defaults."""

_COMMENTS_FOR_EACH_EVENT = 7


class ResponseFraming(Framing):
    def __init__(self, model: str, given: Mapping[str, Any]) -> None:
        given = without_nulls(given)
        self.begun: Json = {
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
            **{key: given.get(key, default) for key, default in _ECHOED.items()},
        }
        self._numbers, self._silences = count(), count(1)
        self._opened = self._sent_output = False

    def opening(self) -> list[Json]:
        opened, self._opened = self._opened, True
        return [] if opened else [news("created", self.begun), news("in_progress", self.begun)]

    def encode(self, events: Sequence[Json]) -> bytes:
        self._sent_output |= any("output_index" in event for event in events)
        return super().encode([e | {"sequence_number": next(self._numbers)} for e in events])

    def keep_alive(self) -> bytes:
        """Codex gives up on a long prefill unless it hears events, but each repeats the tools."""
        if self._sent_output or next(self._silences) % (_COMMENTS_FOR_EACH_EVENT + 1):
            return super().keep_alive()
        return self.encode([news("in_progress", self.begun)])

    def ending(self, error: ApiError | None) -> bytes:
        """The SDKs raise an `error` event, and Codex reads the failed response."""
        if error is None:
            return b""
        told = error.body()["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": told["message"]}}
        event = told | {"type": "error", "error": told}
        return self.encode([event, news("failed", self.begun | failed)])


def news(kind: str, response: Json) -> Json:
    return {"type": f"response.{kind}", "response": response}
