"""The WebSocket at /v1/responses. Responses on one `stream_id` run in order, and those on others beside."""

import asyncio
import uuid
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from antiphon.logs import explained
from antiphon.protocol.errors import AntiphonError, LimitExceeded, NotFound
from antiphon.protocol.limits import MAX_EVENT_BYTES
from antiphon.server.exchange import Work, error_body
from antiphon.server.routes.responses.body import ResponseBody
from antiphon.server.routes.responses.reply import respond
from antiphon.server.routes.responses.store import Store
from antiphon.server.schemas.fields import Fields, Json, Name
from antiphon.server.sockets import Socket, accepted, first_of, read_event

router = APIRouter()
MAX_STREAMS = 64
MAX_UNANSWERED = 64


class _CreateEvent(Fields):
    type: Literal["response.create"]


class _Address(Fields):
    stream_id: Name | None = None


@dataclass
class _ResponseStream:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    unstored_id: str | None = None  # Its latest response, if only this socket may go on from it


class _ResponsesSocket:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._service = socket.service
        self._store: Store = socket.connection.app.state.responses.current()
        self._id = uuid.uuid4().hex
        self._streams: dict[str | None, _ResponseStream] = {}
        self._unanswered: dict[asyncio.Task[None], int] = {}  # To the sizes of their events

    async def run(self) -> None:
        socket = self._socket
        try:
            await first_of(
                socket.until_idle(self._service.limits.max_idle_seconds), socket.listen(self._take)
            )
            await socket.close(reason="No event came in time (--max-idle-seconds).")
        finally:
            for task in self._unanswered:
                task.cancel()
            await asyncio.gather(*self._unanswered, return_exceptions=True)
            for stream in self._streams.values():
                self._keep(stream, None)

    async def _take(self, message: str | bytes) -> None:
        name = None
        try:
            name = _Address.read(event := read_event(message)).stream_id
            _CreateEvent.read(event)
            body = ResponseBody.read(event)
            if name not in self._streams and len(self._streams) >= MAX_STREAMS:
                raise LimitExceeded(
                    f"The limit for a socket is {MAX_STREAMS} values of `stream_id`.", "stream_id"
                )
            if len(self._unanswered) >= MAX_UNANSWERED or sum(self._unanswered.values()) > MAX_EVENT_BYTES:
                raise LimitExceeded("Too much is unanswered on this socket: wait for a response to end.")
        except AntiphonError as error:
            return await self._refuse(error, name)
        task = asyncio.create_task(
            self._answer(body, name, self._streams.setdefault(name, _ResponseStream()))
        )
        self._unanswered[task] = len(message)
        task.add_done_callback(self._unanswered.pop)

    async def _answer(self, body: ResponseBody, name: str | None, stream: _ResponseStream) -> None:
        admission, reply = self._service.admission, None
        async with stream.turn, AsyncExitStack() as cleanup:
            cleanup.enter_context(self._socket.busy())
            try:
                admission.check_open()
                ticket = await cleanup.enter_async_context(admission.admit())
                work = Work(self._service, cleanup, ticket)
                reply, steps = await respond(work, body, self._store, self._id)
                async for step in steps:
                    if step["type"] in ("response.completed", "response.incomplete"):
                        self._keep(stream, None if body.store else reply.response["id"])
                    await self._send(step, name)
            except Exception as error:
                if not reply:
                    return await self._refuse(explained(error), name)
                for step in reply.fail(explained(error)):
                    if step["type"] != "error":  # Clients take it for the end, and the rest for the next's.
                        await self._send(step, name)

    def _keep(self, stream: _ResponseStream, response_id: str | None) -> None:
        if stream.unstored_id:
            with suppress(NotFound):
                self._store.delete(stream.unstored_id, self._id)
        stream.unstored_id = response_id

    async def _refuse(self, error: AntiphonError, name: str | None) -> None:
        if isinstance(error, NotFound) and error.param == "previous_response_id":
            error.code = "previous_response_not_found"  # Clients then send the whole conversation.
        await self._send({"type": "error", "status": error.status} | error_body(error), name)

    async def _send(self, event: Json, name: str | None) -> None:
        with suppress(WebSocketDisconnect):  # `run` hears of the hang-up, and stops the work.
            await self._socket.send(event if name is None else event | {"stream_id": name})


@router.websocket("/v1/responses")
async def responses(connection: WebSocket) -> None:
    with connection.app.state.service.connection():
        async with accepted(connection) as socket:
            await _ResponsesSocket(socket).run()
