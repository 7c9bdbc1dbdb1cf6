"""The model's work on one answer, which may begin before anyone has asked for it."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace

from antiphon.api.realtime.history import KEPT, oldest_turns
from antiphon.api.realtime.items import Item, Sound
from antiphon.api.realtime.session import Session
from antiphon.api.realtime.settings import Settings
from antiphon.api.service import Service
from antiphon.runtime.logs import explained
from antiphon.text.recordings import quote_recording
from antiphon.types.errors import AntiphonError
from antiphon.types.events import Event, Started, TextDelta
from antiphon.types.parts import Call, Message, Part
from antiphon.types.requests import ChatRequest
from antiphon.types.sampling import SamplingParams

_EVENTS_AHEAD = 16
_SETTLING_SECONDS = 0.05  # A new picture and the deletion of the last one come together.
_ANSWER_SHARE = 1 / 8  # Of the context, kept free for the answer


def _parts(item: Item, by_transcript: bool) -> Iterator[Part]:
    is_typed = any(isinstance(part, str) and part.strip() for part in item.parts)
    for part in (*item.parts, item.heard):
        if not isinstance(part, Sound):
            yield part
        elif part.audio and not by_transcript:
            yield part.audio
        elif part.transcript:
            yield quote_recording(part.transcript) if is_typed else part.transcript


def _messages(instructions: str, items: Sequence[Item], by_transcript: bool) -> tuple[Message, ...]:
    """Neighbours in one role share a message, since many templates insist that roles take turns."""
    messages = [Message("system", (instructions,))] if instructions else []
    names = {item.call_id: item.name for item in items if item.kind == "function_call"}
    for item in items:
        if item.kind == "function_call_output":
            messages.append(Message("tool", (item.text,), names.get(item.call_id), call_id=item.call_id))
            continue
        if item.kind == "function_call":
            calls = (Call(item.call_id, item.name, item.text),) if item.status == "completed" else ()
            new = Message("assistant", (), reasoning=item.reasoning or None, calls=calls)
        else:
            parts = tuple(filter(None, _parts(item, by_transcript)))
            new = Message(item.kind, parts, reasoning=item.reasoning or None)
        if messages and (old := messages[-1]).role == new.role:
            messages[-1] = replace(old, parts=old.parts + new.parts, calls=old.calls + new.calls)
        elif new.parts or new.calls or new.reasoning:
            messages.append(new)
    said = [
        each if each.parts else replace(each, parts=("",)) for each in messages if each.parts or each.calls
    ]
    is_wordless = bool(items) and items[-1].kind == "user" and said[-1:] and said[-1].role != "user"
    return (*said, Message("user", ("",))) if is_wordless or not said else tuple(said)


async def chat_request(session: Session, settings: Settings, items: Sequence[Item]) -> ChatRequest:
    service = session.service
    most = None if settings.max_output_tokens == "inf" else settings.max_output_tokens
    return ChatRequest(
        messages=_messages(settings.instructions, items, service.info.hears_by_transcript),
        sampling=SamplingParams(temperature=settings.temperature, seed=settings.seed, max_tokens=most),
        voice=settings.voice(service),
        voice_sample=await session.voice_sample(settings),
        is_streamed=True,
        tools=settings.functions(),
        reasoning_effort=settings.reasoning.effort,
    )


async def until_heard(service: Service, items: Sequence[Item]) -> None:
    pending = [sound.hearing for item in items for sound in item.sounds if sound.hearing]
    if service.info.hears_by_transcript and (pending := [task for task in pending if not task.done()]):
        await asyncio.wait(pending)


class Draft:
    """Starts at once. If the prompt is too long, old turns leave it, and with `forgets` the history too."""

    def __init__(self, session: Session, settings: Settings, items: Sequence[Item], forgets: bool) -> None:
        self.request: ChatRequest | None = None
        self.first_text_at: float | None = None
        self._session = session
        self._events: asyncio.Queue[Event | AntiphonError | None] = asyncio.Queue(_EVENTS_AHEAD)
        self._task = session.spawn(self._work(settings, list(items), forgets))
        self.cancel = self._task.cancel

    async def events(self) -> AsyncIterator[Event]:
        while event := await self._events.get():
            if isinstance(event, AntiphonError):
                raise event
            yield event

    async def _work(self, settings: Settings, items: list[Item], forgets: bool) -> None:
        service, truncation = self._session.service, settings.truncation
        kept = KEPT if isinstance(truncation, str) else truncation.retention_ratio
        try:
            await until_heard(service, items)
            while True:
                self.request = await chat_request(self._session, settings, items)
                if forgets and (priming := self._session.priming) and priming is not self._task:
                    await asyncio.wait([priming])  # Or both would read the same pictures.
                oldest = [] if truncation == "disabled" else oldest_turns(items, kept)
                if await self._attempt(self.request, needs_room=bool(oldest)):
                    break
                gone = set(oldest)
                items = [item for item in items if item not in gone]
                self._session.history.remove(oldest if forgets else ())
        except Exception as error:
            await self._events.put(explained(error))
        await self._events.put(None)

    async def _attempt(self, request: ChatRequest, needs_room: bool) -> bool:
        """False if `needs_room` and the prompt leaves too little for the answer."""
        context, most = self._session.service.info.max_model_len, request.sampling.max_tokens
        room = min(most or context, int(_ANSWER_SHARE * context)) if needs_room else 0
        try:
            async with self._session.run(request) as events:
                async for event in events:
                    if isinstance(event, Started) and len(event.prompt_token_ids) + room > context:
                        return False
                    if isinstance(event, TextDelta) and event.text:
                        self.first_text_at = self.first_text_at or time.monotonic()
                    await self._events.put(event)
        except AntiphonError as error:
            if error.code != "context_length_exceeded" or not (most or needs_room):
                raise
            # The context has less room than the limit allows, so it is the limit.
            unlimited = replace(request, sampling=replace(request.sampling, max_tokens=None))
            return bool(most) and await self._attempt(unlimited, needs_room)
        return True


class Primer(Draft):
    """Reads the history into the cache while the person speaks, so that only their words are left to read."""

    def __init__(self, session: Session) -> None:
        items = [*session.history.items, Item("user", parts=(".",))]
        super().__init__(session, session.settings, items, forgets=True)
        session.priming = self._task

    async def _attempt(self, request: ChatRequest, needs_room: bool) -> bool:
        await asyncio.sleep(_SETTLING_SECONDS)
        # Asking for more room than an answer does makes it likely that forgetting happens now.
        most = self._session.service.info.max_model_len * (1 - 1.25 * _ANSWER_SHARE)
        try:
            brief = replace(request, voice=None, sampling=SamplingParams(max_tokens=1))
            async with self._session.run(brief, is_counted=False) as events:
                async for event in events:
                    if isinstance(event, Started) and needs_room and len(event.prompt_token_ids) > most:
                        return False
        except AntiphonError as error:
            return not (needs_room and error.code == "context_length_exceeded")
        return True
