"""The socket, and uvicorn on it."""

import errno
import socket
from functools import partial
from typing import cast

import uvicorn

from ntransformer.errors import InputError
from ntransformer.server.app import Service
from ntransformer.server.connection import Connection
from ntransformer.server.request_log import RequestLog

_SHUTDOWN_SECONDS = 2


def listen(host: str, port: int) -> socket.socket:
    """Comes before the load, which may take minutes. Clients that connect meanwhile wait."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        reason, flag = {
            errno.EADDRINUSE: ("the port is in use", "--port"),
            errno.EACCES: ("the port is for root", "--port"),
        }.get(number or 0, ("this machine has no such address", "--host"))
        raise InputError(
            f"Cannot listen on {host}:{port}: {reason}. Give another {flag}."
        ) from None
    # Connections inherit this. A token must not wait for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        connection = partial(Connection, stall_seconds=service.limits.stall_seconds)
        config = uvicorn.Config(
            RequestLog(service.app),
            http=cast("type[Connection]", connection),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Tells the clients that wait, since uvicorn would wait for them in turn."""
        self._service.switch.stop()
        await super().shutdown(sockets)
