"""The items of a Responses conversation, as typed messages."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from antiphon.media.fetch import decode_base64
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MAX_MESSAGES
from antiphon.protocol.parts import Message, ToolCall
from antiphon.server.replies.speech import to_base64
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.content import MAX_PARTS, ContentPart, PendingMessage, decode_messages
from antiphon.server.schemas.fields import Fields, Items, Json, blaming, read_later
from antiphon.server.service import Service

_SEAL = "antiphon:"


def seal(reasoning: str) -> str:
    """Some clients send reasoning back only as `encrypted_content`. Ours is no secret."""
    return _SEAL + to_base64(reasoning.encode())


class _ResponsePart(ContentPart):
    unsupported = {"file_id": ()}  # noqa: RUF012

    type: Literal["input_text", "output_text", "refusal", "input_image", "input_audio"]


_Content = Annotated[str | list[Any], read_later(str | list[_ResponsePart])]


class _MessageItem(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _ReasoningText(Fields):
    text: str


class _ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Items[_ReasoningText] = Field(default=[])
    summary: Items[_ReasoningText] = Field(default=[])
    encrypted_content: str = ""

    def text(self) -> str:
        if not self.content and self.encrypted_content.startswith(_SEAL):
            return decode_base64(self.encrypted_content.removeprefix(_SEAL)).decode(errors="replace")
        return "\n\n".join(part.text for part in self.content or self.summary)


class _CallItem(Fields):
    unsupported = {"namespace": ()}  # noqa: RUF012

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutputItem(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _ReferenceItem(Fields):
    type: Literal["item_reference"] = "item_reference"
    id: str


InputItem = _MessageItem | _ReasoningItem | _CallItem | _CallOutputItem | _ReferenceItem
_KINDS: dict[str, type[Fields]] = {
    "message": _MessageItem,
    "reasoning": _ReasoningItem,
    "function_call": _CallItem,
    "function_call_output": _CallOutputItem,
}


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


def _gathered(items: Sequence[Fields], call_ids: set[str]) -> list[PendingMessage]:
    """An assistant's message is spread over its reasoning, text and calls."""
    turns: list[PendingMessage] = []
    for index, item in enumerate(items):
        where, last = f"input.{index}", turns[-1] if turns and turns[-1].role == "assistant" else None
        match item:
            case _ReasoningItem():
                turn = last if last and not (last.parts or last.calls) else PendingMessage("assistant")
                with blaming(f"{where}.encrypted_content"):
                    turn.thoughts.append(item.text())
            case _CallItem():
                turn = last or PendingMessage("assistant")
                turn.calls.append(ToolCall(item.call_id, item.name, item.arguments))
                call_ids.add(item.call_id)
            case _MessageItem():
                goes_on = item.role == "assistant" and not isinstance(items[index - 1], _MessageItem)
                turn = last if last and goes_on else PendingMessage(item.role)
                turn.add(item.content, _ResponsePart, f"{where}.content")
            case _CallOutputItem():
                if item.call_id not in call_ids:
                    message = f"No earlier function call has the id {item.call_id[:100]!r}."
                    raise InvalidRequest(message, f"{where}.call_id")
                turn = PendingMessage("tool", call_id=item.call_id)
                turn.add(item.output, _ResponsePart, f"{where}.output")
        if turn is not last:
            turns.append(turn)
    return turns


def answered(output: Sequence[Json]) -> tuple[Message, ...]:
    """Our own output items, as they would be read if a client sent them back."""
    items = [_KINDS[item["type"]].read(item) for item in output]
    return tuple(message.words_only() for message in _gathered(items, set()))


async def read_items(
    service: Service, given: Sequence[Any], history: Sequence[Message], find_item: Callable[[str], Json]
) -> tuple[Message, ...]:
    """The history, then these items."""
    if len(history) + len(given) > MAX_MESSAGES:
        raise LimitExceeded(f"The conversation is over the limit of {MAX_MESSAGES} items.", "input")
    lists = (each for item in given if isinstance(item, dict) for each in item.values())
    if sum(len(each) for each in lists if isinstance(each, list)) > MAX_PARTS:
        raise LimitExceeded(f"`input` is over the limit of {MAX_PARTS} content parts.", "input")
    referred: set[str] = set()
    items = [_read_item(item, f"input.{index}", find_item, referred) for index, item in enumerate(given)]
    pending = _gathered(items, {call.id for message in history for call in message.calls})
    return await decode_messages(service, pending, Attachments(service, video_sound=False), "input", history)
