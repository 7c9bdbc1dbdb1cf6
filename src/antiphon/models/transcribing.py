"""Transcripts, by asking the thinker for one."""

from antiphon.models.answering import answer
from antiphon.models.language import LanguageModel
from antiphon.runtime.scope import Scope
from antiphon.runtime.stream import Sink, Stream
from antiphon.text.languages import LANGUAGES, language_code
from antiphon.types.errors import InvalidRequest
from antiphon.types.events import Event, Segment, Started, TextDelta
from antiphon.types.parts import Message
from antiphon.types.requests import ChatRequest, TranscriptionRequest
from antiphon.types.sampling import SamplingParams

_SPARE_TOKENS, _TOKENS_A_SECOND = 24, 10  # Nobody speaks faster, so more would be a loop.


async def transcribe(
    scope: Scope,
    thinker: LanguageModel,
    request: TranscriptionRequest,
    out: Sink[Event],
    may_think: bool = False,
) -> None:
    if request.timestamps:
        message = "This model gives no timestamps: set `response_format` to json or text."
        raise InvalidRequest(message, "response_format")
    language = LANGUAGES[language_code(request.language)] if request.language else ""
    audio = f"the {language.title()} audio" if language else "the audio"
    task = f"Translate {audio} into English text." if request.translate else f"Transcribe {audio} into text."
    hint = (Message("system", (request.prompt,)),) if request.prompt else ()
    most = _SPARE_TOKENS + int(_TOKENS_A_SECOND * request.audio.seconds)
    question = ChatRequest(
        messages=(*hint, Message("user", (request.audio, task))),
        sampling=SamplingParams(temperature=request.temperature, seed=request.seed, max_tokens=most),
        reasoning_effort="none" if may_think else None,  # It adds an empty thought to the prompt.
    )
    deltas: list[TextDelta] = []
    events: Stream[Event] = scope.stream(lambda sink: answer(scope, thinker, question, sink, None))
    async for event in events:
        if isinstance(event, Started):
            await out.send(event)
        elif isinstance(event, TextDelta):
            deltas.append(event)
    if (text := "".join(delta.text for delta in deltas)).strip():
        tokens = tuple(token for delta in deltas for token in delta.returned_ids)
        await out.send(Segment(0.0, request.audio.seconds, text, tokens, language, 0.0, 0.0))
