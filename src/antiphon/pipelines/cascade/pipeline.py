"""Hear, then write, and speak each clause while the next is being written."""

from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from antiphon.engine.kv import Context
from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink
from antiphon.executor.stages import Stage, given
from antiphon.generation.answer import Narrator, answer
from antiphon.generation.language_model import LanguageModel
from antiphon.generation.loop import Prompt
from antiphon.generation.warm_up import rehearse_steps
from antiphon.loader.materials import Ears
from antiphon.pipelines.cascade.asr import Hearing
from antiphon.pipelines.cascade.tts import GREETING, Clause, Manner
from antiphon.protocol.config import ModelInfo
from antiphon.protocol.errors import NO_ANSWERS, NO_EARS, NO_VOICE, InvalidRequest
from antiphon.protocol.events import AudioDelta, Event, Finished, Started, TextDelta
from antiphon.protocol.parts import INPUT_RATE, Audio, Message, Picture, Video
from antiphon.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    Request,
    SpeechRequest,
    TranscriptionRequest,
)
from antiphon.protocol.sampling import SamplingParams
from antiphon.text.speakable import Clauses, written_length


@runtime_checkable
class _Rehearses(Protocol):
    async def warm_up(self, scope: Scope) -> None: ...


class _Sounds(list[AudioDelta]):
    async def send(self, item: Event) -> None:
        assert isinstance(item, AudioDelta)
        self.append(item)


async def _rehearse(scope: Scope, model: LanguageModel) -> None:
    """A CPU's kernels were all compiled as the model loaded, so there a token is enough."""
    with closing(model.begin(scope)) as kv:
        await kv.feed(*model.render(scope, CompletionRequest(prompt=(0,))).spans)
        if model.compiles_on_use:
            await rehearse_steps(kv, model.context - 1)
    if model.compiles_on_use and model.sight:
        shown = Message("user", (Picture(np.zeros((64, 64, 3), np.uint8)),))
        if len((prompt := model.render(scope, ChatRequest(messages=(shown,)))).tokens) < model.context:
            with closing(model.begin(scope)) as kv:
                await kv.feed(*prompt.spans)


def _all_clauses(text: str) -> list[str]:
    clauses = Clauses()
    return clauses.push(text) + clauses.flush()


async def _narrate(
    scope: Scope,
    speaking: Stage[Manner, Clause],
    manner: Manner,
    out: Sink[Event],
    choice: int,
    deltas: AsyncIterator[TextDelta],
) -> bool:
    async def write(to_voice: Sink[Clause]) -> None:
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

    await speaking(scope, replace(manner, choice=choice), scope.stream(write), out)
    return False


@dataclass
class Cascade:
    """Any part may be absent. With both language models, `reader` answers when there is nothing to see."""

    name: str
    ears: Ears | None
    reader: LanguageModel | None
    viewer: LanguageModel | None
    voices: tuple[str, ...]
    voices_by_language: Mapping[str, str]
    speaking: Stage[Manner, Clause] | None

    def __post_init__(self) -> None:
        context = max((model.context for model in (self.reader, self.viewer) if model), default=0)
        sight = self.viewer.sight if self.viewer else None
        writer = self.reader or self.viewer
        abilities = writer.abilities() if writer else {}
        self.info = ModelInfo(
            self.name,
            context,
            bool(self.ears),
            sight,
            self.voices,
            hears_by_transcript=True,
            reads_aloud=bool(self.voices),
            voices_by_language=self.voices_by_language,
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
        sounds = _Sounds([AudioDelta(0, np.zeros(INPUT_RATE, np.float32), INPUT_RATE)])
        if self.speaking:
            await self.speaking(scope, Manner(self.info.voices[0], True), given((GREETING, GREETING)), sounds)
        if self.ears:
            samples, rate = sounds[-1].samples, sounds[-1].rate
            resampled = samples[np.arange(0, len(samples) - 1, rate / INPUT_RATE).astype(int)]
            async for _ in self.ears.transcribe(scope, TranscriptionRequest(audio=Audio(resampled))):
                pass
        if isinstance(self.ears, _Rehearses):
            await self.ears.warm_up(scope)
        for model in filter(None, (self.reader, self.viewer)):
            await _rehearse(scope, model)

    async def _stage_for(self, scope: Scope, manner: Manner, out: Sink[Event]) -> Stage[Manner, Clause]:
        if not self.speaking:
            raise InvalidRequest(NO_VOICE, "voice")
        scope.plays(0)
        if manner.voice != self.info.voices[0]:  # That it fails to load should be known before the answer.
            await self.speaking(scope, manner, given(), out)
        return self.speaking

    async def _transcribe(self, scope: Scope, request: TranscriptionRequest, out: Sink[Event]) -> None:
        if not self.ears:
            raise InvalidRequest(NO_EARS, "file")
        segments = self.ears.transcribe(scope, request)
        await out.send(Started())
        async for segment in segments:
            await out.send(segment)

    async def _speak(self, scope: Scope, request: SpeechRequest, out: Sink[Event]) -> None:
        clauses = _all_clauses(request.text) or [""]  # Frameworks send pieces such as "..." on their own.
        manner = Manner(request.voice, request.seed is not None)
        speaking = await self._stage_for(scope, manner, out)
        await out.send(Started())
        await speaking(scope, manner, given(*((clause, clause) for clause in clauses)), out)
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
        model, narrate = self._model_for(request), None
        if request.voice:
            params = request.sampling.with_defaults(model.sampling_defaults)
            manner = Manner(request.voice, params.seed is not None or params.temperature == 0)
            narrate = partial(_narrate, scope, await self._stage_for(scope, manner, out), manner, out)

        async def narrator(kv: Context, prompt: Prompt) -> Narrator:
            assert narrate
            return narrate

        hearing = Hearing(self.ears, scope, request.language)
        request = await (
            hearing.chat(request) if isinstance(request, ChatRequest) else hearing.completion(request, model)
        )
        await answer(scope, model, request, out, narrator if narrate else None)
