"""One request in progress: it takes what the engine draws, and gives chunks or a whole response."""

import secrets
import time
from collections.abc import Sequence

from ntransformer.engine.generation import Delta
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Body, ChatBody, dump_json
from ntransformer.protocol.choices import Choice, Json


class ResponseBuilder:
    def __init__(self, model: str, body: Body, choices: Sequence[Choice]) -> None:
        chat = isinstance(body, ChatBody)
        self.stream = body.stream
        self.generations = [choice.generation for choice in choices]
        self._choices = dict(zip(self.generations, choices, strict=True))
        self._unfinished = len(choices)
        self._n, self._with_usage = body.n, body.stream_options.include_usage
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._chunk_head = self._head | ({"object": "chat.completion.chunk"} if chat else {})

    @property
    def done(self) -> bool:
        return not self._unfinished

    def opening(self) -> list[Json]:
        return [self._chunk(part) for each in self._choices.values() for part in each.opening()]

    def absorb(self, delta: Delta) -> list[Json]:
        """The chunks of a stream. Raises whatever error has ended the delta's generation."""
        if delta.finish_reason:
            delta.generation.result()
            self._unfinished -= 1
        parts = self._choices[delta.generation].absorb(delta)
        if not self.stream:
            return []
        chunks = list(map(self._chunk, parts))
        if delta.finish_reason and self.done and self._with_usage:
            chunks.append(self._chunk_head | {"choices": [], "usage": self._usage()})
        return chunks

    def encode(self, events: Sequence[Json]) -> bytes:
        """As server-sent events."""
        return b"".join(b"data: %b\n\n" % dump_json(event) for event in events)

    def keep_alive(self) -> bytes:
        return b": working\n\n"

    def ending(self, error: ApiError | None) -> bytes:
        """The last bytes of a stream."""
        return self.encode([error.body()] if error else []) + b"data: [DONE]\n\n"

    def response(self) -> Json:
        choices = [choice.whole() for choice in self._choices.values()]
        return self._head | {"choices": choices, "usage": self._usage()}

    def cancel(self) -> None:
        for generation in self.generations:
            generation.sequence.cancel()

    def _chunk(self, choice: Json) -> Json:
        return (
            self._chunk_head | {"choices": [choice]} | ({"usage": None} if self._with_usage else {})
        )

    def _usage(self) -> Json:
        results = [generation.result() for generation in self.generations]
        prompts = [result.stats for result in results[:: self._n]]
        prompt = sum(stats.prompt_tokens for stats in prompts)
        completion = sum(len(result.tokens) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
        }
