"""The model's work on one answer, which may begin before anyone has asked for it."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from antiphon.logs import explained
from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.events import Event, Finished, Started, TextDelta
from antiphon.protocol.parts import Message
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.realtime.history import KEPT, oldest_turns
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.output.fitting import TOO_LONG, check_new_items
from antiphon.server.realtime.output.prompt import chat_request
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Settings

_EVENTS_AHEAD = 16
_MOST_AHEAD = 2  # For one turn, on another server
_SETTLING_SECONDS = 0.05  # A new picture and the deletion of the last one come together.
_ANSWER_SHARE = 1 / 8  # Of the context, kept free for the answer


class Draft:
    """Starts at once. If the prompt is too long, old turns leave it. `is_history` if the items are that."""

    def __init__(self, session: Session, settings: Settings, items: Sequence[Item], is_history: bool) -> None:
        self.request: ChatRequest | None = None  # With nothing left out
        self.left_out: list[Item] = []  # Settled by `Started`. Whoever uses the draft deletes them.
        self.first_text_at: float | None = None
        self._session = session
        self._events: asyncio.Queue[Event | AntiphonError | None] = asyncio.Queue(_EVENTS_AHEAD)
        self._task = session.spawn(self._run(settings, list(items), is_history))
        self.cancel = self._task.cancel

    async def events(self) -> AsyncIterator[Event]:
        while event := await self._events.get():
            if isinstance(event, AntiphonError):
                raise event
            yield event

    async def _run(self, settings: Settings, items: list[Item], is_history: bool) -> None:
        try:
            await self._work(settings, items, is_history)
        except Exception as error:
            await self._events.put(explained(error))
        await self._events.put(None)

    async def _work(self, settings: Settings, items: list[Item], is_history: bool) -> None:
        session, truncation = self._session, settings.truncation
        kept = KEPT if isinstance(truncation, str) else truncation.retention_ratio
        request = self.request = await chat_request(session, settings, items)
        is_recorded = any(sound.transcribed_at for item in items[-1:] for sound in item.sounds)
        if is_recorded and request.messages[-1] == Message("user", ("",)):  # Any answer would be invented.
            return await self._events.put(Finished(0, "stop"))
        if is_history and (priming := session.priming) and priming is not self._task:
            await asyncio.wait([priming])  # Or both would read the same pictures.
        while True:
            oldest = oldest_turns(items, kept) if settings.may_forget else []
            try:
                if await self._attempt(request, needs_room=bool(oldest)):
                    return
            except AntiphonError as error:
                if error.code == TOO_LONG and is_history and not self.left_out:
                    await check_new_items(session, items)
                if error.code != TOO_LONG or not oldest:
                    raise
            self.left_out += oldest
            gone = set(oldest)
            items = [item for item in items if item not in gone]
            request = await chat_request(session, settings, items)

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
            if error.code != TOO_LONG or not most:
                raise
            # The context has less room than the limit allows, so it is the limit.
            unlimited = replace(request, sampling=replace(request.sampling, max_tokens=None))
            return await self._attempt(unlimited, needs_room)
        return True


class EarlyDraft(Draft):
    """Begun in a pause, for the turn as it stands. Another server may charge for each, so it gets few."""

    def __init__(self, session: Session, turn: Item) -> None:
        self._turn, self._is_wanted, self._is_ahead = turn, asyncio.Event(), False
        super().__init__(session, session.settings, [*session.history.items, turn], is_history=True)

    def events(self) -> AsyncIterator[Event]:
        self._is_wanted.set()
        if self._is_ahead:
            self._session.service.metrics.count_ahead(is_used=True)
        return super().events()

    async def _attempt(self, request: ChatRequest, needs_room: bool) -> bool:
        session, turn = self._session, self._turn
        if not (self._is_ahead or self._is_wanted.is_set()):
            begun = session.begun_ahead.get(turn.id, 0)
            if session.service.info.is_remote and (begun >= _MOST_AHEAD or not turn.sounds[0].transcript):
                await self._is_wanted.wait()
            else:
                self._is_ahead, session.begun_ahead = True, {turn.id: begun + 1}
                session.service.metrics.count_ahead(is_used=False)
        return await super()._attempt(request, needs_room)


class Primer(Draft):
    """Reads the history into the cache while the person speaks, so that only their words are left to read."""

    def __init__(self, session: Session) -> None:
        super().__init__(session, session.settings, (), is_history=True)
        session.priming = self._task

    async def _work(self, settings: Settings, items: list[Item], is_history: bool) -> None:
        if self._session.service.info.is_remote:  # It would be paid for, and might fill no cache.
            return
        await asyncio.sleep(_SETTLING_SECONDS)
        await super()._work(settings, [*self._session.history.items, Item("user", parts=(".",))], is_history)

    async def _attempt(self, request: ChatRequest, needs_room: bool) -> bool:
        # Asking for more room than an answer does makes it likely that forgetting happens now.
        most = self._session.service.info.max_model_len * (1 - 1.25 * _ANSWER_SHARE)
        brief = replace(request, voice=None, sampling=SamplingParams(max_tokens=1))
        async with self._session.run(brief, is_counted=False) as events:
            async for event in events:
                if isinstance(event, Started):
                    if needs_room and len(event.prompt_token_ids) > most:
                        return False
                    self._session.history.remove(self.left_out)
        return True
