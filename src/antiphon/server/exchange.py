"""What a route has of its request: a way to start work, to stream, and to fail in OpenAI's shape."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from antiphon.logs import explained
from antiphon.protocol import requests
from antiphon.protocol.errors import AntiphonError, Overloaded
from antiphon.protocol.events import Event, Started
from antiphon.server.admission import Ticket
from antiphon.server.conventions import OPENAI, Conventions
from antiphon.server.schemas.fields import Fields, Json, read_json_body
from antiphon.server.schemas.forms import read_form
from antiphon.server.service import Service

Body = TypeVar("Body", bound=Fields)


def error_body(error: AntiphonError, conventions: Conventions = OPENAI) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    kind = "rate_limit_error" if isinstance(error, Overloaded) else kind
    code = error.status if conventions.status_as_error_code else error.code
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


class _Refusal(JSONResponse):
    error: AntiphonError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["refusal"] = self.error.code, self.error.param  # For the log
        await super().__call__(scope, receive, send)


def error_response(error: AntiphonError, conventions: Conventions) -> Response:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if error.status == 408:
        headers["Connection"] = "close"
    response = _Refusal(error_body(error, conventions), error.status, headers)
    response.error = error
    return response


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
class Work:
    """An admitted request, whichever way it came. What it starts ends with `cleanup`."""

    service: Service
    cleanup: AsyncExitStack
    ticket: Ticket | None

    async def start(self, request: requests.Request) -> tuple[Started, AsyncIterator[Event]]:
        """Returns once the request is accepted, so that a refusal can still be an HTTP status."""
        events = await self.cleanup.enter_async_context(self.service.run(request, self.ticket))
        started = await anext(events)
        assert isinstance(started, Started)
        return started, events


@dataclass(frozen=True)
class Exchange(Work):
    http: Request

    async def start(self, request: requests.Request) -> tuple[Started, AsyncIterator[Event]]:
        begun = await super().start(request)
        self.http.scope["on_accepted"]()
        return begun

    async def read_json(self, kind: type[Body]) -> Body:
        return kind.of(self.service).read(read_json_body(await self.http.body()))

    async def read_form(self, kind: type[Body]) -> Body:
        kind = kind.of(self.service)
        return kind.read(await read_form(self.http, kind, self.service.limits.max_body_bytes))

    def event_stream(
        self, payloads: AsyncIterator[Json], ends_with_done: bool = True, named: bool = False
    ) -> Response:
        async def lines() -> AsyncIterator[str]:
            try:
                async for payload in payloads:
                    yield _event(payload, named)
            except Exception as error:
                yield _event(error_body(explained(error), self.service.conventions))
            if ends_with_done:
                yield "data: [DONE]\n\n"

        return StreamingResponse(
            lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )


async def _current(http: Request) -> Exchange:
    return Exchange(http.app.state.service, http.scope["cleanup"], http.scope.get("ticket"), http)


Current = Annotated[Exchange, Depends(_current)]
