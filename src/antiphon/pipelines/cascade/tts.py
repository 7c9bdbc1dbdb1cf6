"""The cascade's voice: each clause of an answer is spoken while the next is being written."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink
from antiphon.executor.stages import Stage, given
from antiphon.generation.warm_up import Discard
from antiphon.protocol.errors import LoadError
from antiphon.protocol.events import AudioDelta, Event, Finished, Started, TextDelta
from antiphon.protocol.info import Voices
from antiphon.protocol.requests import SpeechRequest
from antiphon.tasks import Speak
from antiphon.text.speakable import Clauses, written_length

SPEAKING = 1  # The voice's number as a stage
GREETING = "Hello, how are you?"
_CLAUSES_AHEAD = 64


class Clause(NamedTuple):
    spoken: str
    written: str


class Utterance(NamedTuple):
    request: SpeechRequest
    choice: int = 0


class Tts(NamedTuple):
    voices: Voices
    stage: Stage[Utterance, Clause]  # Here, or on another worker


def with_default(voices: Voices, wanted: str | None, model: str) -> Voices:
    if wanted and wanted not in voices.names:
        raise LoadError(
            f"{wanted} is not a voice of {model}, which has such as {', '.join(voices.names[:3])}."
        )
    return replace(voices, names=tuple(sorted(voices.names, key=lambda name: name != wanted)))


class _Relay:
    """Passes one choice's sound on, and tells which written clauses each piece completes."""

    def __init__(self, scope: Scope, choice: int, out: Sink[Event]) -> None:
        self._scope, self._choice, self._out = scope, choice, out
        self._unsaid: deque[Clause] = deque()
        self._said = 0  # Characters of the first of those

    async def clauses(self, clauses: AsyncIterator[Clause]) -> AsyncIterator[str]:
        async for clause in clauses:
            self._unsaid.append(clause)
            yield clause.spoken

    async def send(self, sound: Event) -> None:
        assert isinstance(sound, AudioDelta), "A voice sends only sound."
        self._scope.plays(len(sound.samples) / sound.rate)
        self._said, written = self._said + len(sound.says or ""), ""
        while self._unsaid and self._said >= len(self._unsaid[0].spoken):
            clause = self._unsaid.popleft()
            self._said, written = self._said - len(clause.spoken), written + clause.written
        await self._out.send(
            replace(sound, choice=self._choice, says=None if sound.says is None else written)
        )


@dataclass(frozen=True)
class Speaking:
    """A Speak, as a stage."""

    model: Speak
    default_voice: str

    async def __call__(
        self, scope: Scope, utterance: Utterance, clauses: AsyncIterator[Clause], out: Sink[Event]
    ) -> None:
        relay = _Relay(scope, utterance.choice, out)
        await self.model.speak(scope, utterance.request, relay.clauses(clauses), relay)

    async def warm_up(self, scope: Scope) -> None:
        await self.model.speak(
            scope, SpeechRequest(voice=self.default_voice, seed=0), given(GREETING), Discard()
        )


class _Script:
    """One choice's text, as clauses."""

    def __init__(self) -> None:
        self._cutter, self._uncut = Clauses(), ""
        self._clauses: asyncio.Queue[Clause | None] = asyncio.Queue(_CLAUSES_AHEAD)

    async def add(self, text: str) -> None:
        self._uncut += text
        await self._release(self._cutter.push(text))

    async def close(self) -> None:
        await self._release(self._cutter.flush())
        await self._clauses.put(None)

    async def clauses(self) -> AsyncIterator[Clause]:
        while clause := await self._clauses.get():
            yield clause

    async def _release(self, clauses: list[str]) -> None:
        for spoken in clauses:
            end = written_length(spoken, self._uncut)
            written, self._uncut = self._uncut[:end], self._uncut[end:]
            await self._clauses.put(Clause(spoken, written))


class SpokenAnswer:
    """Stands between a Generate and the client. A choice is `Finished` only once it has been spoken."""

    def __init__(
        self, tts: Tts, scope: Scope, request: SpeechRequest, choices: int, out: Sink[Event]
    ) -> None:
        self._stage, self._scope, self._request, self._out = tts.stage, scope, request, out
        self._scripts = [_Script() for _ in range(choices)]
        self._speeches: list[asyncio.Task[None]] = []
        self.tasks = asyncio.TaskGroup()  # Generate inside it, so that a voice that fails stops the text.

    async def send(self, event: Event) -> None:
        if isinstance(event, Finished):
            await self._scripts[event.choice].close()
            await self._speeches[event.choice]
        await self._out.send(event)
        if isinstance(event, TextDelta):
            await self._scripts[event.choice].add(event.text if event.spoken is None else event.spoken)
        elif isinstance(event, Started):
            for choice, script in enumerate(self._scripts):
                speech = self._stage(
                    self._scope, Utterance(self._request, choice), script.clauses(), self._out
                )
                self._speeches.append(self.tasks.create_task(speech))
