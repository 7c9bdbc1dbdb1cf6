"""What the thinker hands to the talker: the user's turns, and then its answer as it is written."""

from collections.abc import AsyncIterator
from functools import partial
from itertools import pairwise

import numpy as np

from antiphon.models.qwen3_omni.talker import TALKING, Talker, TalkerState, UserTurns
from antiphon.nn.decoder import Decoder
from antiphon.plugin import (
    Context,
    Event,
    Materials,
    Narrator,
    Position,
    Prompt,
    SamplingParams,
    Scope,
    Sink,
    TextDelta,
    given,
    read_json,
    shifted,
)

_SAMPLING = {"temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.05}


class Narration:
    def __init__(self, materials: Materials, thinker: Decoder) -> None:
        self._ids, self._most_tokens = materials.config, materials.context
        self._waits_for_text = not materials.flags.async_chunk
        self._talker = materials.stages.reach(TALKING, partial(Talker, materials, thinker))
        speakers, settings = self._ids.talker_config.speaker_id, materials.folder / "generation_config.json"
        self.speakers: dict[str, int] = {name.lower(): code for name, code in speakers.items()}
        stated = read_json(settings)
        self.defaults = {name: stated.get(f"talker_{name}", value) for name, value in _SAMPLING.items()}

    async def prepare(
        self,
        scope: Scope,
        voice: str,
        params: SamplingParams,
        out: Sink[Event],
        thinker: Context,
        prompt: Prompt,
    ) -> Narrator:
        turns = await self._user_turns(thinker, prompt)

        async def narrate(choice: int, deltas: AsyncIterator[TextDelta]) -> bool:
            async def think(to_talker: Sink[int]) -> None:
                source = given(*[delta async for delta in deltas]) if self._waits_for_text else deltas
                async for delta in source:
                    for token in delta.returned_ids:
                        await to_talker.send(token)

            text = scope.stream(think, self._most_tokens)  # The text need not wait for its slower speech.
            state = TalkerState(turns, self.speakers[voice], params, choice)
            was_stopped = await self._talker(scope, state, text, out)
            async for _ in text:  # The talker may end before the text does.
                pass
            return bool(was_stopped)

        return narrate

    async def _user_turns(self, thinker: Context, prompt: Prompt) -> UserTurns:
        tokens, ids = prompt.tokens, self._ids
        places = [place for span in prompt.spans for place in span.positions or ()]
        kept: list[int] = []
        positions: list[Position] = []
        starts = [index for index, token in enumerate(tokens) if token == ids.im_start_token_id]
        position = 0
        for start, stop in pairwise(starts):  # The last turn is the answer's own.
            first, following = places[start], places[stop]
            assert isinstance(first, int) and isinstance(following, int)
            if tokens[start + 1] == ids.user_token_id:
                kept += range(start, stop)
                positions += [shifted(place, position - first) for place in places[start:stop]]
                position += following - first
        if not kept:
            return UserTurns()
        is_media = np.concatenate(
            [np.full(len(span.tokens), span.embeds is not None) for span in prompt.spans]
        )[kept]
        states = await thinker.tapped(np.array(kept)[is_media].tolist()) if is_media.any() else None
        # The reference never tells the talker that a video has sound, and it then just counts rows.
        has_video_sound = any(span.embeds and len(set(span.tokens)) > 1 for span in prompt.spans)
        said, media_rows = [tokens[index] for index in kept], np.flatnonzero(is_media).tolist()
        return UserTurns(said, None if has_video_sound else positions, media_rows, states)
