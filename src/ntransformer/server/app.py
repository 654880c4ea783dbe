"""The routes."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse

from ntransformer.engine.core import Engine
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import parse_json
from ntransformer.protocol.request_parser import (
    CHAT,
    COUNT_TOKENS,
    MESSAGES,
    RESPONSES,
    TEXT,
    URLS,
    RequestParser,
)
from ntransformer.server import page
from ntransformer.server.guards import Access, Guard, refusal
from ntransformer.server.intake import Intake, Limits
from ntransformer.server.metrics import Metrics


class Service:
    def __init__(
        self, engine: Engine, defaults: Mapping[str, Any], access: Access, limits: Limits
    ) -> None:
        self._engine, self.limits = engine, limits
        self._parser = RequestParser.of(engine, defaults)
        self._metrics = Metrics(engine)
        self.dispatcher = self._metrics.dispatcher
        self._intake = Intake(self._metrics, limits)
        self._started = int(time.time())

        # FastAPI's own pages of documentation load scripts from a CDN.
        self.app = app = FastAPI(openapi_url=None)
        for url in URLS:
            app.post(url)(self._generate)
        app.post(COUNT_TOKENS)(self._count_tokens)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        app.get("/metrics")(self._prometheus)
        app.get("/status")(self._status)
        page.add_routes(app)
        app.exception_handler(HTTPException)(_no_route)
        app.add_middleware(Guard, access)
        if access.origins:
            origins = sorted(access.origins)
            app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"])

    async def _generate(self, request: Request) -> Response:
        url, parser = request.scope["route"].path, self._parser
        return await self._intake.answer(
            request, lambda body: parser.begin(url, parse_json(body), secrets.randbits(63))
        )

    async def _count_tokens(self, request: Request) -> Response:
        parser = self._parser
        return await self._intake.compute(request, lambda body: parser.count(parse_json(body)))

    async def _models(self) -> dict[str, Any]:
        name = self._engine.name
        pages = {"has_more": False, "first_id": name, "last_id": name}
        return {"object": "list", "data": [await self._model(name)], **pages}

    async def _model(self, name: str) -> dict[str, Any]:
        """With OpenAI's fields, and then Anthropic's."""
        if name != self._engine.name:
            raise HTTPException(404)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "ntransformer",
            "loaded": True,
            "max_model_len": self._engine.loop.context,
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            "lifecycle": "active",
            "max_input_tokens": self._engine.loop.context,
        }

    async def _health(self) -> Response:
        # This route needs no key, so it gives no reason, which might name a path.
        if self.dispatcher.last_step_failed:
            return refusal(ApiError(503, "engine_error", "The last pass failed. See the log."))
        return JSONResponse({"status": "ok"})

    async def _prometheus(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _status(self, plan: bool = False) -> dict[str, Any]:
        status: dict[str, Any] = self._metrics.live()
        if plan:
            planned = self._engine.plan
            status |= {
                "model": self._engine.name,
                "loading": None,
                "context": self._engine.loop.context,
                "bottleneck": planned.bottleneck,
                "predicted_tok_s": planned.predicted_decode_tok_s,
                "losses": planned.losses,
                "shares": [asdict(share) for share in planned.shares()],
                "bytes": {
                    "vram": planned.vram_bytes,
                    "ram": planned.ram_bytes,
                    "disk": planned.disk_bytes,
                },
            }
        return status


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"{error.detail}: {request.method} {request.url.path:.80}. "
        f"POST to {CHAT}, {TEXT}, {RESPONSES} or {MESSAGES}, or GET /v1/models."
    )
    code = "not_found" if error.status_code == 404 else "invalid_request"
    return refusal(ApiError(error.status_code, code, message), dict(error.headers or {}))
