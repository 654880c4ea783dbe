"""Takes requests in: reads each within its limits, gives it a place, and prepares it."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ntransformer.errors import Error
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.server.answer import GONE, Answer, until_gone
from ntransformer.server.guards import refusal
from ntransformer.server.metrics import Metrics
from ntransformer.server.request_log import Record
from ntransformer.server.workers import Workers

log = logging.getLogger(__name__)

T = TypeVar("T")

LEAST_UPLOAD = 32 << 10
"""Bytes a second that a body must keep up, with `Limits.stall_seconds` to spare."""

LARGE_BODY = 256 << 10
"""Preparing one takes many times its size in RAM, so these wait for each other, and no other."""


@dataclass(frozen=True, slots=True)
class Limits:
    body_bytes: int
    requests: int
    """Taken in and not yet answered, be they running or waiting."""
    stall_seconds: float = 30.0
    """For which a client may keep the server waiting, to read or to write."""


class _RefusedError(Exception):
    def __init__(self, error: ApiError, headers: dict[str, str] | None = None) -> None:
        self.error, self.headers = error, headers


class _Nothing(Response):
    """For a client that has gone."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pass


class Intake:
    """Lives on the event loop. What it is given to call, it calls in another thread."""

    def __init__(self, metrics: Metrics, limits: Limits) -> None:
        self._metrics, self._limits = metrics, limits
        self._open = self._arriving_bytes = 0
        self._small, self._large = Workers("parser", 32), Workers("parser", 2)
        self._writers = Workers("writer", 32)

    async def answer(self, request: Request, begin: Callable[[bytes], ResponseBuilder]) -> Response:
        record, metrics = Record.of(request.scope), self._metrics

        def finished(outcome: str) -> None:
            self._open -= 1
            metrics.requests.labels(outcome).inc()
            if outcome == "ok":
                metrics.durations.observe(time.monotonic() - record.began)

        def prepare(body: bytes) -> Answer:
            return Answer(begin(body), metrics.dispatcher, self._writers, record, finished)

        try:
            return await self._take(request, prepare)
        except Exception as error:
            outcome, response = _turn_down(error, record)
            metrics.requests.labels(outcome).inc()
            return response

    async def compute(self, request: Request, work: Callable[[bytes], Json]) -> Response:
        """For a request that needs no pass."""
        try:
            result = await self._take(request, work)
        except Exception as error:
            return _turn_down(error, Record.of(request.scope))[1]
        self._open -= 1
        return JSONResponse(result)

    async def _take(self, request: Request, work: Callable[[bytes], T]) -> T:
        """Unless this raises, the request is left holding a place."""
        body = await self._read(request)
        if self._open >= self._limits.requests:
            raise self._full()
        gone = asyncio.create_task(until_gone(request.receive))

        def job() -> T:
            if gone.done():
                raise ClientDisconnect
            return work(body)

        self._open += 1
        try:
            result = await (self._large if len(body) > LARGE_BODY else self._small).run(job)
            if gone.done():
                raise ClientDisconnect
        except BaseException:
            self._open -= 1
            raise
        finally:
            gone.cancel()
        return result

    async def _read(self, request: Request) -> bytes:
        """A body that is still arriving holds no place, or slow senders could fill the queue."""
        limits, body, clock = self._limits, bytearray(), asyncio.get_running_loop().time
        message = f"The body is over {limits.body_bytes:,} bytes. Shorten it or raise --max-body."
        too_large = ApiError(413, "body_too_large", message)
        if int(request.headers.get("content-length", 0)) > limits.body_bytes:
            raise _RefusedError(too_large)
        deadline = clock() + limits.stall_seconds
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for part in request.stream():
                    body += part
                    self._arriving_bytes += len(part)
                    if len(body) > limits.body_bytes:
                        raise _RefusedError(too_large)
                    if self._arriving_bytes > (limits.requests + 1) * limits.body_bytes:
                        raise self._full()
                    earned = deadline + len(part) / LEAST_UPLOAD
                    timeout.reschedule(deadline := min(earned, clock() + limits.stall_seconds))
        except TimeoutError:
            message = (
                f"The body stopped, or fell {limits.stall_seconds:g} seconds behind "
                f"{LEAST_UPLOAD >> 10} KiB a second. Send it again."
            )
            late = ApiError(408, "request_timeout", message)
            raise _RefusedError(late, {"Connection": "close"}) from None
        finally:
            self._arriving_bytes -= len(body)
        return bytes(body)

    def _full(self) -> _RefusedError:
        message = f"The queue is full, at {self._limits.requests}. Try again, or raise --max-queue."
        return _RefusedError(ApiError(429, "queue_full", message), {"Retry-After": "1"})


def _turn_down(fault: Exception, record: Record) -> tuple[str, Response]:
    """The outcome, for the metrics, and the response."""
    if isinstance(fault, ClientDisconnect):
        record.fail(GONE)
        return "cancelled", _Nothing()
    if isinstance(fault, _RefusedError):
        outcome, error, headers = "rejected", fault.error, fault.headers
    elif isinstance(fault, Error):
        outcome, error, headers = "invalid", ApiError.of(fault), None
    else:
        log.error("A request could not be prepared.", exc_info=fault)
        outcome, error, headers = "error", ApiError.of(fault), None
    record.fail(error.message)
    return outcome, refusal(error, headers)
