"""Sends one request's response, and withdraws its work as soon as the client has gone."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ntransformer.engine.dispatch import Dispatcher, StoppedError
from ntransformer.engine.generation import Delta
from ntransformer.errors import Error
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json, dump_json
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.server.guards import refusal

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 2.0
"""A stream that has nothing to say sends a comment, or proxies and clients would give up."""

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class Answer(Response):
    """`finished` is told how it ended: "ok", "error" or "cancelled"."""

    def __init__(
        self, builder: ResponseBuilder, dispatcher: Dispatcher, finished: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._builder, self._dispatcher, self._finished = builder, dispatcher, finished
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._chunks = builder.opening() if builder.stream else []
        self._outcome: str | None = None
        self._error: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            try:
                self._dispatcher.submit(self._builder.generations, self._listen)
            except StoppedError as error:
                self._hear([], "error", ApiError.of(error))
            if self._builder.stream and self._error is None:
                await self._stream(send)
            else:
                await self._whole(scope, receive, send)
        finally:
            watcher.cancel()
            self._dispatcher.cancel(self._builder.generations)
            self._finished(self._outcome or "cancelled")

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        if self._error is not None:
            await refusal(self._error)(scope, receive, send)
        elif self._outcome == "ok":
            body = dump_json(self._builder.response())
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        outcome = None
        while outcome is None:
            if not self._chunks:
                with suppress(TimeoutError):
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        await self._news.wait()
            self._news.clear()
            chunks, self._chunks, outcome = self._chunks, [], self._outcome
            body = self._builder.encode(chunks)
            if outcome is not None:
                body += self._builder.ending(self._error)
            elif not body:
                body = self._builder.keep_alive()
            await send({"type": "http.response.body", "body": body, "more_body": outcome is None})

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._hear([], "cancelled", None)

    def _listen(self, event: Delta | Exception) -> None:
        """On the dispatcher's thread."""
        chunks, outcome, api_error = [], None, None
        if isinstance(event, Exception):
            outcome, api_error = "error", ApiError.of(event)
        else:
            try:
                chunks = self._builder.absorb(event)
                outcome = "ok" if self._builder.done else None
            except Exception as error:  # one request's failure must not end the others
                if not isinstance(error, Error):
                    log.exception("A reply could not be put together.")
                outcome, api_error = "error", ApiError.of(error)
        if chunks or outcome:
            with suppress(RuntimeError):  # the event loop has closed
                self._loop.call_soon_threadsafe(self._hear, chunks, outcome, api_error)

    def _hear(self, chunks: list[Json], outcome: str | None, api_error: ApiError | None) -> None:
        if self._outcome is None:
            self._chunks += chunks
            self._outcome, self._error = outcome, api_error
            self._news.set()
