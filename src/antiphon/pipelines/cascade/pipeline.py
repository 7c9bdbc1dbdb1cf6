"""Hear, then write, and speak each clause while the next is being written."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink
from antiphon.executor.stages import given
from antiphon.generation.language_model import LanguageModel
from antiphon.pipelines.cascade.asr import Transcribing
from antiphon.pipelines.cascade.tts import GREETING, Clause, SpokenAnswer, Tts, Utterance
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import AudioDelta, Event, Segment
from antiphon.protocol.info import ModelInfo, Task, Voices
from antiphon.protocol.parts import INPUT_RATE, Audio, Picture, Video
from antiphon.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    Request,
    SpeechRequest,
    TranscriptionRequest,
)
from antiphon.protocol.sampling import SamplingParams
from antiphon.tasks import Generate, Speak, Transcribe, TranscribeLive, WarmsUp


class _Sounds(list[AudioDelta]):
    async def send(self, item: Event) -> None:
        assert isinstance(item, AudioDelta)
        self.append(item)


def _voice_fields(voices: Voices) -> dict[str, Any]:
    languages = {each: name for name in reversed(voices.names) for each in voices.languages.get(name, ())}
    return {
        "voices": (voices.names[0], *sorted(voices.names[1:])),
        "voices_by_language": languages,
        "clones_voices": voices.clones,
        "reads_aloud": True,
    }


@dataclass
class Cascade(TranscribeLive, Speak):
    """Any part may be absent. With both an LLM and a VLM, the LLM answers when there is nothing to see."""

    name: str
    asr: Transcribe | None
    llm: Generate | None
    vlm: Generate | None
    tts: Tts | None

    def __post_init__(self) -> None:
        infos = [model.info for model in (self.llm, self.vlm) if model] or [ModelInfo("", 0, False, None, ())]
        self.info = replace(
            infos[0],
            name=self.name,
            max_model_len=max(info.max_model_len for info in infos),
            sight=infos[-1].sight,
            hears=bool(self.asr),
            hears_by_transcript=True,
            hears_live=isinstance(self.asr, TranscribeLive),
            options=tuple(option for info in infos for option in info.options),
            **_voice_fields(self.tts.voices) if self.tts else {},
        )

    async def warm_up(self, scope: Scope) -> None:
        """Speak, hear that speech, and read a token, so that a first spoken question pays no extra."""
        sounds = _Sounds([AudioDelta(0, np.zeros(INPUT_RATE, np.float32), INPUT_RATE)])
        if self.tts:
            await self.speak(scope, SpeechRequest(voice=self.info.voices[0], seed=0), given(GREETING), sounds)
        if self.asr:
            samples, rate = sounds[-1].samples, sounds[-1].rate
            resampled = samples[np.arange(0, len(samples) - 1, rate / INPUT_RATE).astype(int)]
            async for _ in self.asr.transcribe(scope, TranscriptionRequest(audio=Audio(resampled))):
                pass
        for part in self.asr, self.llm, self.vlm:
            if isinstance(part, WarmsUp):
                await part.warm_up(scope)

    def transcribe(self, scope: Scope, request: TranscriptionRequest) -> AsyncIterator[Segment]:
        assert self.asr
        return self.asr.transcribe(scope, request)

    def transcribe_live(
        self, scope: Scope, request: TranscriptionRequest, sound: AsyncIterator[Audio]
    ) -> AsyncIterator[Segment]:
        assert isinstance(self.asr, TranscribeLive)
        return self.asr.transcribe_live(scope, request, sound)

    async def speak(
        self, scope: Scope, request: SpeechRequest, clauses: AsyncIterator[str], out: Sink[Event]
    ) -> None:
        tts = await self._accepting(scope, request, out)
        await tts.stage(scope, Utterance(request), (Clause(each, each) async for each in clauses), out)

    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        assert isinstance(request, ChatRequest | CompletionRequest)
        if any(stage != SamplingParams() for stage in request.later_stages):
            raise InvalidRequest("Only the first stage of this model samples.", "sampling_params_list")
        model, spoken, sampling = self._model_for(request), None, request.sampling
        if request.voice:
            if isinstance(model, LanguageModel):
                sampling = sampling.with_defaults(model.sampling_defaults)
            seed = 0 if sampling.seed is None and sampling.temperature == 0 else sampling.seed
            speech = SpeechRequest(voice=request.voice, voice_sample=request.voice_sample, seed=seed)
            scope.plays(0)
            spoken = SpokenAnswer(await self._accepting(scope, speech, out), scope, speech, sampling.n, out)
        asr, request = Transcribing(self.asr, scope, request.language), replace(request, language=None)
        request = await (
            asr.chat(request) if isinstance(request, ChatRequest) else asr.completion(request, model)
        )
        if not spoken:
            return await model.run(scope, request, out)
        async with spoken.tasks:
            await model.run(scope, request, spoken)

    async def _accepting(self, scope: Scope, request: SpeechRequest, out: Sink[Event]) -> Tts:
        """Asks the voice to say nothing, since its refusal should come before the answer begins."""
        if not self.tts:
            raise Task.SPEAK.refusal("voice")
        if request != SpeechRequest(text=request.text, voice=self.info.voices[0], seed=request.seed):
            await self.tts.stage(scope, Utterance(request), given(), out)
        return self.tts

    def _model_for(self, request: ChatRequest | CompletionRequest) -> Generate:
        groups = (
            [message.parts for message in request.messages]
            if isinstance(request, ChatRequest)
            else [request.media]
        )
        shows = any(isinstance(part, Picture | Video) for parts in groups for part in parts)
        model = (self.vlm or self.llm) if shows else (self.llm or self.vlm)
        assert model
        return model
