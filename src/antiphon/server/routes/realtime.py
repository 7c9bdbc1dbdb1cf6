"""The WebSocket at `/v1/realtime`. Its handshake chooses the dialect."""

from contextlib import AbstractContextManager, closing
from functools import partial

from fastapi import APIRouter, WebSocket

from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.info import Task
from antiphon.server.middleware.auth import offered_key
from antiphon.server.realtime.conversation import Conversation
from antiphon.server.realtime.dialects.omni_turns import TurnMode
from antiphon.server.realtime.dialects.openai import Beta, Dialect
from antiphon.server.realtime.dialects.resumable import serve_duplex
from antiphon.server.realtime.outbox import error_event
from antiphon.server.routes.calls import find_call
from antiphon.server.schemas.fields import Json
from antiphon.server.sockets import Socket, accepted, first_of
from antiphon.server.stores.client_secrets import settings_for
from antiphon.server.webrtc.sideband import Sideband

router = APIRouter()


def _is_beta(connection: WebSocket) -> bool:
    header, protocols = connection.headers.get("openai-beta", ""), connection.scope["subprotocols"]
    return "realtime=v1" in header or "openai-beta.realtime-v1" in protocols


def _asks_for_duplex(connection: WebSocket) -> bool:
    query, scope = connection.query_params, connection.scope
    is_openai = _is_beta(connection) or "realtime" in scope["subprotocols"] or "intent" in query
    is_usual = connection.app.state.service.worker.config.session_mode == "duplex" and not is_openai
    is_usual |= scope["path"] == "/v1/duplex"
    return query.get("duplex", "1" * is_usual) in ("1", "true", "on")


def _settings(connection: WebSocket) -> Json:
    query = connection.query_params
    settings: Json = {"model": query.get("model")}
    if query.get("duplex") in ("0", "false", "off"):
        settings["auto_response"] = False
    if query.get("intent") == "transcription":
        settings["type"] = "transcription"
    elif _is_beta(connection) and connection.app.state.service.info.does(Task.GENERATE):
        settings["type"] = "realtime"
    return settings | settings_for(offered_key(connection))


def _open(socket: Socket, call_id: str | None) -> AbstractContextManager[Conversation | Sideband]:
    if call_id:
        return find_call(call_id).join()
    return closing(Conversation(socket.service, _settings(socket.connection)))


async def _carry(socket: Socket, conversation: Conversation | Sideband) -> str | None:
    """Returns the reason to hang up."""
    dialect = Beta() if _is_beta(socket.connection) else Dialect()

    async def obey(event: Json) -> None:
        nonlocal dialect
        may_switch = isinstance(conversation, Conversation) and not isinstance(dialect, TurnMode)
        if may_switch and TurnMode.is_chosen_by(event):
            dialect = TurnMode(socket.service.info)
        await conversation.receive(*dialect.inward(event))

    async def tell() -> None:
        async for event in conversation.events():
            for translated in dialect.outward(event):
                await socket.send(translated)

    return await first_of(conversation.until_idle(), socket.listen(partial(conversation.take, obey)), tell())


@router.websocket("/v1/realtime")
@router.websocket("/v1/duplex")
async def realtime(connection: WebSocket) -> None:
    call_id = connection.query_params.get("call_id")
    async with accepted(connection) as socket:
        try:
            if not call_id and _asks_for_duplex(connection):
                return await serve_duplex(socket, _settings(connection))
            with _open(socket, call_id) as conversation:
                reason = await _carry(socket, conversation)
        except AntiphonError as error:
            return await socket.refuse(error, error_event(error))
        await socket.close(reason=reason)
