"""The items of a Responses conversation, as typed messages."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from antiphon.media.fetch import decode_base64
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MAX_MESSAGES
from antiphon.protocol.parts import Message, Part, ToolCall
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.fields import Fields, Items, Json, blaming
from antiphon.server.schemas.messages import check_part_count
from antiphon.server.service import Service

_MAX_PARTS = 4 * MAX_MESSAGES
_SEAL = "antiphon:"


def seal(reasoning: str) -> str:
    """Some clients send reasoning back only as `encrypted_content`. Ours is no secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


class _Sound(Fields):
    data: str


class _Part(Fields):
    unsupported = {"file_id": ()}  # noqa: RUF012

    type: Literal["input_text", "output_text", "refusal", "input_image", "input_audio"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] = "auto"
    input_audio: _Sound | None = None

    @property
    def is_media(self) -> bool:
        return self.type in ("input_image", "input_audio")

    async def decoded(self, service: Service, attachments: Attachments) -> Part:
        name = {"input_text": "text", "output_text": "text", "input_image": "image_url"}.get(
            self.type, self.type
        )
        if (value := getattr(self, name)) is None:
            raise InvalidRequest(f"A part of type {self.type} needs a `{name}` field.")
        if isinstance(value, _Sound):
            return await attachments.audio(await service.decode(decode_base64, value.data))
        if self.is_media:
            return await attachments.picture(value, self.detail in ("high", "original"))
        return value


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class _Text(Fields):
    text: str


class _Reasoning(Fields):
    content: Items[_Text] = Field(default=[])
    summary: Items[_Text] = Field(default=[])
    encrypted_content: str = ""

    def text(self) -> str:
        if not self.content and self.encrypted_content.startswith(_SEAL):
            return decode_base64(self.encrypted_content.removeprefix(_SEAL)).decode(errors="replace")
        return "\n\n".join(part.text for part in self.content or self.summary)


class _Call(Fields):
    unsupported = {"namespace": ()}  # noqa: RUF012

    call_id: str
    name: str
    arguments: str


class _Result(Fields):
    call_id: str
    output: str | list[Any]


_KINDS: dict[str, type[Fields]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _Result,
}


@dataclass
class _Turn:
    """A message in the making. An assistant's is spread over its reasoning, text and calls."""

    role: str
    parts: list[tuple[str, _Part]] = field(default_factory=list)  # Each with its path in the request
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None

    def add(self, content: str | list[Any], where: str) -> None:
        if isinstance(content, str):
            content = [{"type": "input_text", "text": content}]
        check_part_count(content, where)
        self.parts += [
            (f"{where}.{at}", _Part.read(part, f"{where}.{at}")) for at, part in enumerate(content)
        ]

    def message(self, parts: Sequence[Part]) -> Message:
        role, reasoning = "system" if self.role == "developer" else self.role, "\n\n".join(self.thoughts)
        return Message(role, tuple(parts) or ("",), None, reasoning or None, tuple(self.calls), self.call_id)


def _read_item(given: Any, where: str, find_item: Callable[[str], Json], referred: set[str]) -> Fields:
    if not isinstance(given, dict):
        raise InvalidRequest(f"`{where}` must be a JSON object.", where)
    kind = given.get("type") or ("item_reference" if given.keys() - {"type"} == {"id"} else "message")
    if kind == "item_reference":
        with blaming(f"{where}.id"):
            if (item_id := str(given.get("id"))) in referred:  # Or a small body could stand for a huge one.
                raise InvalidRequest(f"The item {item_id!r} is referred to twice.")
            given = find_item(item_id)
        referred.add(item_id)
        kind = given["type"]
    if not isinstance(kind, str) or kind not in _KINDS:
        message = f"Items of type {str(kind)[:100]!r} are not supported."
        raise InvalidRequest(message, f"{where}.type", "unsupported_parameter")
    return _KINDS[kind].read(given, where)


def _turns(items: Sequence[Fields], call_ids: set[str]) -> list[_Turn]:
    turns: list[_Turn] = []
    for index, item in enumerate(items):
        where, last = f"input.{index}", turns[-1] if turns and turns[-1].role == "assistant" else None
        match item:
            case _Reasoning():
                turn = last if last and not (last.parts or last.calls) else _Turn("assistant")
                with blaming(f"{where}.encrypted_content"):
                    turn.thoughts.append(item.text())
            case _Call():
                turn = last or _Turn("assistant")
                turn.calls.append(ToolCall(item.call_id, item.name, item.arguments))
                call_ids.add(item.call_id)
            case _Message():
                goes_on = item.role == "assistant" and not isinstance(items[index - 1], _Message)
                turn = last if last and goes_on else _Turn(item.role)
                turn.add(item.content, f"{where}.content")
            case _Result():
                if item.call_id not in call_ids:
                    message = f"No earlier function call has the id {item.call_id[:100]!r}."
                    raise InvalidRequest(message, f"{where}.call_id")
                turn = _Turn("tool", call_id=item.call_id)
                turn.add(item.output, f"{where}.output")
        if turn is not last:
            turns.append(turn)
    return turns


def characters(message: Message) -> int:
    texts = [*message.parts, message.reasoning, message.call_id]
    texts += [text for call in message.calls for text in (call.id, call.name, call.arguments)]
    return sum(len(text) for text in texts if isinstance(text, str))


def _words_only(turn: _Turn) -> Message:
    return turn.message([part.text or part.refusal or "" for _, part in turn.parts])


def answered(output: Sequence[Json]) -> tuple[Message, ...]:
    """Our own output items, as they would be read if a client sent them back."""
    return tuple(map(_words_only, _turns([_KINDS[item["type"]].read(item) for item in output], set())))


async def read_items(
    service: Service, given: Sequence[Any], history: Sequence[Message], find_item: Callable[[str], Json]
) -> tuple[Message, ...]:
    """The history, then these items. Everything cheap is checked before anything is fetched or decoded."""
    if len(history) + len(given) > MAX_MESSAGES:
        raise LimitExceeded(f"The conversation is over the limit of {MAX_MESSAGES} items.", "input")
    lists = (each for item in given if isinstance(item, dict) for each in item.values())
    if sum(len(each) for each in lists if isinstance(each, list)) > _MAX_PARTS:
        raise LimitExceeded(f"`input` is over the limit of {_MAX_PARTS} content parts.", "input")
    referred: set[str] = set()
    items = [_read_item(item, f"input.{index}", find_item, referred) for index, item in enumerate(given)]
    turns = _turns(items, {call.id for message in history for call in message.calls})
    service.check_prompt_size("input", chars=sum(map(characters, [*history, *map(_words_only, turns)])))
    attachments = Attachments(service, video_sound=False)
    with blaming("input"):
        attachments.include(part for message in history for part in message.parts)
        attachments.expect(sum(part.is_media for turn in turns for _, part in turn.parts))

    messages = list(history)
    for turn in turns:
        decoded = []
        for where, part in turn.parts:
            with blaming(where):
                decoded.append(await part.decoded(service, attachments))
        messages.append(turn.message(decoded))
    return tuple(messages)
