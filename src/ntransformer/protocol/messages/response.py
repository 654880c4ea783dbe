"""A message, whole or as events."""

import json
import secrets
from contextlib import suppress

from ntransformer.engine.generation import Delta, Generation
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.framing import Framing
from ntransformer.protocol.messages.request import MessagesBody
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.protocol.transcript import pack
from ntransformer.text.replies.events import Arguments, CallEnd, CallStart, Content, Reasoning


class MessageFraming(Framing):
    def keep_alive(self) -> bytes:
        return self.encode([{"type": "ping"}])

    def ending(self, error: ApiError | None) -> bytes:
        return self.encode([error.anthropic_body()] if error else [])


class Message(ResponseBuilder):
    def __init__(self, model: str, body: MessagesBody, generation: Generation) -> None:
        super().__init__([generation], MessageFraming(), stream=body.stream)
        self._generation = generation
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._blocks: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._unfinished_calls: list[str] = []

    def opening(self) -> list[Json]:
        """How much of the prompt is reused is not yet known. The last event's counts hold."""
        usage = _usage(len(self._generation.sequence.request.prompt), 0, 0)
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | empty}]

    def response(self) -> Json:
        """A call that was cut off is left out, since its input could only look whole."""
        stop = self._stop()
        cut = self._unfinished_calls[-1:] if stop["stop_reason"] != "tool_use" else []
        content = [block for block in self._blocks if block.get("id") not in cut]
        return self._head | {"content": content, **stop, "usage": self._usage()}

    def _events(self, delta: Delta) -> list[Json]:
        events = []
        for event in delta.events:
            match event:
                case Reasoning(text):
                    events += self._enter({"type": "thinking", "thinking": "", "signature": ""})
                    said = self._add(text, {"type": "thinking_delta", "thinking": text})
                    events += [] if self._hides_thinking else [said]
                case Content(text):
                    events += self._enter({"type": "text", "text": ""})
                    events.append(self._add(text, {"type": "text_delta", "text": text}))
                case CallStart(_, id, name):
                    call = {"type": "tool_use", "id": f"toolu_{id}", "name": name, "input": {}}
                    events += self._enter(call)
                case Arguments(_, text):
                    events.append(
                        self._add(text, {"type": "input_json_delta", "partial_json": text})
                    )
                case CallEnd(_, finished):
                    self._unfinished_calls += [] if finished else [self._blocks[-1]["id"]]
                    events += self._close()
        if delta.finish_reason:
            events += self._close()
            events.append({"type": "message_delta", "delta": self._stop(), "usage": self._usage()})
            events.append({"type": "message_stop"})
        return events

    def _enter(self, block: Json) -> list[Json]:
        if self._open is not None and self._open["type"] == block["type"]:
            return []
        events = self._close()
        self._open, self._pieces = dict(block), []
        self._blocks.append(self._open)
        return [*events, self._event("content_block_start", content_block=block)]

    def _add(self, text: str, delta: Json) -> Json:
        self._pieces.append(text)
        return self._event("content_block_delta", delta=delta)

    def _close(self) -> list[Json]:
        block, self._open = self._open, None
        if block is None:
            return []
        text, events = "".join(self._pieces), []
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "tool_use":
            block["input"] = _input(text)
        else:
            # Thinking that the client does not want to see must still come back with the history.
            shown, hidden = ("", text) if self._hides_thinking else (text, "")
            block |= {"thinking": shown, "signature": pack(hidden)}
            signed = {"type": "signature_delta", "signature": block["signature"]}
            events.append(self._event("content_block_delta", delta=signed))
        return [*events, self._event("content_block_stop")]

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": kind, "index": len(self._blocks) - 1, **fields}

    def _stop(self) -> Json:
        result = self._generation.result()
        calls, limit = result.tool_calls, self._generation.sequence.request.max_tokens
        if result.finish_reason == "length":
            spent = limit is not None and len(result.tokens) >= limit
            reason = "max_tokens" if spent else "model_context_window_exceeded"
        elif result.stop_string is not None and not (calls and calls[-1].finished):
            return {"stop_reason": "stop_sequence", "stop_sequence": result.stop_string}
        else:
            reason = "tool_use" if calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        result = self._generation.result()
        usage = _usage(result.stats.prompt_tokens, result.stats.cached_tokens, len(result.tokens))
        return usage | {"output_tokens_details": {"thinking_tokens": result.reasoning_tokens}}


def _usage(prompt: int, cached: int, output: int) -> Json:
    """Unlike OpenAI's, these input tokens are only those that were not reused."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _input(arguments: str) -> object:
    """What the model broke is wrapped, so that the client tells it so and it tries again."""
    with suppress(ValueError, RecursionError):
        return json.loads(arguments)
    return {"INVALID_JSON": arguments}
