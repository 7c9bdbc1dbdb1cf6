"""A conversation's items as a chat request."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from antiphon.protocol.parts import Message, Part, ToolCall, Transcript
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.realtime.items import Item, Sound
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Settings

# In place of an answer that was never heard. Without it, the model would answer the abandoned question.
_SILENCE = Message("assistant", ("...",))


def _parts(item: Item) -> Iterator[Part]:
    is_typed = any(isinstance(part, str) and part.strip() for part in item.parts)
    for part in (*item.parts, item.heard):
        if not isinstance(part, Sound):
            yield part
        elif part.audio and not part.needs_transcript:
            yield part.audio
        elif part.transcript:
            # By itself it is simply what was said, even when it joins a typed neighbour.
            yield Transcript(part.transcript) if is_typed else part.transcript


def _message(item: Item, names: Mapping[str, str]) -> Message:
    if item.kind == "function_call_output":
        return Message("tool", (item.text,), names.get(item.call_id), call_id=item.call_id)
    if item.kind == "function_call":
        calls = (ToolCall(item.call_id, item.name, item.text),) if item.status == "completed" else ()
        return Message("assistant", (), reasoning=item.reasoning or None, calls=calls)
    parts = tuple(filter(None, _parts(item)))
    return Message(item.kind, parts, reasoning=item.reasoning or None)


def _with_silences(items: Sequence[Item]) -> Iterator[Message]:
    names = {item.call_id: item.name for item in items if item.kind == "function_call"}
    unanswered = math.inf  # The round of the last question, if nothing has been said since
    for item in items:
        message = _message(item, names)
        if (message.parts or message.calls) and item.kind != "system":
            if item.kind == "user" and unanswered < item.round:
                yield _SILENCE
            unanswered = item.round if item.kind == "user" else math.inf
        if message.parts or message.calls or message.reasoning:
            yield message


def _joined(messages: Iterable[Message]) -> Iterator[Message]:
    """Neighbours in one role share a message, since many templates insist that roles take turns."""
    for role, run in groupby(messages, lambda message: message.role):
        neighbours = list(run)
        parts = tuple(part for each in neighbours for part in each.parts)
        calls = tuple(call for each in neighbours for call in each.calls)
        if role == "tool":
            yield from neighbours
        elif parts or calls:
            yield replace(neighbours[0], parts=parts or ("",), calls=calls)


def _messages(instructions: str, items: Sequence[Item]) -> tuple[Message, ...]:
    opening = [Message("system", (instructions,))] if instructions else []
    said = tuple(_joined([*opening, *_with_silences(items)]))
    is_wordless = bool(items) and items[-1].kind == "user" and said[-1:] and said[-1].role != "user"
    return (*said, Message("user", ("",))) if is_wordless or not said else said


async def chat_request(session: Session, settings: Settings, items: Sequence[Item]) -> ChatRequest:
    """A model that hears by transcript is given the words that are being found anyway."""
    await until_transcribed(items)
    most = None if settings.max_output_tokens == "inf" else settings.max_output_tokens
    return ChatRequest(
        messages=_messages(settings.instructions, items),
        sampling=SamplingParams(temperature=settings.temperature, seed=settings.seed, max_tokens=most),
        voice=settings.voice(session.service),
        voice_sample=await session.voice_sample(settings),
        is_streamed=True,
        tools=settings.functions(),
        reasoning_effort=settings.reasoning.effort,
    )


async def until_transcribed(items: Sequence[Item]) -> None:
    tasks = [sound.transcription for item in items for sound in item.sounds if sound.needs_transcript]
    if pending := [task for task in tasks if task and not task.done()]:
        await asyncio.wait(pending)
