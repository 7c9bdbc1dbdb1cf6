"""A response that reads a text aloud, which is how the Agents SDK's voice pipeline asks for speech."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Started, TextDelta
from antiphon.protocol.info import Task
from antiphon.protocol.requests import Grammar, SpeechRequest
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.output.draft import Draft
from antiphon.server.realtime.output.prompt import chat_request
from antiphon.server.realtime.settings import Settings
from antiphon.server.service import Service

INSTRUCTION = "Read the user text aloud verbatim."
_PARAM = "response.input"


def text_to_recite(service: Service, given: Mapping[str, Any]) -> str | None:
    """If this is what a `response.create` asks for."""
    match given:
        case {
            "instructions": str(instructions),
            "input": [{"role": "user", "content": [{"type": "input_text", "text": str(text)}]}],
        } if instructions.startswith(INSTRUCTION):
            service.check_speech_size(text, _PARAM)
            if not text.strip():
                raise InvalidRequest(f"`{_PARAM}` has no text to read.", _PARAM)
            return text.strip()
    return None


class Recital(Draft):
    """Its one item holds the text. A model that speaks only its own answers is made to write that."""

    async def _work(self, settings: Settings, items: list[Item], is_history: bool) -> None:
        session, text = self._session, str(items[0].parts[0])
        if (voice := settings.voice(session.service)) and session.service.info.does(Task.SPEAK):
            sample = await session.voice_sample(settings)
            speech = SpeechRequest(text=text, voice=voice, voice_sample=sample, seed=settings.seed)
            return await self._read_aloud(speech)
        request = await chat_request(
            session, settings.model_copy(update={"instructions": INSTRUCTION}), items
        )
        forced = replace(
            request, grammar=Grammar("choice", [text], _PARAM), tools=None, reasoning_effort="none"
        )
        await self._attempt(forced, needs_room=False)

    async def _read_aloud(self, request: SpeechRequest) -> None:
        async with self._session.run(request) as events:
            async for event in events:
                await self._events.put(event)
                if isinstance(event, Started):
                    self.first_text_at = time.monotonic()
                    await self._events.put(TextDelta(0, 0, request.text, ()))
