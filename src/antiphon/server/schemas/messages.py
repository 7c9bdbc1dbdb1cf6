"""OpenAI's and vLLM-Omni's message lists, as typed messages."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ConfigDict

from antiphon.media.audio import decode_pcm16
from antiphon.media.fetch import decode_base64
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MAX_MESSAGES
from antiphon.protocol.parts import INPUT_RATE, OUTPUT_RATE, Message, Part, ToolCall
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.fields import Fields, blaming
from antiphon.server.service import Service

_MAX_PARTS = 4 * MAX_MESSAGES


class _Link(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class _InlineAudio(Fields):
    data: str
    format: str | None = None  # Only headerless PCM needs it: every other format shows in its bytes.


class _Part(Fields):
    type: Literal["text", "refusal", "image_url", "audio_url", "video_url", "input_audio"]
    text: str | None = None
    refusal: str | None = None
    image_url: _Link | str | None = None
    audio_url: _Link | str | None = None
    video_url: _Link | str | None = None
    input_audio: _InlineAudio | None = None

    @property
    def is_text(self) -> bool:
        return self.type in ("text", "refusal")


class _SpokenAnswer(Fields):
    id: str | None = None
    transcript: str | None = None


class _CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction

    def typed(self) -> ToolCall:
        arguments = self.function.arguments
        return ToolCall(
            self.id, self.function.name, arguments if isinstance(arguments, str) else json.dumps(arguments)
        )


class _Message(Fields):
    unsupported = {"function_call": ()}  # noqa: RUF012

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None
    refusal: str | None = None
    name: str | None = None
    audio: _SpokenAnswer | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] = []  # noqa: RUF012
    tool_call_id: str | None = None


class ProcessorOptions(Fields):
    model_config = ConfigDict(extra="allow")

    use_audio_in_video: bool | None = None

    def for_model(self, service: Service) -> dict[str, Any]:
        """The others, which must be the model's own."""
        given, own = self.model_extra or {}, Fields.taking(service.info.options, "mm_processor_kwargs")
        for name in sorted(given.keys() - own.model_fields.keys()):
            param = f"mm_processor_kwargs.{name[:100]}"
            raise InvalidRequest(f"This model does not take `{param}`.", param, "unsupported_parameter")
        return own.read(given, "mm_processor_kwargs").given_options()


def check_part_count(content: Sequence[Any], where: str) -> None:
    if len(content) > MAX_MESSAGES:
        raise LimitExceeded(f"`{where}` is over the limit of {MAX_MESSAGES} parts in a message.", where)


def _content(service: Service, message: _Message, where: str) -> list[_Part]:
    content = message.content or message.refusal or message.content
    if not content and message.audio:
        content = service.transcripts.current().get(message.audio.id or "")
        content = message.audio.transcript if content is None else content
        if content is None:
            raise InvalidRequest(
                "That audio id is unknown or has expired: send its transcript.", f"{where}.audio.id"
            )
    if content is None and message.role != "assistant":
        raise InvalidRequest(f"`{where}.content` is required.", f"{where}.content")
    if not isinstance(content, list):
        return [_Part(type="text", text=content or "")]
    check_part_count(content, f"{where}.content")
    return [_Part.read(part, f"{where}.content.{index}") for index, part in enumerate(content)]


def _calls(message: _Message, where: str) -> tuple[ToolCall, ...]:
    for name, role in (("tool_calls", "assistant"), ("tool_call_id", "tool")):
        if getattr(message, name) and message.role != role:
            raise InvalidRequest(f"`{where}.{name}` belongs to the role {role}.", f"{where}.{name}")
    return tuple(
        _Call.read(call, f"{where}.tool_calls.{index}").typed()
        for index, call in enumerate(message.tool_calls)
    )


async def _decode(service: Service, part: _Part, attachments: Attachments) -> Part:
    value = getattr(part, part.type)
    if value is None:
        raise InvalidRequest(f"A part of type {part.type} needs a `{part.type}` field.")
    if part.is_text:
        return value
    if isinstance(value, _InlineAudio):
        if value.data.startswith("data:"):
            return await attachments.audio(value.data)
        data = await service.decode(decode_base64, value.data)
        if value.format in ("pcm", "pcm16") and not data.startswith(b"RIFF"):
            audio = await service.decode(
                decode_pcm16, data, OUTPUT_RATE, service.limits.max_chat_audio_seconds
            )
            return await attachments.audio((audio.samples, INPUT_RATE))
        return await attachments.audio(data)
    link = value if isinstance(value, _Link) else _Link(url=value)
    if part.type == "image_url":
        return await attachments.picture(link.url, link.detail in ("high", "original"))
    return await (attachments.audio if part.type == "audio_url" else attachments.video)(link.url)


async def read_messages(
    service: Service, given: Sequence[Any], attachments: Attachments
) -> tuple[Message, ...]:
    """Everything cheap is checked before anything is fetched or decoded."""
    if not given:
        raise InvalidRequest("`messages` must hold at least one message.", "messages")
    if len(given) > MAX_MESSAGES:
        raise LimitExceeded(f"`messages` is over the limit of {MAX_MESSAGES} messages.", "messages")
    messages = [_Message.read(message, f"messages.{index}") for index, message in enumerate(given)]
    if sum(len(each.content) for each in messages if isinstance(each.content, list)) > _MAX_PARTS:
        raise LimitExceeded(f"`messages` is over the limit of {_MAX_PARTS} content parts.", "messages")
    if sum(len(each.tool_calls) for each in messages) > _MAX_PARTS:
        raise LimitExceeded(f"`messages` is over the limit of {_MAX_PARTS} calls.", "messages")
    calls = [_calls(message, f"messages.{index}") for index, message in enumerate(messages)]
    contents = [_content(service, message, f"messages.{index}") for index, message in enumerate(messages)]
    parts = [part for content in contents for part in content]
    texts = [getattr(part, part.type) for part in parts if part.is_text]
    texts += [
        text
        for each in messages
        for text in (each.name, each.reasoning or each.reasoning_content, each.tool_call_id)
    ]
    texts += [text for made in calls for call in made for text in (call.id, call.name, call.arguments)]
    service.check_prompt_size("messages", chars=sum(len(text or "") for text in texts))
    with blaming("messages"):
        attachments.expect(sum(not part.is_text for part in parts))

    typed = []
    for index, (message, content) in enumerate(zip(messages, contents, strict=True)):
        decoded = []
        for place, part in enumerate(content):
            with blaming(f"messages.{index}.content.{place}"):
                decoded.append(await _decode(service, part, attachments))
        role = "system" if message.role == "developer" else message.role
        reasoning = message.reasoning or message.reasoning_content
        typed.append(
            Message(role, tuple(decoded), message.name, reasoning, calls[index], message.tool_call_id)
        )
    return tuple(typed)
