"""A response, whole or as events."""

import time
from collections.abc import Mapping
from typing import Any

from ntransformer.engine.generation import Delta, Generation
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.protocol.responses import items
from ntransformer.protocol.responses.framing import ResponseFraming, news
from ntransformer.protocol.responses.request import ResponsesBody
from ntransformer.protocol.responses.tools import Offer
from ntransformer.protocol.scores import scored
from ntransformer.text.replies.events import Arguments, CallEnd, CallStart, Content, Reasoning
from ntransformer.text.tokenizer import Tokenizer


class Response(ResponseBuilder):
    framing: ResponseFraming

    def __init__(
        self,
        model: str,
        body: ResponsesBody,
        given: Mapping[str, Any],
        generation: Generation,
        tokenizer: Tokenizer,
    ) -> None:
        sampling = generation.sequence.request.sampling
        self._sampling = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        framing = ResponseFraming(model, {**given, **self._sampling})
        super().__init__([generation], framing, stream=body.stream)
        self._generation, self._tokenizer, self._offers = generation, tokenizer, body.offers
        self._summarized = bool(body.reasoning.summary or body.reasoning.generate_summary)
        self._packed = "reasoning.encrypted_content" in body.include
        self._items: list[items.Item] = []
        self._open: items.Item | None = None
        self._scores: list[Json] = []
        """Of tokens whose text the reader still holds back."""

    def opening(self) -> list[Json]:
        return self.framing.opening()

    def response(self) -> Json:
        result = self._generation.result()
        stats, cut = result.stats, result.finish_reason == "length"
        return self.framing.begun | {
            **self._sampling,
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
            events.append(news(response["status"], response))
        return events

    def _enter(self, item: items.Item) -> list[Json]:
        events = self._close(finished=True)
        self._open = item
        self._items.append(item)
        return events + item.open()

    def _close(self, *, finished: bool) -> list[Json]:
        item, self._open = self._open, None
        return item.close(finished=finished) if item else []
