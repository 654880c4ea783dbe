"""The routes."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse

from ntransformer.engine.dispatch import Dispatcher
from ntransformer.protocol.api_errors import ApiError, UnknownModelError
from ntransformer.protocol.request_parser import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES, TEXT, URLS
from ntransformer.server import page
from ntransformer.server.exchange import Desk, Exchange
from ntransformer.server.guards import Access, Guard, refusal
from ntransformer.server.intake import Limits
from ntransformer.server.metrics import Metrics
from ntransformer.server.roster import Roster, Served
from ntransformer.server.status import Status
from ntransformer.server.switch import Switch


class Service:
    """`defaults` are fields for the requests that lack them."""

    def __init__(
        self,
        models: Sequence[Served],
        defaults: Mapping[str, Any],
        access: Access,
        limits: Limits,
        unload_after: float | None = None,
    ) -> None:
        self.limits = limits
        self._roster, self._metrics = roster, metrics = Roster(models), Metrics()
        self.switch = switch = Switch(metrics, unload_after)
        self._desk = Desk(roster, switch, limits, metrics, defaults)
        self._now = Status(roster, switch, metrics)
        self._started = int(time.time())

        # FastAPI's own pages of documentation load scripts from a CDN.
        self.app = app = FastAPI(openapi_url=None)
        for url in (*URLS, COUNT_TOKENS):
            app.post(url)(self._exchange)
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

    @property
    def dispatcher(self) -> Dispatcher | None:
        """Of the loaded model."""
        loaded = self.switch.loaded
        return loaded.dispatcher if loaded else None

    def close(self) -> None:
        self.switch.close()

    async def _exchange(self, request: Request) -> Response:
        return Exchange(self._desk, request)

    async def _models(self) -> Response:
        models = [self._describe(model) for model in self._roster]
        pages = {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
        return JSONResponse({"object": "list", "data": models, **pages})

    async def _model(self, name: str) -> Response:
        try:
            return JSONResponse(self._describe(self._roster.named(name)))
        except UnknownModelError as error:
            return refusal(ApiError.of(error))

    def _describe(self, model: Served) -> dict[str, Any]:
        """With OpenAI's fields, and then Anthropic's. Only a load tells the context."""
        loaded = self.switch.loaded
        context = loaded.engine.loop.context if loaded and loaded.model is model else None
        return {
            "id": model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "ntransformer",
            "loaded": context is not None,
            "max_model_len": context,
            "type": "model",
            "display_name": model.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            "lifecycle": "active",
            "max_input_tokens": context,
        }

    async def _health(self) -> Response:
        # This route needs no key, so it gives no reason, which might name a path.
        if (dispatcher := self.dispatcher) and dispatcher.last_step_failed:
            return refusal(ApiError(503, "engine_error", "The last pass failed. See the log."))
        return JSONResponse({"status": "ok"})

    async def _prometheus(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _status(self, plan: bool = False) -> dict[str, Any]:
        return self._now.as_json(with_plan=plan)


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"{error.detail}: {request.method} {request.url.path:.80}. "
        f"POST to {CHAT}, {TEXT}, {RESPONSES} or {MESSAGES}, or GET /v1/models."
    )
    code = "not_found" if error.status_code == 404 else "invalid_request"
    return refusal(ApiError(error.status_code, code, message), dict(error.headers or {}))
