"""Ends a connection whose client keeps the server waiting, which uvicorn alone never does."""

import asyncio
import math
import socket
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from ntransformer.server.answer import PIECE
from ntransformer.server.request_log import Record


class Connection(H11Protocol):
    def __init__(self, *arguments: Any, stall_seconds: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._stall_seconds = stall_seconds
        self._for_request: asyncio.TimerHandle | None = None
        self._for_reader: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)
        _limit_kernel(transport.get_extra_info("socket"), self._stall_seconds)
        self._await_request(self._stall_seconds)

    def on_response_complete(self) -> None:
        # uvicorn's own timer stops at the first byte, be it of a head that never ends.
        self._await_request(self.timeout_keep_alive + self._stall_seconds)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._for_reader = self.loop.call_later(self._stall_seconds, self._drop_reader)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._for_reader)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._for_request)
        _cancel(self._for_reader)
        if isinstance(exc, TimeoutError):
            self._blame_reader()
        super().connection_lost(exc)

    def _await_request(self, seconds: float) -> None:
        _cancel(self._for_request)
        if not self.transport.is_closing():
            self._for_request = self.loop.call_later(seconds, self._drop_if_idle)

    def _drop_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()

    def _drop_reader(self) -> None:
        self._blame_reader()
        self.transport.abort()

    def _blame_reader(self) -> None:
        if self.scope:
            Record.of(cast("Scope", self.scope)).fail("the client stopped reading")


def _limit_kernel(peer: socket.socket, seconds: float) -> None:
    """Left alone, Linux buffers megabytes for a client that reads nothing, and waits for one
    that has vanished for a quarter of an hour, or for ever if there is nothing to send."""
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    limits = {
        "TCP_NOTSENT_LOWAT": PIECE,
        "TCP_USER_TIMEOUT": math.ceil(1000 * seconds),
        "TCP_KEEPIDLE": math.ceil(seconds / 3),
        "TCP_KEEPINTVL": math.ceil(seconds / 6),
    }
    for name, value in limits.items():
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
