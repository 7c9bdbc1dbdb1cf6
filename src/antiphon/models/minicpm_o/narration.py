"""Speaks a chat's answer: from its whole text, or for a listener, group by group as it is written."""

import logging
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass

from torch import Tensor

from antiphon.engine.kv import Context
from antiphon.engine.span import Span
from antiphon.models.answering import Narrator
from antiphon.models.minicpm_o.talker import Speech, Talker
from antiphon.models.minicpm_o.thinker import Thinker
from antiphon.models.minicpm_o.token2wav import Playout, Token2Wav
from antiphon.models.minicpm_o.voices import Voice
from antiphon.runtime.scope import Scope
from antiphon.runtime.stream import Sink
from antiphon.runtime.writing import Prompt
from antiphon.types.events import AudioDelta, Event, TextDelta
from antiphon.types.parts import OUTPUT_RATE, Samples
from antiphon.types.sampling import SamplingParams

logger = logging.getLogger(__name__)

_WHOLE_CODES = (50, 2048)  # The least and the most
_GROUP_TOKENS, _GROUP_CODES = 10, 500
_READ_ROWS = 64  # Each row comes with logits, which are large.


@dataclass(frozen=True)
class Narration:
    thinker: Thinker
    talker: Talker
    token2wav: Token2Wav
    scope: Scope
    voice: Voice
    params: SamplingParams
    is_streamed: bool
    out: Sink[Event]

    async def prepare(self, first: Context, prompt: Prompt) -> Narrator:
        """Each choice reads its spoken tokens again after the prompt, for their states."""
        prompted, room = first.fork(), self.thinker.context - len(prompt.tokens)
        ending = self.thinker.token("<|tts_eos|>")

        async def narrate(choice: int, deltas: AsyncIterator[TextDelta]) -> bool:
            async def think(to_talker: Sink[int]) -> None:
                left = room
                async for delta in deltas:
                    for token in delta.returned_ids[:left]:
                        await to_talker.send(token)
                    left = 0 if delta.token_id == ending else max(0, left - len(delta.returned_ids))

            text = self.scope.stream(think, room)  # The text need not wait for its slower speech.
            speech = Speech(self.talker, self.scope, self.params, choice)
            with closing(prompted.fork()) as reader, speech.kv:
                speak = self._speak_in_groups if self.is_streamed else self._speak_whole
                was_stopped = await speak(reader, speech, text, choice)
            async for _ in text:  # The speech may end before the text does.
                pass
            if was_stopped:
                logger.warning("Speech was stopped at its limit of codes.")
            return was_stopped

        return narrate

    async def _condition(self, reader: Context, tokens: list[int], ends_text: bool) -> Tensor:
        chunks = (tokens[start : start + _READ_ROWS] for start in range(0, len(tokens), _READ_ROWS))
        states = [(await reader.feed(Span(chunk), outputs=len(chunk))).hidden for chunk in chunks]
        return self.talker.condition(tokens, states, ends_text)

    async def _play(self, choice: int, samples: Samples) -> None:
        if len(samples):
            self.scope.plays(len(samples) / OUTPUT_RATE)
            await self.out.send(AudioDelta(choice, samples, OUTPUT_RATE))

    async def _speak_whole(
        self, reader: Context, speech: Speech, text: AsyncIterator[int], choice: int
    ) -> bool:
        if not (tokens := [token async for token in text]):
            return False
        (least, limit), asked = _WHOLE_CODES, self.params.max_tokens
        limit = min(limit, self.talker.scheduler.decoder.max_positions // 2)
        condition = await self._condition(reader, tokens[: limit - 3], ends_text=True)
        most = limit if asked is None else min(asked, limit)
        codes = [code async for code in speech.say(condition, self.params.min_tokens or least, most)]
        await self._play(choice, await self.token2wav.whole(self.scope, self.voice, codes))
        return len(codes) == limit

    async def _speak_in_groups(
        self, reader: Context, speech: Speech, text: AsyncIterator[int], choice: int
    ) -> bool:
        playout, asked = Playout(self.token2wav, self.scope, self.voice), self.params.max_tokens
        said, was_stopped, following = 0, False, await anext(text, None)
        while following is not None and said != asked and not was_stopped:
            group: list[int] = []
            while following is not None and len(group) < _GROUP_TOKENS:
                group.append(following)
                following = await anext(text, None)
            condition, before = await self._condition(reader, group, following is None), said
            least = self.params.min_tokens - said if following is None else 0
            most = _GROUP_CODES if asked is None else min(asked - said, _GROUP_CODES)
            async for code in speech.say(condition, least, most):
                said += 1
                await self._play(choice, await playout.add([code]))
            was_stopped = said - before == _GROUP_CODES
        if said:
            await self._play(choice, await playout.add([], is_last=True))
        return was_stopped
