"""A request's way through the server: a place, its model's turn, and the answer or a refusal."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ntransformer.errors import Error
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json, parse_json
from ntransformer.protocol.framing import Framing
from ntransformer.protocol.request_parser import COUNT_TOKENS, RequestParser, count_tokens, preview
from ntransformer.server import answer
from ntransformer.server.answer import GONE, Answer, begin_stream, send_body
from ntransformer.server.guards import refusal
from ntransformer.server.intake import Intake, Limits, Place, RefusedError
from ntransformer.server.metrics import Metrics
from ntransformer.server.prompters import Prompters
from ntransformer.server.request_log import Record
from ntransformer.server.roster import Roster, Served
from ntransformer.server.switch import Lease, Switch
from ntransformer.server.workers import Workers

log = logging.getLogger(__name__)


class Desk:
    """What all exchanges share."""

    def __init__(
        self,
        roster: Roster,
        switch: Switch,
        limits: Limits,
        metrics: Metrics,
        defaults: Mapping[str, Any],
    ) -> None:
        self.roster, self.switch, self.metrics, self.defaults = roster, switch, metrics, defaults
        self.intake, self.prompters = Intake(limits), Prompters(switch)
        self.writers = Workers("writer", 32)


class Exchange(Response):
    """It is the response too, since a stream may have to begin before there is an answer."""

    def __init__(self, desk: Desk, request: Request) -> None:
        super().__init__()
        self._desk, self._request = desk, request
        self._url: str = request.scope["route"].path
        self._record = Record.of(request.scope)
        self._begun: Framing | None = None
        """Of a stream whose headers went out while it waited for its model."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, metrics, outcome = send, self._desk.metrics, "cancelled"
        try:
            async with self._desk.intake.take(self._request) as place:
                model = await self._pick(place)
                if self._url == COUNT_TOKENS:
                    counted = await place.run(partial(self._count, model))
                    await JSONResponse(counted)(scope, receive, send)
                else:
                    outcome = await self._generate(model, place)
        except ClientDisconnect:
            self._record.fail(GONE)
        except Exception as fault:
            outcome = await self._turn_down(fault)
        finally:
            if self._url != COUNT_TOKENS:
                metrics.requests.labels(outcome).inc()
            if outcome == "ok":
                metrics.durations.observe(time.monotonic() - self._record.began)

    async def _pick(self, place: Place) -> Served:
        roster = self._desk.roster
        if roster.only:
            return roster.only
        model = await place.run(roster.meant_by)
        self._record.model = model.name
        return model

    def _count(self, model: Served, body: bytes) -> Json:
        return count_tokens(self._desk.prompters.of(model), parse_json(body), self._desk.defaults)

    async def _generate(self, model: Served, place: Place) -> str:
        lease, request = Lease(model), self._request
        try:
            if not self._desk.switch.enter(lease):
                # A bad request is not worth a load. Only its bytes wait, which are far smaller.
                await self._wait(lease, place, await place.run(partial(self._preview, model)))
            prepared = await place.run(partial(self._prepare, lease))
            place.body = b""
            return await prepared.send(place.gone, request.scope, request.receive, self._send)
        finally:
            self._desk.switch.release(lease)

    def _preview(self, model: Served, body: bytes) -> Framing | None:
        return preview(self._url, parse_json(body), model.name, self._desk.defaults)

    async def _wait(self, lease: Lease, place: Place, stream: Framing | None) -> None:
        """A stream's headers wait for its first silence, so that a quick fault gets its status."""
        loop, began = asyncio.get_running_loop(), time.monotonic()
        settled = loop.create_future()

        def tell() -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(settled.set_result, None)

        self._desk.switch.queue(lease, tell)
        while not settled.done():
            await asyncio.wait(
                (settled, place.gone),
                timeout=answer.KEEP_ALIVE_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
            self._record.waited = time.monotonic() - began
            place.check_is_there()
            if stream and not settled.done():
                await self._keep_alive(stream)
        if lease.refusal:
            raise lease.refusal

    async def _keep_alive(self, stream: Framing) -> None:
        if self._begun is None:
            self._begun = stream
            await begin_stream(self._send)
        alive = stream.encode(stream.opening()) + stream.keep_alive()
        await send_body(self._send, alive, is_last=False)

    def _prepare(self, lease: Lease, body: bytes) -> Answer:
        desk, loaded = self._desk, self._desk.switch.loaded
        assert loaded is not None and loaded.model is lease.model
        parser = RequestParser.of(loaded.engine, desk.defaults)
        builder = parser.begin(self._url, parse_json(body), secrets.randbits(63))
        release = partial(desk.switch.release, lease)
        return Answer(builder, loaded.dispatcher, desk.writers, self._record, release, self._begun)

    async def _turn_down(self, fault: Exception) -> str:
        """Gives the outcome, for the metrics."""
        if isinstance(fault, RefusedError):
            outcome, error, headers = "rejected", fault.error, fault.headers
        else:
            error, headers = ApiError.of(fault), None
            outcome = "invalid" if error.status < 500 else "error"
            if not isinstance(fault, Error):
                log.error("A request could not be answered.", exc_info=fault)
        self._record.fail(error.message)
        if self._begun is not None:
            await send_body(self._send, self._begun.ending(error), is_last=True)
        elif self._record.status is None:
            await refusal(error, headers)(self._request.scope, self._request.receive, self._send)
        return outcome
