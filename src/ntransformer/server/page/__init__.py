"""The chat page: the files in `static`, served as they are."""

import hashlib
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

_STATIC = Path(__file__).with_name("static")

# Not the system's table, which may lack `.mjs`: a browser runs no module of another type.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}

# Only the page's own files may load, and only the sanitizer may make text into markup.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # A link in a reply must not make the browser look its host up.
    "X-DNS-Prefetch-Control": "off",
    # Checked at each load, so that an upgrade never mixes old modules with new.
    "Cache-Control": "no-cache",
}


class _File:
    def __init__(self, path: Path) -> None:
        self._body, self._type = path.read_bytes(), _TYPES[path.suffix]
        self._tag = f'"{hashlib.sha256(self._body).hexdigest()[:32]}"'

    async def respond(self, request: Request) -> Response:
        headers = _HEADERS | {"ETag": self._tag}
        if self._tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(self._body, headers=headers, media_type=self._type)


def add_routes(app: FastAPI) -> None:
    """`GET /` and `GET /page/FILE`. They need no key, so a request never names a path on disk."""
    paths = (path for path in _STATIC.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(_STATIC).as_posix(): _File(path) for path in paths}

    async def part(request: Request, name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return await files[name].respond(request)

    app.get("/")(files.pop("index.html").respond)
    app.get("/page/{name:path}")(part)
