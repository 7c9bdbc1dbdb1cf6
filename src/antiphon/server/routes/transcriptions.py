"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import html
import math
import zlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import Field, ValidationInfo, field_validator

from antiphon.media.audio import decode_audio
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.events import Segment
from antiphon.protocol.info import Task
from antiphon.protocol.limits import MAX_NAME_CHARS
from antiphon.protocol.requests import TranscriptionRequest
from antiphon.server.exchange import Current, Exchange
from antiphon.server.openapi import EVENTS, FORM, gives, takes
from antiphon.server.schemas.fields import Fields, Json, Language, Languages, blaming
from antiphon.server.service import check_length

router = APIRouter()

_TEXTS = gives("text", EVENTS, "text/plain", "text/vtt")
_PROMPTS, _MAX_PROMPT_CHARS = ("prompt", "keywords", "hotwords"), 65_536


class _TranscriptionForm(Fields):
    unsupported = dict.fromkeys(
        """include known_speaker_names known_speaker_references top_p top_k min_p frequency_penalty
        presence_penalty repetition_penalty max_completion_tokens vllm_xargs""".split(),  # noqa: SIM905
        (),
    )

    file: bytes
    model: str | None = None
    language: Language = None
    to_language: Literal["en"] | None = None
    languages: Languages = []  # noqa: RUF012
    prompt: str = ""
    keywords: list[str] = []  # noqa: RUF012
    hotwords: str = ""
    temperature: float = Field(0.0, ge=0, le=2)
    seed: int | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] | None = None
    stream: bool = False

    @field_validator("*", mode="before")
    @classmethod
    def _bounded(cls, given: Any, info: ValidationInfo) -> Any:
        if (name := str(info.field_name)) != "file":
            check_length(given, name, _MAX_PROMPT_CHARS if name in _PROMPTS else MAX_NAME_CHARS)
        return given

    @property
    def whole_prompt(self) -> str:
        return ", ".join(filter(None, [self.prompt, *self.keywords, self.hotwords]))


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"


def _cue(segment: Segment, decimal_mark: str) -> tuple[str, str]:
    times = f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}"
    return times, " ".join(segment.text.split()).replace("-->", "->")


def _srt(segments: Sequence[Segment]) -> str:
    cues = (_cue(segment, ",") for segment in segments)
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(cues, 1))


def _vtt(segments: Sequence[Segment]) -> str:
    cues = (_cue(segment, ".") for segment in segments)
    return "WEBVTT\n\n" + "".join(f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in cues)


def _describe(index: int, segment: Segment, temperature: float) -> Json:
    spelled = segment.text.encode()
    return {
        "id": index,
        "seek": int(segment.start * 100),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": temperature,
        "avg_logprob": segment.mean_logprob,
        "compression_ratio": len(spelled) / len(zlib.compress(spelled)),
        "no_speech_prob": segment.no_speech_probability,
    }


def _transcript(segments: Sequence[Segment]) -> Json:
    ending = {"finish_reason": "length"} if any(segment.is_cut for segment in segments) else {}
    return {"text": "".join(segment.text for segment in segments).lstrip(), **ending}


async def _stream(arriving: AsyncIterator[Segment]) -> AsyncIterator[Json]:
    segments: list[Segment] = []
    async for segment in arriving:
        yield {"type": "transcript.text.delta", "delta": segment.text if segments else segment.text.lstrip()}
        segments.append(segment)
    yield {"type": "transcript.text.done", **_transcript(segments)}


async def _transcribe(exchange: Exchange, translate: bool) -> Response:
    service, form = exchange.service, await exchange.read_form(_TranscriptionForm)
    service.check_model(form.model)
    service.info.require(Task.TRANSCRIBE)
    translate = translate or bool(form.to_language)
    timestamps = form.response_format not in ("json", "text")
    if form.stream and timestamps:
        raise InvalidRequest("`stream` needs `response_format` to be json or text.", "stream")
    if form.timestamp_granularities and not timestamps:
        message = "`timestamp_granularities` needs `response_format` to be verbose_json."
        raise InvalidRequest(message, "timestamp_granularities")
    with blaming("file"):
        audio = await service.decode(decode_audio, form.file, service.limits.max_audio_seconds)
    settings: Json = form.model_dump(include={"language", "temperature", "seed"}) | {
        "languages": tuple(form.languages),
        "prompt": form.whole_prompt,
        "words": form.response_format == "verbose_json" and "word" in (form.timestamp_granularities or ()),
        "subtitles": form.response_format in ("srt", "vtt"),
    }
    _, events = await exchange.start(
        TranscriptionRequest(audio=audio, translate=translate, timestamps=timestamps, **settings)
    )
    seconds = audio.seconds
    del audio, form.file  # A long recording need not stay in two processes.
    arriving = (event async for event in events if isinstance(event, Segment))
    if form.stream:
        return exchange.event_stream(_stream(arriving))

    segments = [segment async for segment in arriving]
    cut = next((segment for segment in segments if segment.is_cut), None)
    if cut and not form.response_format.endswith("json"):  # The others have no place to say so.
        raise AntiphonError(
            f"The transcript is incomplete between {cut.start:.0f} and {cut.end:.0f} s, where the model "
            "never came to an end. With `response_format` json, it is returned as it is."
        )
    reply: Json = _transcript(segments) | {"usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    match form.response_format:
        case "text":
            return PlainTextResponse(reply["text"] + "\n")
        case "srt":
            return PlainTextResponse(_srt(segments))
        case "vtt":
            return PlainTextResponse(_vtt(segments), media_type="text/vtt")
        case "verbose_json":
            heard = segments[0].language if segments else form.language or ""
            reply |= {
                "task": "translate" if translate else "transcribe",
                "language": "english" if translate else heard,
                "duration": seconds,
                "segments": [_describe(*pair, form.temperature) for pair in enumerate(segments)],
            }
            if settings["words"]:
                words = (word for segment in segments for word in segment.words)
                reply["words"] = [
                    {"word": each.text.strip(), "start": each.start, "end": each.end} for each in words
                ]
    return JSONResponse(reply)


@router.post("/v1/audio/transcriptions", summary="Transcribe a recording", responses=_TEXTS)
@takes(_TranscriptionForm, FORM)
async def transcriptions(exchange: Current) -> Response:
    return await _transcribe(exchange, translate=False)


@router.post("/v1/audio/translations", summary="Put a recording into English", responses=_TEXTS)
@takes(_TranscriptionForm, FORM)
async def translations(exchange: Current) -> Response:
    return await _transcribe(exchange, translate=True)
