"""The cascade's later stage: clauses to sound."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink
from antiphon.loader.materials import Voices
from antiphon.protocol.events import AudioDelta, Event

SPEAKING = 1
GREETING = "Hello, how are you?"
Clause = tuple[str, str]  # As it is to be said, and as it was written


@dataclass(frozen=True)
class Manner:
    voice: str
    is_repeatable: bool
    choice: int = 0


@dataclass(frozen=True)
class Speaking:
    voices: Voices

    async def __call__(
        self, scope: Scope, manner: Manner, clauses: AsyncIterator[Clause], out: Sink[Event]
    ) -> None:
        """A clause's last sound, which is usually its only one, carries its text."""
        speaker = await self.voices.speaker(scope, manner.voice, manner.is_repeatable)
        async for clause, text in clauses:
            held = None
            async for samples, rate in speaker(clause):
                scope.plays(len(samples) / rate)
                if held:
                    await out.send(held)
                held = AudioDelta(manner.choice, samples, rate, says="")
            assert held, "With nothing to say, a voice is silent for a moment."
            await out.send(replace(held, says=text))

    async def warm_up(self, scope: Scope) -> None:
        speaker = await self.voices.speaker(scope, self.voices.names[0], repeatable=True)
        await anext(speaker(GREETING))
