"""Sends one request's response, and withdraws its work as soon as the client has gone."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from starlette.types import Receive, Scope, Send

from ntransformer.engine.dispatch import Dispatcher
from ntransformer.engine.generation import Delta
from ntransformer.errors import Error
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.framing import Framing
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.server.guards import refusal
from ntransformer.server.request_log import Record
from ntransformer.server.workers import Workers, json_pieces

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 2.0
"""A stream that has nothing to say says so, or proxies and clients would give up."""

MOST_UNSENT = 256 << 10
"""With so many bytes waiting for its client, a stream sits out the passes."""

MOST_SCORES = 2_000_000
"""Log-probabilities in one answer, alternatives included. Each takes some hundred bytes of RAM."""

PIECE = 64 << 10
"""Bytes that the connection is given at once, and that its client has a stated time to read."""

GONE = "the client left"

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


async def begin_stream(send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})


class Answer:
    """Made on any thread. Events are put into words on the dispatcher's, and a whole response by
    one of the `writers`. `release` is called, on any thread, once the model is no longer needed.

    `begun` is the framing of a stream whose headers have already gone out.
    """

    def __init__(
        self,
        builder: ResponseBuilder,
        dispatcher: Dispatcher,
        writers: Workers,
        record: Record,
        release: Callable[[], None],
        begun: Framing | None,
    ) -> None:
        self._builder, self._dispatcher, self._writers = builder, dispatcher, writers
        self._record, self._release, self._has_begun = record, release, begun is not None
        self._framing = builder.framing = begun or builder.framing
        sequences = [generation.sequence for generation in builder.generations]
        record.choices = [each.stats for each in sequences]
        record.prompts = [each.stats for each in sequences if not each.request.choice]
        self._scores = 0
        self._prompt_scores = dict.fromkeys(builder.generations, 0)
        self._news = asyncio.Event()
        self._wording = threading.Lock()
        """Events are numbered as they are worded, so they are posted under the same hold."""
        self._posting = threading.Lock()
        """Of what follows. It is never held for long, so the event loop may wait for it."""
        self._unsent = bytearray(self._framing.encode(builder.opening()) if builder.stream else b"")
        self._paused = False
        self._outcome: str | None = None
        self._error: ApiError | None = None

    async def send(
        self, gone: asyncio.Task[None], scope: Scope, receive: Receive, send: Send
    ) -> str:
        """Gives how it ended: "ok", "error" or "cancelled"."""
        self._loop = asyncio.get_running_loop()
        self._dispatcher.submit(self._builder.generations, self._listen, owner=object())
        gone.add_done_callback(self._leave)
        try:
            await (
                self._stream(send) if self._builder.stream else self._whole(scope, receive, send)
            )
            return (not gone.done() and self._outcome) or "cancelled"
        finally:
            gone.remove_done_callback(self._leave)
            self._dispatcher.cancel(self._builder.generations)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        if self._error is not None:
            await refusal(self._error)(scope, receive, send)
        elif self._outcome == "ok":
            body = await self._writers.run(self._write)
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send_body(send, body, is_last=True)

    def _write(self) -> bytearray:
        body = bytearray()
        for piece in json_pieces(self._builder.response()):
            body += piece
        return body

    async def _stream(self, send: Send) -> None:
        if not self._has_begun:
            await begin_stream(send)
        outcome = None
        while outcome is None:
            if not self._unsent:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        await self._news.wait()
                except TimeoutError:
                    self._keep_alive()
            self._news.clear()
            with self._posting:
                body, self._unsent, outcome = self._unsent, bytearray(), self._outcome
                if self._paused:
                    self._paused = False
                    self._dispatcher.resume(self._builder.generations)
            await send_body(send, body, is_last=outcome is not None)

    def _keep_alive(self) -> None:
        if self._wording.acquire(blocking=False):
            try:
                self._post(self._framing.keep_alive())
            finally:
                self._wording.release()

    def _leave(self, _gone: object) -> None:
        self._record.fail(GONE)
        self._post(b"", "cancelled")

    def _listen(self, event: Delta | Exception) -> None:
        """On the dispatcher's thread."""
        builder = self._builder
        with self._wording:
            if self._outcome is not None:
                return
            try:
                data, error = b"", ApiError.of(event) if isinstance(event, Exception) else None
                if isinstance(event, Delta) and (error := self._count_scores(event)) is None:
                    data = self._framing.encode(builder.absorb(event))
                    self._record.note(event)
            except Exception as fault:  # one request's failure must not end the others
                if not isinstance(fault, Error):
                    log.exception("A reply could not be put together.")
                error = ApiError.of(fault)
            outcome = "error" if error else "ok" if builder.done else None
            if outcome and builder.stream:
                data += self._framing.ending(error)
            if data or outcome:
                self._post(data, outcome, error)

    def _count_scores(self, delta: Delta) -> ApiError | None:
        generation = delta.generation
        new = [*generation.prompt_scores[self._prompt_scores[generation] :], *delta.scores]
        self._prompt_scores[generation] = len(generation.prompt_scores)
        self._scores += sum(1 + len(score.best) for score in new)
        if self._scores <= MOST_SCORES:
            return None
        message = (
            f"The answer has over {MOST_SCORES:,} log-probabilities. "
            "Ask for fewer alternatives, choices or tokens."
        )
        return ApiError(400, "answer_too_large", message)

    def _post(self, data: bytes, outcome: str | None = None, error: ApiError | None = None) -> None:
        with self._posting:
            if self._outcome is not None:
                return
            must_wake = outcome is not None or not self._unsent
            self._unsent += data
            self._outcome, self._error = outcome, error
            if error is not None:
                self._record.fail(error.message)
            if outcome not in (None, "ok"):
                self._dispatcher.cancel(self._builder.generations)
            elif len(self._unsent) >= MOST_UNSENT and not self._paused:
                self._paused = True
                self._dispatcher.pause(self._builder.generations)
        if outcome is not None:
            self._release()
        if must_wake:
            with suppress(RuntimeError):  # the event loop has closed
                self._loop.call_soon_threadsafe(self._news.set)


async def send_body(send: Send, body: bytes | bytearray, *, is_last: bool) -> None:
    """Each piece waits until the client has made room for the one before."""
    for start in range(0, max(len(body), is_last), PIECE):
        more = not is_last or start + PIECE < len(body)
        piece = bytes(body[start : start + PIECE])
        await send({"type": "http.response.body", "body": piece, "more_body": more})
        if start + PIECE < len(body):
            await asyncio.sleep(0)
