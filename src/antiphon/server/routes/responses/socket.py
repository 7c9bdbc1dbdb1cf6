"""The WebSocket at /v1/responses. Responses on one `stream_id` run in order, and those on others beside."""

import asyncio
import uuid
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from antiphon.executor.logs import explained
from antiphon.protocol.errors import AntiphonError, LimitExceeded, NotFound
from antiphon.protocol.limits import MAX_EVENT_BYTES
from antiphon.server.exchange import Work, error_body
from antiphon.server.middleware.auth import accept
from antiphon.server.realtime.conversation import read_event
from antiphon.server.routes.responses.answering import respond
from antiphon.server.routes.responses.body import ResponseBody
from antiphon.server.routes.responses.store import Store
from antiphon.server.schemas.fields import Fields, Json, Name
from antiphon.server.service import Service

router = APIRouter()
MAX_LANES = 64
MAX_UNANSWERED = 64


class _Envelope(Fields):
    type: Literal["response.create"]


class _Address(Fields):
    stream_id: Name | None = None


@dataclass
class _Lane:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    unstored_id: str | None = None  # Its latest response, if only this socket may go on from it


class _Responses:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._service: Service = socket.app.state.service
        self._store: Store = socket.app.state.responses.current()
        self._id = uuid.uuid4().hex
        self._lanes: dict[str | None, _Lane] = {}
        self._unanswered: dict[asyncio.Task[None], int] = {}  # To the sizes of their events
        self._idle = asyncio.timeout(self._service.limits.max_idle_seconds)

    async def run(self) -> None:
        try:
            async with self._idle:
                while (message := await self._socket.receive())["type"] == "websocket.receive":
                    await self._take(message.get("text") or message.get("bytes") or "")
        except TimeoutError:
            await self._socket.close(reason="No event came in time (--max-idle-seconds).")
        finally:
            for task in self._unanswered:
                task.cancel()
            await asyncio.gather(*self._unanswered, return_exceptions=True)
            for lane in self._lanes.values():
                self._keep(lane, None)

    async def _take(self, message: str | bytes) -> None:
        name = None
        try:
            name = _Address.read(event := read_event(message)).stream_id
            _Envelope.read(event)
            body = ResponseBody.read(event)
            if name not in self._lanes and len(self._lanes) >= MAX_LANES:
                raise LimitExceeded(
                    f"The limit for a socket is {MAX_LANES} values of `stream_id`.", "stream_id"
                )
            if len(self._unanswered) >= MAX_UNANSWERED or sum(self._unanswered.values()) > MAX_EVENT_BYTES:
                raise LimitExceeded("Too much is unanswered on this socket: wait for a response to end.")
        except AntiphonError as error:
            return await self._refuse(error, name)
        task = asyncio.create_task(self._answer(body, name, self._lanes.setdefault(name, _Lane())))
        self._unanswered[task] = len(message)
        task.add_done_callback(self._note_answered)
        self._idle.reschedule(None)

    def _note_answered(self, task: asyncio.Task[None]) -> None:
        del self._unanswered[task]
        if not self._unanswered:
            with suppress(RuntimeError):  # The socket has closed.
                self._idle.reschedule(task.get_loop().time() + self._service.limits.max_idle_seconds)

    async def _answer(self, body: ResponseBody, name: str | None, lane: _Lane) -> None:
        admission, reply = self._service.admission, None
        async with lane.turn, AsyncExitStack() as cleanup:
            try:
                admission.check_open()
                ticket = await cleanup.enter_async_context(admission.admit())
                work = Work(self._service, self._socket.app.state.metrics, cleanup, ticket)
                reply, steps = await respond(work, body, self._store, self._id)
                async for step in steps:
                    if step["type"] in ("response.completed", "response.incomplete"):
                        self._keep(lane, None if body.store else reply.response["id"])
                    await self._send(step, name)
            except Exception as error:
                if not reply:
                    return await self._refuse(explained(error), name)
                for step in reply.fail(explained(error)):
                    if step["type"] != "error":  # Clients take it for the end, and the rest for the next's.
                        await self._send(step, name)

    def _keep(self, lane: _Lane, response_id: str | None) -> None:
        if lane.unstored_id:
            with suppress(NotFound):
                self._store.delete(lane.unstored_id, self._id)
        lane.unstored_id = response_id

    async def _refuse(self, error: AntiphonError, name: str | None) -> None:
        if isinstance(error, NotFound) and error.param == "previous_response_id":
            error.code = "previous_response_not_found"  # Clients then send the whole conversation.
        await self._send({"type": "error", "status": error.status} | error_body(error, omni=False), name)

    async def _send(self, event: Json, name: str | None) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # `run` hears of the hang-up, and stops the work.
            await self._socket.send_json(event if name is None else event | {"stream_id": name})
        await asyncio.sleep(0)  # Sending need not pause.


@router.websocket("/v1/responses")
async def responses(socket: WebSocket) -> None:
    service: Service = socket.app.state.service
    with service.connection(), suppress(WebSocketDisconnect):
        await accept(socket)
        await _Responses(socket).run()
