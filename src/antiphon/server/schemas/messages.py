"""OpenAI's and vLLM-Omni's message lists, as typed messages."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict

from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MAX_MESSAGES
from antiphon.protocol.parts import Message, ToolCall
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.content import MAX_PARTS, ContentPart, PendingMessage, decode_messages
from antiphon.server.schemas.fields import Fields, read_later
from antiphon.server.service import Service


class _ChatPart(ContentPart):
    type: Literal["text", "refusal", "image_url", "audio_url", "video_url", "input_audio"]


class _AudioReference(Fields):
    id: str | None = None
    transcript: str | None = None


class _CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class _ChatToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction

    def typed(self) -> ToolCall:
        arguments = self.function.arguments
        return ToolCall(
            self.id, self.function.name, arguments if isinstance(arguments, str) else json.dumps(arguments)
        )


class ChatMessage(Fields):
    unsupported = {"function_call": ()}  # noqa: RUF012

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[Any] | None, read_later(str | list[_ChatPart] | None)] = None
    refusal: str | None = None
    name: str | None = None
    audio: _AudioReference | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[Any], read_later(list[_ChatToolCall])] = []  # noqa: RUF012
    tool_call_id: str | None = None

    def pending(self, service: Service, where: str) -> PendingMessage:
        for name, role in (("tool_calls", "assistant"), ("tool_call_id", "tool")):
            if getattr(self, name) and self.role != role:
                raise InvalidRequest(f"`{where}.{name}` belongs to the role {role}.", f"{where}.{name}")
        calls = [
            _ChatToolCall.read(call, f"{where}.tool_calls.{index}").typed()
            for index, call in enumerate(self.tool_calls)
        ]
        thoughts = [self.reasoning or self.reasoning_content or ""]
        message = PendingMessage(self.role, self.name, thoughts, calls, self.tool_call_id)
        message.add(self._content(service, where), _ChatPart, f"{where}.content")
        return message

    def _content(self, service: Service, where: str) -> str | list[Any]:
        content = self.content or self.refusal or self.content
        if not content and self.audio:
            content = service.transcripts.current().get(self.audio.id or "")
            content = self.audio.transcript if content is None else content
            if content is None:
                message = "That audio id is unknown or has expired: send its transcript."
                raise InvalidRequest(message, f"{where}.audio.id")
        if content is None and self.role != "assistant":
            raise InvalidRequest(f"`{where}.content` is required.", f"{where}.content")
        return content or ""


class ProcessorOptions(Fields):
    model_config = ConfigDict(extra="allow")
    option_groups = ("mm_processor_kwargs",)

    use_audio_in_video: bool | None = None

    def for_model(self, service: Service) -> dict[str, Any]:
        """The others, which must be the model's own."""
        given, own = self.model_extra or {}, Fields.taking(service.info.options, *self.option_groups)
        for name in sorted(given.keys() - own.model_fields.keys()):
            param = f"mm_processor_kwargs.{name[:100]}"
            raise InvalidRequest(f"This model does not take `{param}`.", param, "unsupported_parameter")
        return own.read(given, "mm_processor_kwargs").given_options()


async def read_messages(
    service: Service, given: Sequence[Any], attachments: Attachments
) -> tuple[Message, ...]:
    if not given:
        raise InvalidRequest("`messages` must hold at least one message.", "messages")
    if len(given) > MAX_MESSAGES:
        raise LimitExceeded(f"`messages` is over the limit of {MAX_MESSAGES} messages.", "messages")
    messages = [ChatMessage.read(message, f"messages.{index}") for index, message in enumerate(given)]
    if sum(len(each.content) for each in messages if isinstance(each.content, list)) > MAX_PARTS:
        raise LimitExceeded(f"`messages` is over the limit of {MAX_PARTS} content parts.", "messages")
    if sum(len(each.tool_calls) for each in messages) > MAX_PARTS:
        raise LimitExceeded(f"`messages` is over the limit of {MAX_PARTS} calls.", "messages")
    pending = [message.pending(service, f"messages.{index}") for index, message in enumerate(messages)]
    return await decode_messages(service, pending, attachments, "messages")
