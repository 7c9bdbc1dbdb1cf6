"""The WebSocket at `/v1/realtime?duplex=1`, whose conversation outlives a lost connection."""

import asyncio
import json
import secrets
from collections import deque
from contextlib import suppress
from functools import partial

from starlette.websockets import WebSocketDisconnect

from antiphon.protocol.caller import TENANT
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.parts import INPUT_RATE
from antiphon.server.realtime.conversation import Conversation
from antiphon.server.realtime.dialects.omni_conversation import OmniConversation
from antiphon.server.realtime.dialects.omni_duplex import DuplexDialect
from antiphon.server.schemas.fields import Fields, Json, Name
from antiphon.server.sockets import REFUSED, Socket, first_of, read_event

_GRACE_SECONDS = 30  # For a client to come back
_JOURNAL_CHARS = 4 * 2**20
_DEFAULTS = {"turn_detection": None, "sample_rate_hz": INPUT_RATE}
_sessions: dict[tuple[str, str], "_Resumable"] = {}  # By tenant and id


class _Resume(Fields):
    session_id: Name
    resume_token: Name
    last_received_server_event_seq: int = 0


class _EventAck(Fields):
    server_event_seq: int


async def _until_replaced(replaced: asyncio.Event) -> Json:
    await replaced.wait()
    return {"type": "session.replaced"}


class _Resumable:
    """Numbers its events and keeps the latest, so that a new socket can take up where the last left off."""

    def __init__(self, conversation: Conversation, dialect: DuplexDialect) -> None:
        self._conversation, self._dialect = conversation, dialect
        self._token, self._generation = secrets.token_urlsafe(), 1
        self._journal: deque[str] = deque()
        self._journal_chars = self._numbered = self._sent = 0
        self._replaced = asyncio.Event()
        self._holding = asyncio.Lock()
        self._expiry: asyncio.TimerHandle | None = None
        self._is_closing = False  # Its client need not wait to be told that it is closed.
        self._name = TENANT.get(), conversation.id
        _sessions[self._name] = self

    def close(self) -> None:
        _sessions.pop(self._name, None)
        self._conversation.close()

    def resume(self, given: _Resume) -> Json:
        """The answer, which is `session.resumed` if the session is now the asker's."""
        if not secrets.compare_digest(given.resume_token.encode(), self._token.encode()):
            raise InvalidRequest(
                "The `resume_token` is not this session's latest.", "resume_token", "invalid_resume_token"
            )
        named = {"session_id": self._conversation.id}
        if not 0 <= self._numbered - given.last_received_server_event_seq <= len(self._journal):
            return named | {"type": "session.resync_required", "reason": "journal_gap"}
        self._replaced.set()
        self._replaced = asyncio.Event()
        self._token = secrets.token_urlsafe()
        self._generation += 1
        return named | {"type": "session.resumed"} | self._credentials()

    def _credentials(self) -> Json:
        return {"resume_token": self._token, "attachment_generation": self._generation}

    async def serve(self, socket: Socket, first: Json | None, received: int = 0) -> None:
        """`first` is the event that opened the session, or the answer that resumed it."""
        conversation, replaced, is_over, last_word = self._conversation, self._replaced, False, None
        async with self._holding:
            if self._expiry:
                self._expiry.cancel()
            self._sent = received
            opening, greeting = (None, first) if self._generation > 1 else (first, None)
            works = self._until_idle(), self._tell(socket, greeting), self._listen(socket, opening)
            try:
                with suppress(WebSocketDisconnect):
                    last_word = await first_of(_until_replaced(replaced), *works)
                    is_over = True
            finally:
                if (is_over or self._is_closing) and not replaced.is_set():
                    self.close()
                else:
                    self._expiry = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self.close)
        await socket.close(last_word=last_word and last_word | {"session_id": conversation.id})

    async def _until_idle(self) -> Json:
        await self._conversation.until_idle()
        return {"type": "session.expired", "reason": "idle_ttl_expired"}

    async def _listen(self, socket: Socket, opening: Json | None) -> None:
        if opening:
            await self._obey(opening)
        await socket.listen(partial(self._conversation.take, self._obey))

    async def _obey(self, event: Json) -> None:
        conversation = self._conversation
        with conversation.reporting(event.get("event_id")):
            match event.get("type"):
                case "session.heartbeat":
                    conversation.emit("session.heartbeat_ack", session_id=conversation.id)
                case "session.event_ack":
                    unacknowledged = self._numbered - min(_EventAck.read(event).server_event_seq, self._sent)
                    while len(self._journal) > unacknowledged:
                        self._journal_chars -= len(self._journal.popleft())
                case "session.close":
                    self._is_closing = True
                    await conversation.receive({"type": "barge_in"})
                    conversation.emit("session.closed", session_id=conversation.id, reason="client_close")
                case _:
                    if await conversation.receive(*self._dialect.inward(event, conversation.settings)):
                        self._dialect.accept()

    async def _tell(self, socket: Socket, greeting: Json | None) -> None:
        if greeting:
            await socket.send(greeting)
        await self._catch_up(socket)
        async for event in self._conversation.events():
            event = event | self._credentials() if event["type"] == "session.created" else event
            for translated in self._dialect.outward(event):
                self._numbered += 1
                self._journal.append(json.dumps(translated | {"server_event_seq": self._numbered}))
                self._journal_chars += len(self._journal[-1])
            await self._catch_up(socket)
            if event["type"] == "session.closed":
                return

    async def _catch_up(self, socket: Socket) -> None:
        while self._sent < self._numbered:
            await socket.send(self._journal[self._sent - self._numbered])
            self._sent += 1
        while self._journal_chars > _JOURNAL_CHARS:
            self._journal_chars -= len(self._journal.popleft())


async def _resume(socket: Socket, given: _Resume) -> None:
    if not (session := _sessions.get((TENANT.get(), given.session_id))):
        raise InvalidRequest("That session has ended.", "session_id", "session_resume_expired")
    if (answer := session.resume(given))["type"] != "session.resumed":
        return await socket.close(REFUSED, last_word=answer)
    await session.serve(socket, answer, given.last_received_server_event_seq)


async def serve_duplex(socket: Socket, settings: Json) -> None:
    """The first event opens or resumes a session, unless the address names a model."""
    query, info = socket.connection.query_params, socket.service.info
    dialect = DuplexDialect(info)
    settings = _DEFAULTS | ({} if info.is_duplex else {"auto_response": False}) | settings
    first: Json | None = None
    if not query.get("model") or query.get("autostart") in ("0", "false") or query.get("resume"):
        try:
            first = read_event(await asyncio.wait_for(socket.read(), _GRACE_SECONDS))
        except TimeoutError:
            return await socket.close(REFUSED, "No session.update came.")
    if first and first.get("type") == "session.resume":
        return await _resume(socket, _Resume.read(first))
    if isinstance(opening := first and dialect.session(first.get("session")), dict):
        settings |= opening
    conversation = OmniConversation(socket.service, settings)
    dialect.accept()
    await _Resumable(conversation, dialect).serve(socket, first)
