"""One HTTP request's life: a bounded body, work that stops on a hang-up, and errors in OpenAI's shape."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from antiphon.api.fields import Json
from antiphon.api.metrics import Metrics
from antiphon.api.service import Service
from antiphon.types import requests
from antiphon.types.errors import AntiphonError, BodyTooLarge
from antiphon.types.events import Event, Started


def error_body(error: AntiphonError, omni: bool) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = error.status if omni else error.code
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def error_response(error: AntiphonError, omni: bool) -> Response:
    return JSONResponse(error_body(error, omni), error.status)


def _event(payload: Json, named: bool = False) -> str:
    name = f"event: {payload['type']}\n" if named else ""
    # ASCII, because some clients take U+2028 and its like for the end of a line.
    return f"{name}data: {json.dumps(payload, separators=(',', ':'))}\n\n"


class ByteStream(StreamingResponse):
    """Raw bytes have no way to tell of an error, except to stop short of the response's end."""

    async def stream_response(self, send: Send) -> None:
        with suppress(AntiphonError):
            await super().stream_response(send)


@dataclass(frozen=True)
class Exchange:
    http: Request
    service: Service
    metrics: Callable[[], Metrics]
    cleanup: AsyncExitStack

    async def start(self, request: requests.Request) -> tuple[Started, AsyncIterator[Event]]:
        """Returns once the request is accepted, so that a refusal can still be an HTTP status."""
        events = self.metrics().watch(self.service.worker.run(request))
        await self.cleanup.enter_async_context(aclosing(events))
        started = await anext(events)
        assert isinstance(started, Started)
        return started, events

    def event_stream(
        self, payloads: AsyncIterator[Json], ends_with_done: bool = True, named: bool = False
    ) -> Response:
        async def lines() -> AsyncIterator[str]:
            try:
                async for payload in payloads:
                    yield _event(payload, named)
            except AntiphonError as error:
                yield _event(error_body(error, self.service.omni))
            if ends_with_done:
                yield "data: [DONE]\n\n"

        return StreamingResponse(
            lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )


async def _current(http: Request) -> Exchange:
    return Exchange(http, http.app.state.service, http.app.state.metrics, http.scope["cleanup"])


Current = Annotated[Exchange, Depends(_current)]


class Lifetime:
    """Middleware. It reads the body itself, so that whatever it hears afterwards is a hang-up."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        replay: asyncio.Queue[Message] = asyncio.Queue()
        try:
            if not await self._read_body(scope, receive, replay):
                return None
        except BodyTooLarge as error:
            return await error_response(error, self._service.omni)(scope, receive, send)

        async def answer() -> None:
            async with AsyncExitStack() as scope["cleanup"]:
                await self._app(scope, replay.get, noting_the_end)
            listening.cancel()  # A response that broke off has had no end.

        async def noting_the_end(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                listening.cancel()  # The end of a response looks like a hang-up too.
            await send(message)
            await asyncio.sleep(0)  # Sending need not pause, and a lost connection shows only in a pause.

        async def listen() -> None:
            await receive()
            answering.cancel()

        async with asyncio.TaskGroup() as both:
            answering, listening = both.create_task(answer()), both.create_task(listen())

    async def _read_body(self, scope: Scope, receive: Receive, replay: asyncio.Queue[Message]) -> bool:
        most = self._service.limits.max_body_bytes
        declared, received = int(dict(scope["headers"]).get(b"content-length", 0)), 0
        while max(declared, received) <= most:
            message = await receive()
            if message["type"] == "http.disconnect":
                return False
            received += len(message.get("body", b""))
            replay.put_nowait(message)
            if not message.get("more_body") and received <= most:
                return True
        raise BodyTooLarge(f"The request body is over the limit of {most:,} bytes (--max-body-bytes).")
