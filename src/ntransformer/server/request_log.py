"""A line for each request: what it read, reused and wrote, how fast, and why it ended."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ntransformer.decoding.sequence import Stats
from ntransformer.engine.generation import Delta

log = logging.getLogger(__name__)

_LONGEST_PATH, _LONGEST_FAULT = 80, 300


@dataclass(slots=True)
class Record:
    """What is known of a request so far."""

    began: float = field(default_factory=time.monotonic)
    status: int | None = None
    model: str | None = None
    """If there are several."""
    waited: float | None = None
    """For its model, if that was not ready."""
    prompts: list[Stats] = field(default_factory=list)
    """Of the first choice of each prompt."""
    choices: list[Stats] = field(default_factory=list)
    written: int = 0
    first_token: float | None = None
    endings: Counter[str] = field(default_factory=Counter)
    fault: str | None = None

    @staticmethod
    def of(scope: Scope) -> "Record":
        record: Record = scope.setdefault("ntransformer.record", Record())
        return record

    def fail(self, fault: str) -> None:
        """The first fault is the cause of any others."""
        self.fault = self.fault or fault

    def note(self, delta: Delta) -> None:
        self.written += delta.tokens
        if delta.past_prompt and self.first_token is None:
            self.first_token = time.monotonic() - self.began
        if delta.finish_reason:
            self.endings[_ending(delta)] += 1

    def __str__(self) -> str:
        facts = [f"model {self.model}"] if self.model else []
        if self.waited is not None:
            facts.append(f"waited {self.waited:.2f} s for the model")
        if self.prompts:
            tokens = sum(each.prompt_tokens for each in self.prompts)
            reused = sum(each.cached_tokens for each in self.prompts)
            reading = max(each.prompt_seconds for each in self.prompts)
            facts.append(f"prompt {tokens:,} tokens ({reused:,} reused)")
            if self.first_token is not None:
                drawn = sum(each.decode_tokens for each in self.choices)
                writing = max(each.decode_seconds for each in self.choices)
                facts[-1] += _speed(tokens - reused, reading)
                facts.append(f"first token after {self.first_token:.2f} s")
            facts.append(f"wrote {self.written:,}")
            if self.first_token is not None:
                facts[-1] += _speed(drawn, writing)
        facts.append(f"{time.monotonic() - self.began:.2f} s in all")
        several = len(self.choices) > 1
        endings = (f"{why} × {count}" if several else why for why, count in self.endings.items())
        why = self.fault[:_LONGEST_FAULT] if self.fault else ", ".join(endings)
        return ", ".join(facts) + (f": {why}" if why else "")


class RequestLog:
    """Leaves out what only looks and succeeds, since monitors ask every few seconds."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = Record.of(scope)

        async def watched(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            if scope["method"] == "POST" or record.status != 200:
                request = f"{scope['method']} {scope['path']}"[:_LONGEST_PATH]
                log.info("%s", _plain(f"{request} {record.status or '-'}, {record}"))


def _ending(delta: Delta) -> str:
    sequence, result = delta.generation.sequence, delta.generation.result()
    if delta.finish_reason == "length":
        limit = sequence.request.max_tokens
        asked = limit is not None and len(result.tokens) >= limit
        return "token limit" if asked else "context full"
    if result.stop_string is not None:
        return "stop string"
    return "tool call" if result.tool_calls else "end of reply"


def _speed(tokens: int, seconds: float) -> str:
    if not tokens or not seconds:
        return ""
    rate = tokens / seconds
    return f" at {rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 3}f} tok/s"


def _plain(text: str) -> str:
    """A path or a fault may quote the client, who must not steer the terminal or forge a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
