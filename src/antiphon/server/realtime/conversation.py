"""A live conversation, whatever carries it: client events and sound go in, and server events come out."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, InstanceOf

from antiphon.logs import explained
from antiphon.media.fetch import decode_base64
from antiphon.media.raw import decode_raw
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.limits import MAX_MESSAGES, MAX_NAME_CHARS
from antiphon.protocol.parts import Samples
from antiphon.server.realtime.duplex.handler import DuplexHandler
from antiphon.server.realtime.input.handler import InputHandler
from antiphon.server.realtime.input.transcriber import Transcriber
from antiphon.server.realtime.input.turns import Turns
from antiphon.server.realtime.items import Item, ItemReader, Sound
from antiphon.server.realtime.outbox import Outbox, error_event
from antiphon.server.realtime.output.acknowledgements import acknowledge
from antiphon.server.realtime.output.draft import Draft
from antiphon.server.realtime.output.fitting import check_item, check_settings
from antiphon.server.realtime.output.recital import Recital, text_to_recite
from antiphon.server.realtime.output.responder import Responder
from antiphon.server.realtime.output.response import Order
from antiphon.server.realtime.session import Player, Session
from antiphon.server.realtime.settings import Rate, Settings
from antiphon.server.schemas.fields import Fields, Json, Name, blaming
from antiphon.server.service import Service
from antiphon.server.sockets import read_event

_UNREAD_BYTES = 2**20  # With more than this waiting for the client, its own events wait too.
_CHANGES_HISTORY = {f"conversation.item.{verb}" for verb in ("create", "delete", "truncate")}
_Short = Annotated[str, Field(max_length=512)]


class _ItemReference(Fields):
    id: Name


class _Append(Fields):
    audio: str | InstanceOf[np.ndarray]  # Samples, if the format is one that only a dialect knows
    sample_rate_hz: Rate | None = None


class _CreateItem(Fields):
    item: Json
    previous_item_id: Name | None = None


class _Named(Fields):
    item_id: Name


class _Truncate(_Named):
    content_index: Literal[0] = 0
    audio_end_ms: int = Field(ge=0)


class _CancelResponse(Fields):
    response_id: Name | None = None


class _ResponseOptions(Fields):
    conversation: Literal["auto", "none"] = "auto"
    input: list[Any] | None = Field(None, max_length=MAX_MESSAGES)
    metadata: dict[_Short, _Short] | None = Field(None, max_length=16)


class Conversation:
    """Holds one of the server's places from its creation, which may be refused, until `close`."""

    _settings_type = Settings
    _turn_handler, _duplex_handler = InputHandler, DuplexHandler
    # These are vLLM-Omni's, and OpenAI's clients would not know them.
    _withheld = frozenset({"response.listen", "response.speak", "overlap.decision", "session.closed"})

    def __init__(self, service: Service, settings: Any, player: Player | None = None) -> None:
        self._service = service
        initial, outbox = self._settings_type.initial(service, settings), Outbox(self._withheld)
        self._session = session = Session(service, initial, outbox, player)
        self.id, self.emit = session.id, session.emit
        self._responder, self._transcriber = Responder(session), Transcriber(session)
        self._turns = Turns(session, self._responder, self._transcriber)
        self._handler = self._turn_handler(session, self._responder, self._turns)
        self._choose_handler()
        self._active_at, self._pending_byte = time.monotonic(), b""
        self._unread_since = math.inf  # Of the event that is being sent
        self._place = ExitStack()
        self._place.enter_context(service.connection())
        self._show_session("created")

    def close(self) -> None:
        self._place.close()
        self._session.close()

    async def events(self) -> AsyncIterator[Json]:
        """In GA's dialect, without end. A reader that falls behind slows only this conversation."""
        async for event in self._session.outbox:
            self._active_at = self._unread_since = time.monotonic()
            yield event
            self._unread_since = math.inf

    async def until_idle(self) -> str:
        """Returns the reason to hang up, once no event has passed, or none been read, for too long."""
        while True:
            most = min(
                self._service.limits.max_idle_seconds, self._session.settings.idle_timeout_s or math.inf
            )
            if (left := min(self._active_at, self._unread_since) + most - time.monotonic()) <= 0:
                return f"The conversation was idle for {most:g} seconds."
            await asyncio.sleep(min(left, 1))  # The setting may change.

    @contextmanager
    def reporting(self, cause: Any = None) -> Iterator[None]:
        """A failure inside becomes an `error` event."""
        try:
            yield
        except Exception as error:
            self._session.outbox.add(
                error_event(explained(error), cause[:MAX_NAME_CHARS] if isinstance(cause, str) else None)
            )

    async def hear(self, samples: Samples, rate: int) -> None:
        """From a microphone that never stops."""
        await self._session.outbox.room(_UNREAD_BYTES)
        with self.reporting():
            await self._handler.hear(samples, rate)

    async def receive(self, *events: Json) -> bool:
        """Obeys them in order, and is false once one is refused. One call must end before the next begins."""
        await self._session.outbox.room(_UNREAD_BYTES)
        self._active_at = time.monotonic()
        with self.reporting(events[0].get("event_id") if events else None):
            for event in events:
                settings = self._session.settings
                with self._responder.holding_up_client():
                    await self._obey(event)
                if event["type"] in _CHANGES_HISTORY or self._session.settings != settings:
                    self._turns.reconsider()
            return True
        return False

    async def take(self, obey: Callable[[Json], Awaitable[object]], message: str | bytes) -> None:
        """Reads a client's message once there is room for it. `obey` passes its event on to `receive`."""
        await asyncio.sleep(0)  # A flood of events must not keep the event loop.
        await self._session.outbox.room(_UNREAD_BYTES)
        await self._transcriber.keep_up()
        with self.reporting():
            await obey(read_event(message))

    @property
    def settings(self) -> Settings:
        return self._session.settings

    def _choose_handler(self) -> None:
        kind = self._duplex_handler if self.settings.is_duplex(self._service) else self._turn_handler
        if type(self._handler) is not kind:
            self._handler = kind(self._session, self._responder, self._turns)
        self._turns.may_answer = kind.answers_items

    async def _obey(self, event: Json) -> None:
        session = self._session
        if not isinstance(kind := event.get("type"), str):
            raise InvalidRequest("An event's `type` must be a string.", "type", "invalid_event")
        if await self._handler.obey(event):
            return
        match kind:
            case "session.update":
                settings = session.settings.updated(self._service, event.get("session"))
                self._handler.admit(settings)
                await session.fetch_reference(settings.ref_audio)
                await check_settings(session, settings)
                session.settings = settings
                self._choose_handler()
                self._show_session("updated")
            case "input_audio_buffer.append":
                await self._append(event)
            case "input_audio_buffer.commit":
                self._pending_byte = b""
                await self._handler.commit(event)
            case "input_audio_buffer.clear":
                self._turns.clear()
                self._pending_byte = b""
                self.emit("input_audio_buffer.cleared")
            case "conversation.item.create":
                await self._create(_CreateItem.read(event))
            case "conversation.item.retrieve":
                await self._retrieve(session.history.find(_Named.read(event).item_id))
            case "conversation.item.delete":
                item = session.history.find(_Named.read(event).item_id)
                self._responder.stop_writing(item)
                session.history.remove([item])
            case "conversation.item.truncate":
                self._truncate(_Truncate.read(event))
            case "response.create":
                self._responder.forget_barge_in()  # The next cancel is for this response.
                await self._respond(event.get("response") or {})
            case "response.cancel":
                response_id = _CancelResponse.read(event).response_id
                if not (response_id or self._responder.expects_late_cancel):
                    self._turns.open_owed_response()
                self._responder.cancel(response_id)
            case "output_audio_buffer.clear" if session.player:
                self._responder.interrupt("client_cancelled")
            case "playback.ack":
                acknowledge(session, self._responder, event)
            case _:
                raise InvalidRequest(f"{kind[:100]!r} is not a type of event here.", "type", "invalid_event")

    def _show_session(self, stage: str) -> None:
        session = self._session
        self.emit(f"session.{stage}", session={"id": session.id} | session.settings.shown(self._service))

    def _decode(self, audio: str) -> Samples:
        encoding = self._session.settings.audio.input.format.type
        with blaming("audio"):
            data = self._pending_byte + decode_base64(audio)
        self._pending_byte = data[-1:] if encoding == "audio/pcm" and len(data) % 2 else b""
        return decode_raw(data, encoding)

    async def _append(self, given: Json) -> None:
        event, settings = _Append.read(given), self._session.settings
        samples = self._decode(event.audio) if isinstance(event.audio, str) else event.audio
        rate = event.sample_rate_hz or settings.input_rate(self._service)
        await self._handler.append(samples, rate, given)

    async def _create(self, event: _CreateItem) -> None:
        settings, history = self._session.settings, self._session.history
        item = await ItemReader(self._service, settings).read(event.item, "item")
        history.check_names(item)
        previous = event.previous_item_id
        after = None if previous in (None, "root") else history.find(str(previous), "previous_item_id")
        await check_item(self._session, item, self._handler.answers_items)
        history.make_room(item, settings.may_forget)
        index = history.index(after) + 1 if after and after in history else 0
        history.add(item, None if previous is None else index)
        history.announce("added", item)
        history.announce("done", item)
        self._transcriber.report(item)
        self._handler.notice(item)

    async def _retrieve(self, item: Item) -> None:
        shown = item.shown()
        for part, content in zip(item.parts, shown.get("content", ()), strict=False):
            if isinstance(part, Sound):
                content["audio"] = await self._service.decode(
                    part.encoded, self._service, self._session.settings
                )
        self.emit("conversation.item.retrieved", item=shown)

    def _truncate(self, event: _Truncate) -> None:
        item = self._session.history.find(event.item_id)
        if not item.timeline:
            raise InvalidRequest(
                "Only the assistant's audio can be truncated.", "item_id", "unsupported_content_type"
            )
        if event.audio_end_ms > (length := math.ceil(1000 * item.timeline.seconds)):
            raise InvalidRequest(
                f"Audio content of {length}ms is already shorter than {event.audio_end_ms}ms.", "audio_end_ms"
            )
        self._responder.truncate(item, event.audio_end_ms)
        self._session.plays_until = 0  # The client has stopped playing.

    async def _respond(self, given: Any) -> None:
        session, options, began = self._session, _ResponseOptions.read(given, "response"), time.monotonic()
        if session.settings.type == "transcription":
            raise InvalidRequest("A transcription session has no responses.", "type")
        if text := text_to_recite(self._service, given):
            settings = session.settings.updated(self._service, given | {"instructions": None}, "response")
            items = [Item("user", parts=(text,))]
        else:
            self._service.check_prompt_size("response")
            settings = session.settings.updated(self._service, given, "response")
            items = await session.history.gather(self._read_input(options, settings), "response.input")
        is_whole, is_in_band = options.input is None, options.conversation == "auto"
        if is_in_band and not self._responder.current:  # For the answer
            session.history.make_room(Item("assistant"), settings.may_forget)
        items = list(session.history.items) if is_whole else items
        drafting = Recital if text else Draft
        self._responder.start(
            Order(settings, items, is_in_band, is_whole, options.metadata, began, drafting=drafting)
        )
        if is_in_band:
            self._turns.leave_unanswered()
        self._transcriber.transcribe_for_prompt(items)  # Recordings in `input` have no words yet.

    async def _read_input(self, options: _ResponseOptions, settings: Settings) -> AsyncIterator[Item]:
        reader = ItemReader(self._service, settings)
        for index, entry in enumerate(options.input or ()):
            where = f"response.input.{index}"
            if isinstance(entry, Mapping) and entry.get("type") == "item_reference":
                yield self._session.history.find(_ItemReference.read(entry, where).id, f"{where}.id")
            else:
                # It is in no round, so it joins the messages on both sides.
                yield replace(await reader.read(entry, where), round=math.nan)
