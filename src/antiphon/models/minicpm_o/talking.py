"""The middle stage: spoken tokens to codes, passage by passage, group by group, or a second at a time."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from antiphon.models.minicpm_o.features import CODES_A_SECOND
from antiphon.models.minicpm_o.playing import PLAYING, Codes, Manner, Playing, rehearsed_codes
from antiphon.models.minicpm_o.talker import Speech, Talker, backbone, settle
from antiphon.plugin import Discard, Event, Materials, Reaction, SamplingParams, Scope, Sink, given

logger = logging.getLogger(__name__)

TALKING = 1
_PASSAGE_CODES = (50, 2048)  # The least and the most
_CODES_A_TOKEN = 12.8  # Half a second, which is slower than any speech
_GROUP_CODES = 500


@dataclass(frozen=True)
class Group:
    tokens: Sequence[int]
    states: Sequence[Tensor]  # The language model's, where those tokens were its input
    ends_text: bool = False
    reaction: Reaction | None = None  # In a conversation: the unit's, which still lacks its sound
    breaks_off: bool = False  # The turn before it was cut short.


@dataclass
class TalkerState:
    params: SamplingParams
    manner: Manner
    is_duplex: bool = False
    said: int = 0  # Codes
    was_stopped: bool = False


def _passage_codes(config: Any) -> int:
    return min(_PASSAGE_CODES[1], backbone(config.tts_config).max_position_embeddings // 2)


def passage_tokens(config: Any) -> int:
    """As much text as can surely be said in one piece."""
    return int(_passage_codes(config) / _CODES_A_TOKEN)


class Talking:
    def __init__(self, materials: Materials) -> None:
        self.playing = materials.stages.reach(PLAYING, partial(Playing, materials))
        self.talker = Talker(materials)
        self._passage_codes, self._rehearsed = _passage_codes(materials.config), rehearsed_codes(materials)

    async def __call__(
        self, scope: Scope, state: TalkerState, groups: AsyncIterator[Group], out: Sink[Event]
    ) -> bool:
        """True if the speech was stopped short."""
        speech = Speech(self.talker, scope, state.params, state.manner.choice)
        say = self._say_groups if state.manner.is_streamed else self._say_passages
        if state.is_duplex:
            say = self._say_units
        with speech.kv:
            async with aclosing(say(state, speech, groups)) as codes:
                await self.playing(scope, state.manner, codes, out)
        return state.was_stopped

    async def warm_up(self, scope: Scope) -> None:
        params = settle(SamplingParams(max_tokens=self._rehearsed, min_tokens=self._rehearsed), None)
        await self(scope, TalkerState(params, Manner()), given(Group((), (), ends_text=True)), Discard())

    async def _say(
        self, state: TalkerState, speech: Speech, group: Group, least: int, limit: int
    ) -> AsyncIterator[int]:
        asked, before = state.params.max_tokens, state.said
        least = max(least, state.params.min_tokens - before if group.ends_text else 0)
        most = limit if asked is None else min(asked - before, limit)
        is_whole = group.ends_text or not state.manner.is_streamed
        condition = self.talker.condition(group.tokens, group.states, is_whole)
        async for code in speech.say(condition, least, most):
            state.said += 1
            yield code
        state.was_stopped = state.said - before == most
        if state.said - before == limit:
            logger.warning(
                "Speech was stopped after %d codes, for %d tokens of text.", limit, len(group.tokens)
            )

    async def _say_passages(
        self, state: TalkerState, speech: Speech, groups: AsyncIterator[Group]
    ) -> AsyncGenerator[Codes, None]:
        """Each is said afresh, as if it were the whole answer."""
        least = 0 if state.params.min_tokens else _PASSAGE_CODES[0]
        while not state.was_stopped and (group := await anext(groups, None)):
            yield Codes([code async for code in self._say(state, speech, group, least, self._passage_codes)])
            speech.recent.clear()
            await speech.restart()

    async def _say_groups(
        self, state: TalkerState, speech: Speech, groups: AsyncIterator[Group]
    ) -> AsyncGenerator[Codes, None]:
        while not state.was_stopped and (group := await anext(groups, None)):
            async for code in self._say(state, speech, group, 0, _GROUP_CODES):
                yield Codes([code])
        if state.said:
            yield Codes([], ends_turn=True)

    async def _say_units(
        self, state: TalkerState, speech: Speech, groups: AsyncIterator[Group]
    ) -> AsyncGenerator[Codes, None]:
        """Gives each unit's tokens a second of codes, or less at the ends of a turn."""
        is_open = False
        async for group in groups:
            reaction = group.reaction
            assert reaction
            if group.breaks_off:
                is_open = False
                await speech.restart()
            if reaction.decision != "speak":
                yield Codes([], reaction=reaction)
                continue
            begins, ends = not is_open, reaction.ends_turn
            speech.recent.clear()
            condition = self.talker.condition(group.tokens, group.states)
            saying = speech.say(condition, 0 if begins or ends else CODES_A_SECOND, CODES_A_SECOND)
            yield Codes([code async for code in saying], begins, ends, reaction)
            is_open = not ends
            if ends:
                await speech.restart()
