"""The WebSocket at `/v1/realtime`."""

import asyncio
import json
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from antiphon.protocol.errors import AntiphonError
from antiphon.server.middleware.auth import accept, offered_key
from antiphon.server.realtime.conversation import Conversation, read_event
from antiphon.server.realtime.dialects.omni_turns import TurnMode
from antiphon.server.realtime.dialects.openai import Beta, Dialect
from antiphon.server.realtime.dialects.resumable import serve_duplex
from antiphon.server.realtime.outbox import error_event
from antiphon.server.routes.calls import join
from antiphon.server.schemas.fields import Json
from antiphon.server.stores.client_secrets import settings_for
from antiphon.server.webrtc.sideband import Sideband

router = APIRouter()
_NORMAL, _REFUSED, _TRY_LATER = 1000, 1008, 1013
_CLOSING_SECONDS = 5


class _Line:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._protocols = socket.scope["subprotocols"]
        beta = socket.headers.get("openai-beta", "")
        is_beta = "realtime=v1" in beta or "openai-beta.realtime-v1" in self._protocols
        self._dialect = Beta() if is_beta else Dialect()
        is_openai = is_beta or "realtime" in self._protocols or "intent" in socket.query_params
        is_usual = socket.app.state.service.worker.config.session_mode == "duplex" and not is_openai
        is_usual |= socket.scope["path"] == "/v1/duplex"
        self._asks_for_duplex = socket.query_params.get("duplex", "1" * is_usual) in ("1", "true", "on")

    async def serve(self) -> None:
        socket = self._socket
        await accept(socket)
        try:
            call_id = socket.query_params.get("call_id")
            if not call_id and self._asks_for_duplex:
                return await serve_duplex(socket, self._settings())
            conversation = join(call_id) if call_id else Conversation(socket, self._settings())
        except AntiphonError as error:  # A page cannot read the body of a refused handshake.
            await self._send(error_event(error))
            return await socket.close(_REFUSED if error.status < 500 else _TRY_LATER, error.code)
        with conversation:
            works = (
                conversation.until_idle(),
                self._listen(conversation),
                self._tell(conversation),
            )
            tasks: list[asyncio.Task[str | None]] = [asyncio.create_task(work) for work in works]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        for task in done:
            if reason := task.result():
                with suppress(TimeoutError):  # The client may have stopped reading.
                    await asyncio.wait_for(socket.close(_NORMAL, reason), _CLOSING_SECONDS)

    def _settings(self) -> Json:
        query = self._socket.query_params
        settings: Json = {"model": query.get("model")}
        if query.get("duplex") in ("0", "false", "off"):
            settings["auto_response"] = False
        if query.get("intent") == "transcription":
            settings["type"] = "transcription"
        elif isinstance(self._dialect, Beta) and self._socket.app.state.service.info.max_model_len:
            settings["type"] = "realtime"
        return settings | settings_for(offered_key(self._socket))

    async def _listen(self, conversation: Conversation | Sideband) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            await conversation.keep_up()
            with conversation.reporting():
                await self._obey(conversation, read_event(message.get("text") or message.get("bytes") or ""))
            del message  # Or a client that falls silent would leave it in memory.

    async def _obey(self, conversation: Conversation | Sideband, event: Json) -> None:
        may_switch = isinstance(conversation, Conversation) and not isinstance(self._dialect, TurnMode)
        if may_switch and TurnMode.is_chosen_by(event):
            self._dialect = TurnMode(self._socket.app.state.service.info)
        await conversation.receive(*self._dialect.inward(event))

    async def _tell(self, conversation: Conversation | Sideband) -> None:
        with suppress(WebSocketDisconnect):
            async for event in conversation.events():
                await self._send(event)

    async def _send(self, event: Json) -> None:
        for translated in self._dialect.outward(event):
            await self._socket.send_text(json.dumps(translated, separators=(",", ":")))
            await asyncio.sleep(0)  # Sending need not pause, and a lost connection shows only in a pause.


@router.websocket("/v1/realtime")
@router.websocket("/v1/duplex")
async def realtime(socket: WebSocket) -> None:
    with suppress(WebSocketDisconnect):
        await _Line(socket).serve()
