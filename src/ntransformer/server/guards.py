"""Who may talk to the server. Any web page can send requests to loopback, so that is no fence."""

import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import dump_json
from ntransformer.protocol.request_parser import MESSAGES

_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    api_key: str | None = None
    hosts: frozenset[str] = frozenset()
    """Beside loopback and the address that a request arrives at. "*" is any."""
    origins: frozenset[str] = frozenset()
    """Beside the server's own."""


class Refusal(Response):
    """An error, in the form of the API that the request was made to."""

    def __init__(self, error: ApiError, headers: dict[str, str] | None = None) -> None:
        super().__init__(status_code=error.status)
        self._error, self._given = error, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error, path = self._error, f"{scope['path']}/"
        anthropic = path.startswith(f"{MESSAGES}/") or (
            "anthropic-version" in Headers(scope=scope) and path.startswith("/v1/models/")
        )
        body = dump_json(error.anthropic_body() if anthropic else error.body())
        await Response(body, error.status, self._given, "application/json")(scope, receive, send)


def refusal(error: ApiError, headers: dict[str, str] | None = None) -> Response:
    return Refusal(error, headers)


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._judge(scope) if scope["type"] == "http" else None
        await (refused or self._app)(scope, receive, send)

    def _judge(self, scope: Scope) -> Response | None:
        headers, access = Headers(scope=scope), self._access
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # A page whose name has been pointed at this machine still sends that name.
        known = {*_LOOPBACK, *access.hosts, *(scope.get("server") or ())[:1]}
        if "*" not in known and _name(host) not in known:
            message = f"The host {host!r:.80} is not known here. Start with --allow-host NAME."
            return refusal(ApiError(403, "foreign_host", message))
        allowed = {f"http://{host}", f"https://{host}", *access.origins}
        if origin is not None and "*" not in allowed and origin.lower() not in allowed:
            message = f"Pages from {origin!r:.80} are refused. Start with --allow-origin ORIGIN."
            return refusal(ApiError(403, "foreign_origin", message))
        if access.api_key is not None and _needs_key(scope["path"]):
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
            wanted = access.api_key.encode()
            if not any(secrets.compare_digest(k.strip().encode("latin-1"), wanted) for k in keys):
                message = (
                    "The API key is missing or wrong. "
                    "Send it as Authorization: Bearer KEY, or as x-api-key: KEY."
                )
                return refusal(
                    ApiError(401, "invalid_api_key", message), {"WWW-Authenticate": "Bearer"}
                )
        return None


def _needs_key(path: str) -> bool:
    """The chat page has to load before it can ask for the key."""
    return path not in ("/", "/health") and not path.startswith("/page/")


def _name(host: str) -> str | None:
    try:
        return None if "@" in host else urlsplit(f"//{host}").hostname
    except ValueError:
        return None
