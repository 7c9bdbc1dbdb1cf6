"""The WebSocket at `/v1/realtime?duplex=1`, whose conversation outlives a lost connection."""

import asyncio
import json
import secrets
from collections import deque
from contextlib import suppress

from fastapi import WebSocket, WebSocketDisconnect

from antiphon.executor.tenant import TENANT
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.parts import INPUT_RATE
from antiphon.server.realtime.conversation import Conversation, read_event
from antiphon.server.realtime.dialects.omni_duplex import DuplexDialect
from antiphon.server.realtime.outbox import error_event
from antiphon.server.schemas.fields import Fields, Json, Name

_GRACE_SECONDS = 30  # For a client to come back
_JOURNAL_CHARS = 4 * 2**20
_CLOSING_SECONDS = 5
_NORMAL, _REFUSED, _TRY_LATER = 1000, 1008, 1013
_DEFAULTS = {"turn_detection": None, "sample_rate_hz": INPUT_RATE, "duplex": True}
_lines: dict[tuple[str, str], "_Line"] = {}  # By tenant and id


class _Resume(Fields):
    session_id: Name
    resume_token: Name
    last_received_server_event_seq: int = 0


class _EventAck(Fields):
    server_event_seq: int


async def _read(socket: WebSocket) -> str | bytes:
    if (message := await socket.receive())["type"] != "websocket.receive":
        raise WebSocketDisconnect(message.get("code", _NORMAL))
    return message.get("text") or message.get("bytes") or ""


class _Line:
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
        _lines[self._name] = self

    def close(self) -> None:
        _lines.pop(self._name, None)
        self._conversation.close()

    def resume(self, given: _Resume) -> Json:
        """The answer, which is `session.resumed` if the line is now the asker's."""
        if not secrets.compare_digest(given.resume_token.encode(), self._token.encode()):
            raise InvalidRequest(
                "The `resume_token` is not this session's latest.", "resume_token", "invalid_resume_token"
            )
        named = {"session_id": self._conversation.id}
        if not 0 <= self._numbered - given.last_received_server_event_seq <= len(self._journal):
            return named | {"type": "session.resync_required", "reason": "journal_gap"}
        self._replaced.set()
        self._token, self._generation, self._replaced = (
            secrets.token_urlsafe(),
            self._generation + 1,
            asyncio.Event(),
        )
        return named | {"type": "session.resumed"} | self._credentials()

    def _credentials(self) -> Json:
        return {"resume_token": self._token, "attachment_generation": self._generation}

    async def serve(self, socket: WebSocket, first: Json | None, received: int = 0) -> None:
        """`first` is the event that opened the session, or the answer that resumed it."""
        replaced, is_over, last_word = self._replaced, False, None
        async with self._holding:
            if self._expiry:
                self._expiry.cancel()
            self._sent, is_resumed = received, self._generation > 1
            listening = self._listen(socket, None if is_resumed else first)
            works = (
                listening,
                self._tell(socket, first if is_resumed else None),
                self._conversation.until_idle(),
                replaced.wait(),
            )
            tasks = [asyncio.create_task(work) for work in works]
            idling = tasks[2]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                losses = [error for task in done if (error := task.exception())]
                if replaced.is_set():
                    last_word = {"type": "session.replaced"}
                elif idling in done:
                    last_word, is_over = {"type": "session.expired", "reason": "idle_ttl_expired"}, True
                else:
                    is_over = self._is_closing or not losses
            finally:
                for task in tasks:
                    task.cancel()
                if is_over:
                    self.close()
                else:
                    self._expiry = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self.close)
        with suppress(TimeoutError, RuntimeError):  # The client may have stopped reading, or gone.
            async with asyncio.timeout(_CLOSING_SECONDS):
                if last_word:
                    await socket.send_json(last_word | {"session_id": self._conversation.id})
                await socket.close(_NORMAL)

    async def _listen(self, socket: WebSocket, opening: Json | None) -> None:
        conversation = self._conversation
        if opening:
            await self._obey(opening)
        while True:
            message = await _read(socket)
            await conversation.keep_up()
            with conversation.reporting():
                await self._obey(read_event(message))
            del message  # Or a client that falls silent would leave it in memory.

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

    async def _tell(self, socket: WebSocket, greeting: Json | None) -> None:
        if greeting:
            await socket.send_json(greeting)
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

    async def _catch_up(self, socket: WebSocket) -> None:
        while self._sent < self._numbered:
            await socket.send_text(self._journal[self._sent - self._numbered])
            self._sent += 1
            await asyncio.sleep(0)  # Sending need not pause, and a lost connection shows only in a pause.
        while self._journal_chars > _JOURNAL_CHARS:
            self._journal_chars -= len(self._journal.popleft())


async def serve_duplex(socket: WebSocket, settings: Json) -> None:
    """The first event opens or resumes a session, unless the address names a model."""
    query, info = socket.query_params, socket.app.state.service.info
    dialect = DuplexDialect(info)
    settings = _DEFAULTS | ({} if info.is_duplex else {"auto_response": False}) | settings
    try:
        first: Json | None = None
        if not query.get("model") or query.get("autostart") in ("0", "false") or query.get("resume"):
            async with asyncio.timeout(_GRACE_SECONDS):
                first = read_event(await _read(socket))
        if first and first.get("type") == "session.resume":
            given = _Resume.read(first)
            if not (line := _lines.get((TENANT.get(), given.session_id))):
                raise InvalidRequest("That session has ended.", "session_id", "session_resume_expired")
            if (answer := line.resume(given))["type"] != "session.resumed":
                await socket.send_json(answer)
                return await socket.close(_REFUSED)
            return await line.serve(socket, answer, given.last_received_server_event_seq)
        opening = dialect.session(first.get("session")) if first else None
        conversation = Conversation(socket, settings | (opening if isinstance(opening, dict) else {}))
    except TimeoutError:
        return await socket.close(_REFUSED, "No session.update came.")
    except AntiphonError as error:
        await socket.send_json(error_event(error))
        return await socket.close(_REFUSED if error.status < 500 else _TRY_LATER, error.code)
    dialect.accept()
    await _Line(conversation, dialect).serve(socket, first)
