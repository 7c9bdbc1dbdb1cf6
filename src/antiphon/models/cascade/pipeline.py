"""Hear, then write, and speak each clause while the next is being written."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import numpy as np

from antiphon.engine.kv import Kv
from antiphon.engine.sampler import Logits
from antiphon.models.cascade.hearing import NO_EARS, Hearing
from antiphon.models.language import LanguageModel
from antiphon.models.roles import Ears, Speaker, Voices
from antiphon.runtime.scope import Scope
from antiphon.runtime.stream import Sink
from antiphon.runtime.writing import Prompt, Writer, fit, next_logits, score
from antiphon.text.speakable import Clauses
from antiphon.types.config import ModelInfo
from antiphon.types.errors import InvalidRequest
from antiphon.types.events import AudioDelta, Echo, Event, Finished, Logprob, Started, TextDelta
from antiphon.types.parts import INPUT_RATE, Audio, Picture, Video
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


async def _say(scope: Scope, speaker: Speaker, clause: str, choice: int, out: Sink[Event]) -> None:
    samples, rate = await speaker(clause)
    scope.plays(len(samples) / rate)
    await out.send(AudioDelta(choice, samples, rate))


async def _deliver(
    scope: Scope, deltas: AsyncIterator[TextDelta], speaker: Speaker | None, choice: int, out: Sink[Event]
) -> None:
    async def write(to_voice: Sink[str]) -> None:
        clauses = Clauses()
        async for delta in deltas:
            await out.send(delta)
            for clause in clauses.push(delta.text) if speaker else ():
                await to_voice.send(clause)
        for clause in clauses.flush():
            await to_voice.send(clause)

    async for clause in scope.stream(write):
        assert speaker
        await _say(scope, speaker, clause, choice, out)


async def _read_prompt(
    kv: Kv, model: LanguageModel, prompt: Prompt, request: ChatRequest | CompletionRequest, out: Sink[Event]
) -> Logits:
    if not (isinstance(request, CompletionRequest) and request.echo):
        return await next_logits(kv, *prompt.spans)
    logprobs: list[Logprob] = []
    if request.sampling.logprobs is None:
        logits = await next_logits(kv, *prompt.spans)
    else:
        logprobs, logits = await score(kv, model.tokenizer, prompt.tokens, request.sampling.logprobs)
    spelled = b"".join(map(model.tokenizer.piece, prompt.tokens)).decode(errors="replace")
    await out.send(Echo(request.prompt if isinstance(request.prompt, str) else spelled, tuple(logprobs)))
    return logits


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
        self.info = ModelInfo(
            self.name, context, bool(self.ears), sight, self.voices.names if self.voices else ()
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
        """Run every network once, so that the first request pays for no first time."""
        samples, rate = np.zeros(INPUT_RATE, dtype=np.float32), INPUT_RATE
        if self.voices:
            speaker = await self.voices.speaker(scope, self.voices.names[0], repeatable=True)
            samples, rate = await speaker("Hello, how are you?")
        if self.ears:
            resampled = samples[np.arange(0, len(samples) - 1, rate / INPUT_RATE).astype(int)]
            async for _ in self.ears.transcribe(scope, TranscriptionRequest(audio=Audio(resampled))):
                pass
        for model in filter(None, (self.reader, self.viewer)):
            with Kv(model.scheduler, scope) as kv:
                await kv.feed(*model.render(scope, CompletionRequest(prompt=(0,))).spans)

    async def _speaker(self, scope: Scope, voice: str, repeatable: bool) -> Speaker:
        if not self.voices:
            raise InvalidRequest("This model cannot speak: start the server with --tts-voice.", "voice")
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
            await _say(scope, speaker, clause, 0, out)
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
            raise InvalidRequest("This model writes no answers: start the server with --text-model.", "model")
        return model

    async def _answer(self, scope: Scope, request: ChatRequest | CompletionRequest, out: Sink[Event]) -> None:
        model, speaker = self._model_for(request), None
        params: SamplingParams = request.sampling.with_defaults(model.sampling_defaults)
        if request.voice:
            speaker = await self._speaker(
                scope, request.voice, params.seed is not None or params.temperature == 0
            )
        hearing = Hearing(self.ears, scope, request.language)
        request = await (
            hearing.chat(request) if isinstance(request, ChatRequest) else hearing.completion(request, model)
        )
        prompt = await asyncio.to_thread(model.render, scope, request)
        params = fit(
            params, prompt.tokens, model.context, model.scheduler.decoder.vocabulary, model.default_max_tokens
        )
        await out.send(Started(tuple(prompt.tokens)))

        async def choose(choice: int, kv: Kv) -> None:
            writer = Writer(kv, model.tokenizer, prompt, params, model.eos, choice)
            await _deliver(scope, writer.deltas(logits), speaker, choice, out)
            await out.send(Finished(choice, writer.reason, kv.cached_rows))

        first = Kv(model.scheduler, scope)
        logits = await _read_prompt(first, model, prompt, request, out)
        async with asyncio.TaskGroup() as choices:
            for choice, kv in enumerate([first, *(first.fork() for _ in range(params.n - 1))]):
                choices.create_task(choose(choice, kv))
