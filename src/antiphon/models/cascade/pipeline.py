"""Hear, then write, and speak each clause while the next is being written."""

from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from antiphon.engine.kv import Context
from antiphon.models.answering import Narrator, answer
from antiphon.models.cascade.hearing import Hearing
from antiphon.models.language import LanguageModel
from antiphon.models.roles import Ears, Speaker, Voices
from antiphon.runtime.scope import Scope
from antiphon.runtime.stream import Sink
from antiphon.runtime.writing import Prompt
from antiphon.text.speakable import Clauses, written_length
from antiphon.types.config import ModelInfo
from antiphon.types.errors import NO_ANSWERS, NO_EARS, NO_VOICE, InvalidRequest
from antiphon.types.events import AudioDelta, Event, Finished, Started, TextDelta
from antiphon.types.parts import INPUT_RATE, OUTPUT_RATE, Audio, Picture, Video
from antiphon.types.requests import (
    ChatRequest,
    CompletionRequest,
    Request,
    SpeechRequest,
    TranscriptionRequest,
)
from antiphon.types.sampling import SamplingParams


def _all_clauses(text: str) -> list[str]:
    clauses = Clauses()
    return clauses.push(text) + clauses.flush()


async def _say(scope: Scope, speaker: Speaker, clause: str, text: str, choice: int, out: Sink[Event]) -> None:
    """`text` is the clause as it was written. Its last sound, which is usually its only one, carries it."""
    held = None
    async for samples, rate in speaker(clause):
        scope.plays(len(samples) / rate)
        if held:
            await out.send(held)
        held = AudioDelta(choice, samples, rate, says="")
    await out.send(replace(held or AudioDelta(choice, np.zeros(0, np.float32), OUTPUT_RATE), says=text))


async def _narrate(
    scope: Scope, speaker: Speaker, out: Sink[Event], choice: int, deltas: AsyncIterator[TextDelta]
) -> bool:
    async def write(to_voice: Sink[tuple[str, str]]) -> None:
        clauses, unsaid = Clauses(), ""

        async def pass_on(released: list[str]) -> None:
            nonlocal unsaid
            for clause in released:
                end = written_length(clause, unsaid)
                text, unsaid = unsaid[:end], unsaid[end:]
                await to_voice.send((clause, text))

        async for delta in deltas:
            unsaid += delta.text
            await pass_on(clauses.push(delta.text))
        await pass_on(clauses.flush())

    async for clause, text in scope.stream(write):
        await _say(scope, speaker, clause, text, choice, out)
    return False


@dataclass
class Cascade:
    """Any part may be absent. With both language models, `reader` answers when there is nothing to see."""

    name: str
    ears: Ears | None
    reader: LanguageModel | None
    viewer: LanguageModel | None
    voices: Voices | None

    def __post_init__(self) -> None:
        context = max((model.context for model in (self.reader, self.viewer) if model), default=0)
        sight = self.viewer.sight if self.viewer else None
        voices, writer = self.voices.names if self.voices else (), self.reader or self.viewer
        abilities = writer.abilities() if writer else {}
        self.info = ModelInfo(
            self.name,
            context,
            bool(self.ears),
            sight,
            voices,
            hears_by_transcript=True,
            reads_aloud=bool(voices),
            **abilities,
        )

    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        match request:
            case TranscriptionRequest():
                await self._transcribe(scope, request, out)
            case SpeechRequest():
                await self._speak(scope, request, out)
            case _:
                await self._answer(scope, request, out)

    async def warm_up(self, scope: Scope) -> None:
        """Speak, hear that speech, and read a token, so that a first spoken question pays no extra."""
        samples, rate = np.zeros(INPUT_RATE, dtype=np.float32), INPUT_RATE
        if self.voices:
            speaker = await self.voices.speaker(scope, self.voices.names[0], repeatable=True)
            samples, rate = await anext(speaker("Hello, how are you?"))
        if self.ears:
            resampled = samples[np.arange(0, len(samples) - 1, rate / INPUT_RATE).astype(int)]
            async for _ in self.ears.transcribe(scope, TranscriptionRequest(audio=Audio(resampled))):
                pass
        for model in filter(None, (self.reader, self.viewer)):
            with closing(model.begin(scope)) as kv:
                await kv.feed(*model.render(scope, CompletionRequest(prompt=(0,))).spans)

    async def _speaker(self, scope: Scope, voice: str, repeatable: bool) -> Speaker:
        if not self.voices:
            raise InvalidRequest(NO_VOICE, "voice")
        scope.plays(0)
        return await self.voices.speaker(scope, voice, repeatable)

    async def _transcribe(self, scope: Scope, request: TranscriptionRequest, out: Sink[Event]) -> None:
        if not self.ears:
            raise InvalidRequest(NO_EARS, "file")
        segments = self.ears.transcribe(scope, request)
        await out.send(Started())
        async for segment in segments:
            await out.send(segment)

    async def _speak(self, scope: Scope, request: SpeechRequest, out: Sink[Event]) -> None:
        if not (clauses := _all_clauses(request.text)):
            raise InvalidRequest("`input` holds no words to speak.", "input")
        speaker = await self._speaker(scope, request.voice, request.seed is not None)
        await out.send(Started())
        for clause in clauses:
            await _say(scope, speaker, clause, clause, 0, out)
        await out.send(Finished(0, "stop"))

    def _model_for(self, request: ChatRequest | CompletionRequest) -> LanguageModel:
        groups = (
            [message.parts for message in request.messages]
            if isinstance(request, ChatRequest)
            else [request.media]
        )
        shows = any(isinstance(part, Picture | Video) for parts in groups for part in parts)
        model = (self.viewer or self.reader) if shows else (self.reader or self.viewer)
        if not model:
            raise InvalidRequest(NO_ANSWERS, "model")
        return model

    async def _answer(self, scope: Scope, request: ChatRequest | CompletionRequest, out: Sink[Event]) -> None:
        if any(stage != SamplingParams() for stage in request.later_stages):
            raise InvalidRequest("Only the first stage of this model samples.", "sampling_params_list")
        model, speaker = self._model_for(request), None
        if request.voice:
            params = request.sampling.with_defaults(model.sampling_defaults)
            speaker = await self._speaker(
                scope, request.voice, params.seed is not None or params.temperature == 0
            )

        async def narrator(kv: Context, prompt: Prompt) -> Narrator:
            assert speaker
            return partial(_narrate, scope, speaker, out)

        hearing = Hearing(self.ears, scope, request.language)
        request = await (
            hearing.chat(request) if isinstance(request, ChatRequest) else hearing.completion(request, model)
        )
        await answer(scope, model, request, out, narrator if speaker else None)
