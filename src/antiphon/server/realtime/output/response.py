"""One response: a draft's events become the protocol's items, parts and deltas."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from antiphon.logs import explained
from antiphon.media.convert import Converter
from antiphon.protocol.events import AudioDelta, CallDelta, Finished, Started, TextDelta
from antiphon.protocol.parts import Samples
from antiphon.server.exchange import error_body
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.outbox import AudioChunk, new_id
from antiphon.server.realtime.output.draft import Draft
from antiphon.server.realtime.output.fitting import Misfit
from antiphon.server.realtime.output.prompt import chat_request
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Settings
from antiphon.server.realtime.timeline import Timeline
from antiphon.server.schemas.fields import Json

_UNREAD_BYTES = 128 * 1024  # With more than this waiting for the client, the model waits too.


@dataclass
class Order:
    """What was asked for, and when."""

    settings: Settings
    items: Sequence[Item]
    is_in_band: bool = True
    is_whole_history: bool = True
    metadata: dict[str, str] | None = None
    began: float = field(default_factory=time.monotonic)
    turn_ended: float | None = None
    ahead: Draft | None = None  # Used if it answers the same prompt
    drafting: type[Draft] = Draft

    @property
    def answers_history(self) -> bool:
        return self.is_in_band and self.is_whole_history


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class Response:
    piece_seconds = 0.25  # Of audio in one delta

    def __init__(self, session: Session, order: Order) -> None:
        self.id = new_id("resp")
        self.order = order
        self.output: list[Item] = []
        self.done = asyncio.Event()
        self._session = session
        self._draft = order.ahead
        self._speaks = "audio" in order.settings.output_modalities
        self._text_event = "output_audio_transcript.delta" if self._speaks else "output_text.delta"
        self._spoken = order.settings.shown_output(session.service)
        self._rate = session.player.rate if session.player else order.settings.output_rate
        self._converter = Converter(self._rate, order.settings.audio.output.speed)
        self._message: Item | None = None
        self._calls: dict[int, Item] = {}
        self._first_audio_at: float | None = None
        self._input_tokens = self._output_tokens = self._cached_tokens = 0
        session.emit("response.created", response=self._shown("in_progress", None))
        self._task = session.spawn(self._run())

    def cancel(self, reason: str) -> None:
        """Nothing of this response is sent after this returns."""
        if not self.done.is_set():
            self._task.cancel()
            self._finish("cancelled", {"reason": reason})

    async def _run(self) -> None:
        try:
            finished = await self._relay()
            await self._speak(self._converter.close(), None)
        except Exception as error:
            if isinstance(error, Misfit):
                self._session.history.remove(error.items)
            self._finish("failed", error_body(explained(error)))
        else:
            if not self.output:
                self._open_message()
            if self._message and self._message.timeline:
                self._message.timeline.end(self._message.text)
            is_cut = finished.reason == "length" or finished.speech_was_stopped
            details = {"reason": "max_output_tokens"} if is_cut else None
            self._finish("incomplete" if details else "completed", details)

    async def _relay(self) -> Finished:
        session, order = self._session, self.order
        if self._draft and self._draft.request != await chat_request(session, order.settings, order.items):
            self._draft.cancel()
            self._draft = None
        self._draft = self._draft or order.drafting(
            session, order.settings, order.items, order.answers_history
        )
        async for event in self._draft.events():
            await session.outbox.room(_UNREAD_BYTES)
            match event:
                case Started():
                    self._input_tokens = len(event.prompt_token_ids)
                    session.history.remove(self._draft.left_out if order.answers_history else ())
                case TextDelta():
                    self._write(event)
                case AudioDelta():
                    await self._speak(self._converter.write(event.samples, event.rate), event.says)
                case Finished():
                    finished, self._cached_tokens = event, event.cached_tokens
                    self._input_tokens += event.unseen_prompt_tokens
                    self._output_tokens += event.unseen_tokens
        return finished

    def _write(self, delta: TextDelta) -> None:
        self._output_tokens += 1
        if delta.text or delta.reasoning:
            message = self._open_message()
            message.text += delta.text
            message.reasoning += delta.reasoning
            if delta.reasoning:
                self._emit(self._text_event, message, delta="", reasoning=delta.reasoning)
            if delta.text:
                self._emit(self._text_event, message, delta=delta.text)
        for call in delta.calls:
            self._call(call)

    def _call(self, delta: CallDelta) -> None:
        if delta.index not in self._calls:
            self._calls[delta.index] = Item("function_call", call_id=new_id("call"), name=delta.name or "")
            self._open(self._calls[delta.index])
        call = self._calls[delta.index]
        call.text += delta.arguments
        if delta.arguments:
            self._emit("function_call_arguments.delta", call, delta=delta.arguments)

    async def _speak(self, samples: Samples, says: str | None) -> None:
        if not len(samples) and not says:
            return
        session, message, step = self._session, self._open_message(), int(self._rate * self.piece_seconds)
        timeline = message.timeline
        assert timeline
        if says:
            timeline.mark(timeline.seconds + len(samples) / self._rate, len(says))
        for start in range(0, len(samples), step):
            await session.outbox.room(_UNREAD_BYTES)
            piece = samples[start : start + step]
            self._first_audio_at = self._first_audio_at or time.monotonic()
            timeline.seconds += len(piece) / self._rate
            session.plays_until = max(session.plays_until, time.monotonic()) + len(piece) / self._rate
            if session.player:
                await session.player.play(self.id, message.id, piece)
            else:
                chunk = AudioChunk(piece, self._rate, self.order.settings.audio.output.format.type)
                self._emit("output_audio.delta", message, delta=chunk)

    def _emit(self, kind: str, item: Item, /, **fields: Any) -> None:
        place = {"call_id": item.call_id} if item.call_id else {"content_index": 0}
        index = self.output.index(item)
        self._session.emit(
            f"response.{kind}", response_id=self.id, item_id=item.id, output_index=index, **place, **fields
        )

    def _announce(self, stage: str, item: Item) -> None:
        index = self.output.index(item)
        self._session.emit(
            f"response.output_item.{stage}", response_id=self.id, output_index=index, item=item.shown()
        )
        self._session.history.announce(stage, item)

    def _part(self, message: Item) -> Json:
        return (
            {"type": "audio", "transcript": message.text}
            if self._speaks
            else {"type": "text", "text": message.text}
        )

    def _open_message(self) -> Item:
        if not self._message:
            awaits = self.order.settings.playback_commit_policy == "ack_only" and not self._session.player
            self._message = Item("assistant", timeline=Timeline(awaits) if self._speaks else None)
            self._open(self._message)
            self._emit("content_part.added", self._message, part=self._part(self._message))
        return self._message

    def _open(self, item: Item) -> None:
        """It goes after what it answers, even if more has been added since."""
        history, order = self._session.history, self.order
        if not self.output:
            item.id = order.settings.first_item_id(self.id)
        if order.is_in_band:
            known = {*order.items, *self.output} if order.is_whole_history else ()
            places = [index + 1 for index, each in enumerate(history.items) if each in known]
            history.add(item, max(places, default=None))
        item.status, item.response_id = "in_progress", self.id
        self.output.append(item)
        self._announce("added", item)

    def _close(self, item: Item, status: str) -> None:
        is_whole_call = item.kind == "function_call" and _is_json(item.text)
        is_whole = status == "completed" or (status == "incomplete" and is_whole_call)
        item.status = "completed" if is_whole else "incomplete"
        if item.kind == "function_call":
            if is_whole:  # This event has no status, and some clients make the call when it comes.
                self._emit("function_call_arguments.done", item, name=item.name, arguments=item.text)
        else:
            if self._speaks:
                self._emit("output_audio.done", item)
                self._emit("output_audio_transcript.done", item, transcript=item.text)
            else:
                self._emit("output_text.done", item, text=item.text)
            self._emit("content_part.done", item, part=self._part(item))
        self._announce("done", item)

    def _finish(self, status: str, details: Json | None) -> None:
        if self._draft:
            self._draft.cancel()
        for item in self.output:
            self._close(item, status)
        usage = {
            "input_tokens": self._input_tokens,
            "output_tokens": self._output_tokens,
            "total_tokens": self._input_tokens + self._output_tokens,
            "input_token_details": {"cached_tokens": self._cached_tokens},
            "output_token_details": {"text_tokens": self._output_tokens, "audio_tokens": 0},
        }
        shown = self._shown(status, details and {"type": status} | details)
        self._session.emit("response.done", response=shown | {"usage": usage, "timings": self._timings()})
        if (message := self._message) and message.timeline:  # Text runs ahead of speech.
            message.text = message.timeline.cut(message.text, message.timeline.seconds)
        for item in self.output:
            self._session.history.recount(item)
        if self._session.player:
            self._session.player.end(self.id)
        self.done.set()

    def _timings(self) -> dict[str, int | None]:
        order = self.order
        heard = [sound.transcribed_at or 0 for item in order.items for sound in item.sounds]
        moments = {
            "turn_ended": order.turn_ended,
            "heard": max((moment for moment in heard if moment >= order.began), default=None),
            "first_text": self._draft and self._draft.first_text_at,
            "first_audio": self._first_audio_at,
            "done": time.monotonic(),
        }
        return {name: round(1000 * (at - order.began)) if at else None for name, at in moments.items()}

    def _shown(self, status: str, details: Json | None) -> Json:
        session, settings = self._session, self.order.settings
        # Clients look for a call in the first place, so a message that only carried reasoning is left out.
        output = [item for item in self.output if item.call_id or item.text.strip() or not self._calls]
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": [item.shown() for item in output],
            "conversation_id": session.conversation_id if self.order.is_in_band else None,
            "output_modalities": ["audio" if self._speaks else "text"],
            "max_output_tokens": settings.max_output_tokens,
            "audio": {"output": {name: self._spoken[name] for name in ("format", "voice")}},
            "metadata": self.order.metadata,
            "usage": None,
        }
