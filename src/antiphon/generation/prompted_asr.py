"""Transcripts, by asking a language model that hears for one of each stretch of a recording."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from statistics import fmean

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink, Stream
from antiphon.generation.language_model import LanguageModel, answer
from antiphon.media.pauses import middle_pause, quietest
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Event, Finished, Segment, TextDelta
from antiphon.protocol.parts import INPUT_RATE, Audio, Message, Samples
from antiphon.protocol.requests import ChatRequest, TranscriptionRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.text.languages import LANGUAGES, language_codes

_LONGEST, _LONGEST_UNDIVIDED = 30 * INPUT_RATE, 8 * INPUT_RATE
_STRETCHES_AT_ONCE = 4
_SPARE_TOKENS, _TOKENS_A_SECOND = 24, 40  # Some scripts take a token a byte. More would be a loop.
_NEEDS_SPACE = re.compile(r"[^\s\u3000-\u30ff\u3400-\u9fff]")


def _stretches(samples: Samples) -> Iterator[tuple[int, int]]:
    start = 0
    while len(samples) - start > _LONGEST:
        latest = min(start + _LONGEST, len(samples) - _LONGEST // 6)  # The last is no mere scrap.
        stop = quietest(samples, start + _LONGEST * 2 // 3, latest)
        yield start, stop
        start = stop
    yield start, len(samples)


@dataclass(frozen=True)
class _Transcriber:
    scope: Scope
    thinker: LanguageModel
    request: TranscriptionRequest
    languages: list[str]
    may_think: bool

    def _question(self, audio: Audio) -> ChatRequest:
        request = self.request
        named = f"the {' or '.join(map(str.title, self.languages))} audio" if self.languages else "the audio"
        task = (
            f"Translate {named} into English text." if request.translate else f"Transcribe {named} into text."
        )
        hint = (Message("system", (request.prompt,)),) if request.prompt else ()
        return ChatRequest(
            messages=(*hint, Message("user", (audio, task))),
            reasoning_effort="none" if self.may_think else None,  # It adds an empty thought to the prompt.
        )

    async def segments(self) -> AsyncIterator[Segment]:
        stretches = _stretches(self.request.audio.samples)
        streams = (self.scope.stream(partial(self.hear, *stretch)) for stretch in stretches)
        under_way = deque(islice(streams, _STRETCHES_AT_ONCE))
        while under_way:
            async for segment in under_way.popleft():
                if segment.text.strip() or segment.is_cut:
                    yield segment
            under_way += islice(streams, 1)

    async def hear(self, start: int, stop: int, out: Sink[Segment]) -> None:
        """A stretch whose words do not fit, or that sends the model into a loop, is heard in halves."""
        scope, thinker, request = self.scope, self.thinker, self.request
        audio = Audio(request.audio.samples[start:stop])
        question, may_divide = self._question(audio), stop - start > _LONGEST_UNDIVIDED
        room = thinker.context - len((await asyncio.to_thread(thinker.render, scope, question)).tokens)
        if room > 0 or not may_divide:
            most = max(1, min(room, _SPARE_TOKENS + int(_TOKENS_A_SECOND * audio.seconds)))
            sampling = SamplingParams(temperature=request.temperature, seed=request.seed, max_tokens=most)
            sampling = replace(sampling, logprobs=0) if request.timestamps else sampling
            deltas, is_cut = await self._ask(replace(question, sampling=sampling))
            if not (is_cut and may_divide):
                return await out.send(self._segment(start, stop, deltas, is_cut))
        middle = start + middle_pause(audio.samples)
        await self.hear(start, middle, out)
        await self.hear(middle, stop, out)

    async def _ask(self, question: ChatRequest) -> tuple[list[TextDelta], bool]:
        deltas, is_cut = list[TextDelta](), False
        events: Stream[Event] = self.scope.stream(
            lambda sink: answer(self.scope, self.thinker, question, sink, None)
        )
        async for event in events:
            match event:
                case TextDelta():
                    deltas.append(event)
                case Finished():
                    is_cut = event.reason == "length"
        return deltas, is_cut

    def _segment(self, start: int, stop: int, deltas: list[TextDelta], is_cut: bool) -> Segment:
        text = "".join(delta.text for delta in deltas)
        return Segment(
            start / INPUT_RATE,
            stop / INPUT_RATE,
            " " + text if start and _NEEDS_SPACE.match(text) else text,
            tuple(token for delta in deltas for token in delta.returned_ids),
            self.languages[0] if len(self.languages) == 1 else "",
            fmean([each.logprob or 0.0 for delta in deltas for each in delta.logprobs] or [0.0]),
            None,
            is_cut,
        )


def transcribe_by_prompt(
    scope: Scope, thinker: LanguageModel, request: TranscriptionRequest, may_think: bool = False
) -> AsyncIterator[Segment]:
    if request.subtitles:
        message = "This model times nothing as short as a subtitle: use json, verbose_json or text."
        raise InvalidRequest(message, "response_format")
    languages = [LANGUAGES[code] for code in language_codes(request)]
    return _Transcriber(scope, thinker, request, languages, may_think).segments()
