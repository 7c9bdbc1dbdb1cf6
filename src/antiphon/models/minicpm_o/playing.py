"""The last stage: codes to sound, for an answer or for a conversation."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from antiphon.models.minicpm_o.features import CODES_A_SECOND
from antiphon.models.minicpm_o.token2wav import Playout, Token2Wav
from antiphon.plugin import (
    OUTPUT_RATE,
    Audio,
    AudioDelta,
    Discard,
    Event,
    Materials,
    Reaction,
    Scope,
    Sink,
    given,
)

PLAYING = 2


@dataclass(frozen=True)
class Manner:
    sample: Audio | None = None  # The voice to imitate
    is_streamed: bool = True
    choice: int = 0


@dataclass(frozen=True)
class Codes:
    codes: Sequence[int]
    begins_turn: bool = False
    ends_turn: bool = False
    reaction: Reaction | None = None  # In a conversation: what their sound goes out with


def rehearsed_codes(materials: Materials) -> int:
    """On a GPU, the second second is the first of the kind that is recorded."""
    return (2 if materials.checkpoint.backend.device.type == "cuda" else 1) * CODES_A_SECOND + 1


async def send_reaction(scope: Scope, reaction: Reaction, out: Sink[Event]) -> None:
    scope.plays(1)  # A client that sends faster than life goes behind those who do not.
    await out.send(reaction)


class Playing:
    def __init__(self, materials: Materials) -> None:
        self.token2wav, self._rehearsed = Token2Wav(materials), rehearsed_codes(materials)

    async def __call__(
        self, scope: Scope, manner: Manner, inputs: AsyncIterator[Codes], out: Sink[Event]
    ) -> None:
        voice = await self.token2wav.voices.of(manner.sample, scope.cache_salt)
        playout = Playout(self.token2wav, scope, voice)
        try:
            async for each in inputs:
                if each.begins_turn or (each.reaction and each.reaction.decision != "speak"):
                    playout.close()
                    playout = Playout(self.token2wav, scope, voice)
                if not manner.is_streamed:
                    sound = await self.token2wav.whole(scope, voice, each.codes)
                elif each.reaction and each.reaction.decision != "speak":
                    sound = each.reaction.samples
                else:
                    sound = await playout.add(each.codes, each.begins_turn, each.ends_turn)
                if each.reaction:
                    # A short start is put off, to run on into the next.
                    if len(sound) and not each.ends_turn:
                        sound = np.pad(sound, (max(0, OUTPUT_RATE - len(sound)), 0))
                    await send_reaction(scope, replace(each.reaction, samples=sound), out)
                elif len(sound):
                    scope.plays(len(sound) / OUTPUT_RATE)
                    await out.send(AudioDelta(manner.choice, sound, OUTPUT_RATE))
        finally:
            playout.close()

    async def warm_up(self, scope: Scope) -> None:
        await self(scope, Manner(), given(Codes([0] * self._rehearsed, ends_turn=True)), Discard())
