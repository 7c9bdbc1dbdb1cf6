"""Content parts, roles and tool calls, as typed messages. Chat, Responses and Realtime all feed this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from antiphon.media.audio import decode_pcm16
from antiphon.media.fetch import decode_base64
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MAX_MESSAGES
from antiphon.protocol.parts import INPUT_RATE, OUTPUT_RATE, Audio, Message, Part, ToolCall
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.fields import Fields, blaming
from antiphon.server.service import Service

MAX_PARTS = 4 * MAX_MESSAGES  # In a request
_HOLDERS = {"input_text": "text", "output_text": "text", "input_image": "image_url"}
Detail = Literal["auto", "low", "high", "original"]


class _MediaUrl(Fields):
    url: str
    detail: Detail | None = None


class _InlineAudio(Fields):
    data: str
    format: str | None = None  # Only headerless PCM needs it: every other format shows in its bytes.

    async def decoded(self, service: Service, attachments: Attachments) -> Audio:
        if self.data.startswith("data:"):
            return await attachments.audio(self.data)
        data = await service.decode(decode_base64, self.data)
        if self.format not in ("pcm", "pcm16") or data.startswith(b"RIFF"):
            return await attachments.audio(data)
        audio = await service.decode(decode_pcm16, data, OUTPUT_RATE, service.limits.max_chat_audio_seconds)
        return await attachments.audio((audio.samples, INPUT_RATE))


class ContentPart(Fields):
    """Each API narrows `type` to its own names."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _MediaUrl | str | None = None
    detail: Detail | None = None
    audio_url: _MediaUrl | str | None = None
    video_url: _MediaUrl | str | None = None
    input_audio: _InlineAudio | None = None

    @property
    def holder(self) -> str:
        """The field that has its content."""
        return _HOLDERS.get(self.type, self.type)

    @property
    def is_text(self) -> bool:
        return self.holder in ("text", "refusal")

    async def decoded(self, service: Service, attachments: Attachments) -> Part:
        if (value := getattr(self, self.holder)) is None:
            raise InvalidRequest(f"A part of type {self.type} needs a `{self.holder}` field.")
        if self.is_text:
            return value
        if isinstance(value, _InlineAudio):
            return await value.decoded(service, attachments)
        link = value if isinstance(value, _MediaUrl) else _MediaUrl(url=value)
        if self.holder == "image_url":
            return await attachments.picture(link.url, (link.detail or self.detail) in ("high", "original"))
        return await (attachments.audio if self.holder == "audio_url" else attachments.video)(link.url)


@dataclass
class PendingMessage:
    """A message whose media are not yet decoded."""

    role: str
    name: str | None = None
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    parts: list[tuple[str, ContentPart]] = field(default_factory=list)  # Each with its path in the request

    def add(self, content: str | list[Any], kind: type[ContentPart], where: str) -> None:
        if isinstance(content, str):
            self.parts.append((where, ContentPart(type="text", text=content)))
            return
        if len(content) > MAX_MESSAGES:
            raise LimitExceeded(f"`{where}` is over the limit of {MAX_MESSAGES} parts in a message.", where)
        self.parts += [(f"{where}.{at}", kind.read(part, f"{where}.{at}")) for at, part in enumerate(content)]

    def words_only(self) -> Message:
        return self.holding([getattr(part, part.holder) or "" for _, part in self.parts if part.is_text])

    def holding(self, parts: Sequence[Part]) -> Message:
        role, reasoning = "system" if self.role == "developer" else self.role, "\n\n".join(self.thoughts)
        return Message(
            role, tuple(parts) or ("",), self.name, reasoning or None, tuple(self.calls), self.call_id
        )


def characters(message: Message) -> int:
    texts = [*message.parts, message.name, message.reasoning, message.call_id]
    texts += [text for call in message.calls for text in (call.id, call.name, call.arguments)]
    return sum(len(text) for text in texts if isinstance(text, str))


async def decode_messages(
    service: Service,
    pending: Sequence[PendingMessage],
    attachments: Attachments,
    param: str,
    history: Sequence[Message] = (),
) -> tuple[Message, ...]:
    """The history, then these. Everything cheap is checked before anything is fetched or decoded."""
    words = [*history, *(message.words_only() for message in pending)]
    service.check_prompt_size(param, chars=sum(map(characters, words)))
    with blaming(param):
        attachments.include(part for message in history for part in message.parts)
        attachments.expect(sum(not part.is_text for message in pending for _, part in message.parts))
    messages = list(history)
    for message in pending:
        decoded = []
        for where, part in message.parts:
            with blaming(where):
                decoded.append(await part.decoded(service, attachments))
        messages.append(message.holding(decoded))
    return tuple(messages)
