"""Takes requests in: reads each within its limits, and gives it a place."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from ntransformer.protocol.api_errors import ApiError
from ntransformer.server.workers import Workers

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


class RefusedError(Exception):
    def __init__(self, error: ApiError, headers: dict[str, str] | None = None) -> None:
        self.error, self.headers = error, headers


@dataclass(slots=True)
class Place:
    """Of a request in the queue."""

    body: bytes
    gone: asyncio.Task[None]
    """Done once the client has left."""
    _workers: Workers

    async def run(self, work: Callable[[bytes], T]) -> T:
        """On the body, in another thread."""

        def job() -> T:
            self.check_is_there()
            return work(self.body)

        result = await self._workers.run(job)
        self.check_is_there()
        return result

    def check_is_there(self) -> None:
        if self.gone.done():
            raise ClientDisconnect


class Intake:
    """Lives on the event loop."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._open = self._arriving_bytes = 0
        self._small, self._large = Workers("parser", 32), Workers("parser", 2)

    @asynccontextmanager
    async def take(self, request: Request) -> AsyncIterator[Place]:
        body = await self._read(request)
        if self._open >= self._limits.requests:
            raise self._full()
        gone = asyncio.create_task(_until_gone(request.receive))
        self._open += 1
        try:
            yield Place(body, gone, self._large if len(body) > LARGE_BODY else self._small)
        finally:
            self._open -= 1
            gone.cancel()

    async def _read(self, request: Request) -> bytes:
        """A body that is still arriving holds no place, or slow senders could fill the queue."""
        limits, body, clock = self._limits, bytearray(), asyncio.get_running_loop().time
        message = f"The body is over {limits.body_bytes:,} bytes. Shorten it or raise --max-body."
        too_large = ApiError(413, "body_too_large", message)
        if int(request.headers.get("content-length", 0)) > limits.body_bytes:
            raise RefusedError(too_large)
        deadline = clock() + limits.stall_seconds
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for part in request.stream():
                    body += part
                    self._arriving_bytes += len(part)
                    if len(body) > limits.body_bytes:
                        raise RefusedError(too_large)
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
            raise RefusedError(late, {"Connection": "close"}) from None
        finally:
            self._arriving_bytes -= len(body)
        return bytes(body)

    def _full(self) -> RefusedError:
        message = f"The queue is full, at {self._limits.requests}. Try again, or raise --max-queue."
        return RefusedError(ApiError(429, "queue_full", message), {"Retry-After": "1"})


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
