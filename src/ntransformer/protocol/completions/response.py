"""A completion, whole or in chunks."""

import secrets
import time
from collections.abc import Sequence

from ntransformer.engine.generation import Delta
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json, dump_json
from ntransformer.protocol.completions.choices import Choice
from ntransformer.protocol.completions.request import ChatCompletionsBody, TextBody
from ntransformer.protocol.framing import Framing
from ntransformer.protocol.response_builder import ResponseBuilder


class CompletionFraming(Framing):
    def encode(self, events: Sequence[Json]) -> bytes:
        return b"".join(b"data: %b\n\n" % dump_json(event) for event in events)

    def ending(self, error: ApiError | None) -> bytes:
        return self.encode([error.body()] if error else []) + b"data: [DONE]\n\n"


class Completion(ResponseBuilder):
    def __init__(
        self, model: str, body: ChatCompletionsBody | TextBody, choices: Sequence[Choice]
    ) -> None:
        generations = [choice.generation for choice in choices]
        super().__init__(generations, CompletionFraming(), stream=body.stream)
        self._chat = chat = isinstance(body, ChatCompletionsBody)
        self._choices = dict(zip(self.generations, choices, strict=True))
        self._n, self._with_usage = body.n, body.stream_options.include_usage
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._chunk_head = self._head | ({"object": "chat.completion.chunk"} if chat else {})

    def opening(self) -> list[Json]:
        return [self._chunk(part) for each in self._choices.values() for part in each.opening()]

    def response(self) -> Json:
        choices = [choice.whole() for choice in self._choices.values()]
        return self._head | {"choices": choices, "usage": self._usage()}

    def _events(self, delta: Delta) -> list[Json]:
        chunks = list(map(self._chunk, self._choices[delta.generation].absorb(delta)))
        if delta.finish_reason and self.done and self._with_usage:
            chunks.append(self._chunk_head | {"choices": [], "usage": self._usage()})
        return chunks

    def _chunk(self, choice: Json) -> Json:
        return (
            self._chunk_head | {"choices": [choice]} | ({"usage": None} if self._with_usage else {})
        )

    def _usage(self) -> Json:
        results = [generation.result() for generation in self.generations]
        prompts = [result.stats for result in results[:: self._n]]
        prompt = sum(stats.prompt_tokens for stats in prompts)
        completion = sum(len(result.tokens) for result in results)
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
        }
        if self._chat:
            reasoning = sum(result.reasoning_tokens for result in results)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage
