"""The chat page."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import FastAPI, Response


def add_routes(app: FastAPI) -> None:
    app.get("/")(_page)


async def _page() -> Response:
    page = files("ntransformer.server").joinpath("chat.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return Response(
        page, headers={"Content-Security-Policy": "; ".join(policy)}, media_type="text/html"
    )
