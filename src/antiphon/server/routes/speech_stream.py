"""The WebSocket at /v1/audio/speech/stream: text comes in pieces, and speech goes out for each unit of it."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from antiphon.logs import explained
from antiphon.protocol.errors import AntiphonError, InvalidRequest, Unavailable
from antiphon.protocol.events import Event
from antiphon.server.routes.speech import SpeechOptions
from antiphon.server.schemas.fields import Json
from antiphon.server.sockets import Socket, accepted, first_of, read_event
from antiphon.text.speakable import ABBREVIATION

router = APIRouter()
_MESSAGE_BYTES = 64 * 2**20  # Over 20 minutes of WAV. Sending makes copies of each message.
_CLOSERS = r"""["'”’»)\]}』」）】]*"""
# An ASCII mark ends a unit only before a space, so that 3.14 and 1,000 stay whole.
_ENDS = {
    "none": re.compile("(?!)"),
    "sentence": re.compile(rf"[.!?]{_CLOSERS}\s|[。！？…।॥؟۔]+{_CLOSERS}"),
    "clause": re.compile(rf"[.!?,;]{_CLOSERS}\s|[。！？…।॥؟۔，；、،؛]+{_CLOSERS}"),
}
_LOOKBACK = 16  # Characters of earlier text in which an end may have begun


class _SessionConfig(SpeechOptions):
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"


class _SpeechSocket:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._service = socket.service
        self._inbox: asyncio.Queue[str | bytes] = asyncio.Queue(1)
        self._config: _SessionConfig | None = None
        self._text = ""
        self._utterance = self._sentence = 0
        self._is_admitted = False

    async def run(self) -> None:
        """It listens while it speaks, so that a hang-up stops the speech."""
        last_word = await first_of(self._answer(), self._until_idle(), self._socket.listen(self._inbox.put))
        await self._socket.close(last_word=last_word)

    async def _until_idle(self) -> Json:
        await self._socket.until_idle(self._service.limits.max_idle_seconds)
        return {"type": "error", "message": "No message came in time (--max-idle-seconds)."}

    async def _answer(self) -> None:
        while True:
            message = await self._inbox.get()
            with self._socket.busy():
                try:
                    if (event := read_event(message)).get("type") == "session.close":
                        return
                    await self._handle(event)
                except WebSocketDisconnect:
                    raise
                except Exception as error:
                    await self._send("error", message=explained(error).message)
                    if not self._config:
                        return

    async def _handle(self, event: Json) -> None:
        kind, text = event.get("type"), event.get("text", "")
        if kind == "session.config":
            if self._text or self._sentence:
                raise InvalidRequest("`session.config` cannot change an utterance: send `input.done` first.")
            config = _SessionConfig.read(event)
            config.known_voice(self._service)
            self._config = config
        elif not self._config:
            raise InvalidRequest("The first message must be `session.config`.")
        elif kind == "input.text" and isinstance(text, str):
            self._service.check_speech_size(self._text + text)
            for unit in self._complete_units(self._config, text):
                await self._say(self._config, unit)
        elif kind == "input.done":
            await self._say(self._config, self._text)
            await self._send("session.done", utterance_index=self._utterance, total_sentences=self._sentence)
            self._text, self._sentence, self._utterance = "", 0, self._utterance + 1
            self._is_admitted = False
        else:
            raise InvalidRequest(
                "Send `session.config`, `input.text` with a `text`, `input.done` or `session.close`."
            )

    def _complete_units(self, config: _SessionConfig, more: str) -> list[str]:
        text, start, units = self._text + more, 0, []
        for end in _ENDS[config.split_granularity].finditer(text, max(0, len(self._text) - _LOOKBACK)):
            last_word = text[max(start, end.end() - _LOOKBACK) : end.end()].split()[-1]
            if not ABBREVIATION.fullmatch(last_word):
                units.append(text[start : end.end()])
                start = end.end()
        self._text = text[start:]
        return units

    async def _say(self, config: _SessionConfig, text: str) -> None:
        if not any(map(str.isalnum, text)):
            return
        service, sent, failed = self._service, 0, False
        place = {"utterance_index": self._utterance, "sentence_index": self._sentence}
        facts = {
            "sentence_text": text.strip(),
            "format": config.response_format,
            "sample_rate": config.sample_rate,
        }
        await self._send("audio.start", **place, **facts)
        try:
            if not self._is_admitted:  # An utterance that has begun is not turned away.
                service.admission.check_open()
            async with nullcontext() if self._is_admitted else service.admission.admit() as ticket:
                if ticket:
                    ticket.is_live, self._is_admitted = config.stream_audio, True
                async with service.run(await config.typed(service, text), ticket) as events:
                    async for piece in config.pieces(events) if config.stream_audio else _one(config, events):
                        await self._socket.send(piece)
                        sent += len(piece)
        except AntiphonError as error:
            failed, advice = True, {"partial_audio": True, "action": "discard"} if sent else {}
            await self._send("error", message=error.message, **advice)
        self._sentence += 1
        await self._send("audio.done", **place, total_bytes=sent, error=failed)

    async def _send(self, kind: str, **fields: object) -> None:
        await self._socket.send({"type": kind, **fields})


async def _one(config: _SessionConfig, events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
    with await config.recorded(events) as file:
        while piece := file.read(_MESSAGE_BYTES):
            yield piece


@router.websocket("/v1/audio/speech/stream")
async def speech_stream(connection: WebSocket) -> None:
    async with accepted(connection) as socket:
        try:
            with socket.service.connection():
                await _SpeechSocket(socket).run()
        except Unavailable as error:
            await socket.refuse(error, {"type": "error", "message": error.message})
