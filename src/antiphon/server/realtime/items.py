"""The items of a conversation, as clients write them and as they are shown."""

import asyncio
import math
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import Field

from antiphon.media.convert import Converter
from antiphon.media.fetch import decode_base64
from antiphon.media.raw import decode_raw, encode_raw
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.events import Segment
from antiphon.protocol.limits import CHARS_PER_TOKEN, MAX_MESSAGES
from antiphon.protocol.parts import INPUT_RATE, Audio, Picture
from antiphon.server.realtime.outbox import new_id
from antiphon.server.realtime.settings import Settings
from antiphon.server.realtime.timeline import Timeline
from antiphon.server.replies.speech import to_base64
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.content import ContentPart
from antiphon.server.schemas.fields import Fields, Items, Json, blaming
from antiphon.server.service import Service

_MAX_ID_CHARS = 128


@dataclass(eq=False)
class Sound:
    """What a person said. Either its audio or its transcript may be missing."""

    audio: Audio | None
    transcript: str | None = None
    needs_transcript: bool = False  # The model is given its words in its place.
    transcription: asyncio.Task[None] | None = None
    segments: list[Segment] = field(default_factory=list)  # Of the transcript, if it was made here
    transcribed_at: float | None = None
    is_cut: bool = False  # The transcript may lack words.
    error: AntiphonError | None = None

    @classmethod
    def recorded(cls, service: Service, audio: Audio | None) -> Self:
        return cls(audio, needs_transcript=service.info.hears_by_transcript)

    def encoded(self, service: Service, settings: Settings) -> str | None:
        if not self.audio:
            return None
        converter, encoding = Converter(settings.input_rate(service)), settings.audio.input.format.type
        pieces = converter.write(self.audio.samples, INPUT_RATE), converter.close()
        return to_base64(b"".join(encode_raw(piece, encoding) for piece in pieces))


@dataclass(eq=False)
class Item:
    """What the assistant wrote, a call's arguments and a function's output are each a `text`."""

    kind: Literal["system", "user", "assistant", "function_call", "function_call_output"]
    id: str = field(default_factory=lambda: new_id("item"))
    parts: tuple[str | Picture | Sound, ...] = ()
    text: str = ""
    reasoning: str = ""
    call_id: str = ""
    name: str = ""
    status: str = "completed"
    response_id: str = ""  # If a response wrote it
    timeline: Timeline | None = None  # If the assistant spoke it
    round: float = math.inf  # Items that were first put to the model together share one.

    @property
    def sounds(self) -> list[Sound]:
        return [part for part in self.parts if isinstance(part, Sound)]

    @property
    def heard(self) -> str:
        """As much of the text as is known to have been played."""
        if not self.timeline or self.timeline.acknowledged >= self.timeline.seconds:
            return self.text
        return copy(self.timeline).cut(self.text, self.timeline.acknowledged)

    @property
    def chars(self) -> int:
        texts = [part.transcript if isinstance(part, Sound) else part for part in self.parts]
        return sum(len(text) for text in (*texts, self.text, self.reasoning) if isinstance(text, str))

    def shown(self) -> Json:
        head = {"id": self.id, "object": "realtime.item", "status": self.status}
        if self.kind == "function_call":
            return head | {
                "type": self.kind,
                "call_id": self.call_id,
                "name": self.name,
                "arguments": self.text,
            }
        if self.kind == "function_call_output":
            return head | {"type": self.kind, "call_id": self.call_id, "output": self.text}
        content = list(map(_shown_part, self.parts))
        if self.kind == "assistant" and (self.text or self.status != "in_progress"):
            spoken = {"type": "output_audio", "transcript": self.text}
            content = [spoken if self.timeline else {"type": "output_text", "text": self.text}]
        return head | {"type": "message", "role": self.kind, "content": content}


def _shown_part(part: str | Picture | Sound) -> Json:
    if isinstance(part, Sound):
        return {"type": "input_audio", "transcript": part.transcript}
    if isinstance(part, Picture):
        return {"type": "input_image", "detail": "high" if part.high_detail else "auto"}
    return {"type": "input_text", "text": part}


class _RealtimePart(ContentPart):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio", "text", "audio"]
    transcript: str | None = None
    audio: str | None = None


class _RealtimeItem(Fields):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    id: str = Field("", max_length=_MAX_ID_CHARS)
    role: Literal["system", "user", "assistant"] | None = None
    content: Items[_RealtimePart] | None = Field(None, max_length=MAX_MESSAGES)
    call_id: str | None = Field(None, max_length=_MAX_ID_CHARS)
    name: str | None = Field(None, max_length=_MAX_ID_CHARS)
    arguments: str | None = None
    output: str | None = None


def _required(fields: Fields, name: str, where: str) -> Any:
    if (value := getattr(fields, name)) is None:
        raise InvalidRequest(
            f"`{where}.{name}` is required.", f"{where}.{name}", "missing_required_parameter"
        )
    return value


class ItemReader:
    """Reads the items of one event, whose media count together towards the limits."""

    def __init__(self, service: Service, settings: Settings) -> None:
        self._service = service
        self._settings = settings
        self._attachments = Attachments(service, video_sound=False)

    async def read(self, given: Any, where: str) -> Item:
        body = _RealtimeItem.read(given, where)
        item = Item(_required(body, "role", where) if body.type == "message" else body.type)
        item.id = body.id or item.id
        texts = body.arguments, body.output, *(each.text or each.transcript for each in body.content or ())
        if (chars := sum(map(len, filter(None, texts)))) > CHARS_PER_TOKEN * self._service.info.max_model_len:
            self._service.check_prompt_size(where, chars=chars)
        if body.type == "function_call":
            item.name, item.text = _required(body, "name", where), _required(body, "arguments", where)
            item.call_id = body.call_id or new_id("call")
        elif body.type == "function_call_output":
            item.call_id, item.text = _required(body, "call_id", where), _required(body, "output", where)
        else:
            parts = []
            for index, content in enumerate(_required(body, "content", where)):
                with blaming(place := f"{where}.content.{index}"):
                    parts.append(await self._part(content, item.kind, place))
            if item.kind == "assistant":
                item.text = "\n".join(map(str, parts))
            else:
                item.parts = tuple(parts)
        return item

    async def _part(self, content: _RealtimePart, role: str, where: str) -> str | Picture | Sound:
        if role == "assistant" and content.type.endswith("audio"):
            return _required(content, "transcript", where)
        if role != "user" and not content.is_text:
            raise InvalidRequest(f"Only the user's messages may hold `{content.type}`.")
        if content.type.endswith("audio"):
            return await self._sound(content, where)
        self._attachments.expect(not content.is_text)
        _required(content, content.holder, where)
        part = await content.decoded(self._service, self._attachments)
        assert isinstance(part, str | Picture)
        return part

    async def _sound(self, content: _RealtimePart, where: str) -> Sound:
        """It has no header: the session's format says how to read it."""
        if not content.audio and content.transcript is not None:
            return Sound(None, content.transcript)
        self._attachments.expect(1)
        data = decode_base64(_required(content, "audio", where))
        samples = await self._service.decode(decode_raw, data, self._settings.audio.input.format.type)
        audio = await self._attachments.audio((samples, self._settings.input_rate(self._service)))
        return Sound.recorded(self._service, audio)
