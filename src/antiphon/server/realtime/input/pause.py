"""What `semantic_vad` makes of the speech before a pause."""

import asyncio
from contextlib import suppress

from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.events import TextDelta
from antiphon.protocol.parts import INPUT_RATE, Audio, Message
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.realtime.input.transcriber import Transcriber
from antiphon.server.realtime.items import Sound
from antiphon.server.realtime.session import Session
from antiphon.text import turn_ends

_JUDGED = 10 * INPUT_RATE  # Of a turn's end, so that a pause costs no more in a long turn


class Pause:
    """Starts at once. A sign that cannot be had counts for nothing, which leaves the turn to silence."""

    def __init__(self, session: Session, transcriber: Transcriber, turn: Audio) -> None:
        self._session = session
        self._sound = Sound.recorded(session.service, ending := Audio(turn.samples[-_JUDGED:]))
        # A recogniser that hears live has a transcript of its own under way.
        is_reusable = len(turn.samples) <= _JUDGED and not session.service.info.hears_live
        self.whole = self._sound if is_reusable else None  # The turn's sound, if the pause lasts
        self._is_unfinished = False
        self._transcription = transcriber.start(self._sound)
        self._judging = [session.spawn(self._read()), session.spawn(self._listen(ending))]

    async def words(self) -> str | None:
        """None if they could not be heard."""
        await asyncio.wait([self._transcription])
        return self._sound.transcript

    async def interrupts(self) -> bool:
        """Whether the speech is more than a listener's noise."""
        words = await self.words()
        return words is None or not turn_ends.is_backchannel(
            words, turn_ends.is_doubtful(self._sound.segments)
        )

    async def is_unfinished(self) -> bool:
        await asyncio.wait(self._judging)
        return self._is_unfinished

    def cancel(self) -> None:
        for task in self._transcription, *self._judging:
            task.cancel()

    async def _listen(self, ending: Audio) -> None:
        if (model := self._session.service.turn_model) and await asyncio.to_thread(
            model, ending.samples
        ) < 0.5:
            self._is_unfinished = True

    async def _read(self) -> None:
        session, words = self._session, await self.words() or ""
        options = session.settings.transcription
        language = next((segment.language for segment in self._sound.segments), "")
        is_english = (language or (options and options.language) or "en").lower().startswith("en")
        earlier = (sound.transcript or "" for item in session.history.items for sound in item.sounds)
        if turn_ends.is_unfinished(words, is_english, turn_ends.punctuates(earlier)) or (
            is_english and await self._llm_expects_more(words)
        ):
            self._is_unfinished = True

    async def _llm_expects_more(self, words: str) -> bool:
        """An outside LLM is not asked: few can continue a message, and each pause would cost money."""
        info = self._session.service.info
        if info.is_remote or not info.max_model_len or not (text := turn_ends.to_continue(words)):
            return False
        request = ChatRequest(
            messages=(Message("user", (text,)),),
            add_generation_prompt=False,
            continue_final_message=True,
            sampling=SamplingParams(max_tokens=1, logprobs=20),
        )
        with suppress(AntiphonError):
            async with self._session.run(request, is_counted=False) as events:
                async for event in events:
                    if isinstance(event, TextDelta) and event.logprobs:
                        return (
                            turn_ends.chance_of_end(event.logprobs[0].alternatives) < turn_ends.LEAST_CHANCE
                        )
        return False
