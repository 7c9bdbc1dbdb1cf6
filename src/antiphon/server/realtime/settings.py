"""A session's settings. They are held in GA's shape, and read from either vocabulary."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from antiphon.media.raw import G711_RATE, Encoding
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.info import Task
from antiphon.protocol.parts import OUTPUT_RATE
from antiphon.protocol.requests import Tools
from antiphon.server.realtime.duplex_options import DuplexOptions
from antiphon.server.realtime.outbox import new_id
from antiphon.server.schemas.fields import Fields, Items, Json, Language, Languages, Name, VoiceId, voice_name
from antiphon.server.schemas.tools import read_tools
from antiphon.server.service import Service

MAX_PADDING_MS = 10_000
FORMAT_NAMES = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
FLAT_NAMES = {
    "modalities": "output_modalities",
    "max_response_output_tokens": "max_output_tokens",
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
    "output_audio_format": "audio.output.format",
    "input_audio_format": "audio.input.format",
    "input_audio_transcription": "audio.input.transcription",
    "input_audio_noise_reduction": "audio.input.noise_reduction",
    "turn_detection": "audio.input.turn_detection",
    "sample_rate_hz": "audio.input.format.rate",
}
# Null turns these off, and leaves any other as it is.
_SWITCHES = ("turn_detection", "idle_timeout_ms", "transcription", "language", "prompt", "effort")
_SILENCE_MS = {"high": 300, "auto": 500, "medium": 500, "low": 1200}
_PATIENCE_MS = {"high": 1000, "auto": 2000, "medium": 2000, "low": 4000}
Rate = Annotated[int, Field(ge=8000, le=48_000)]


class Format(Fields):
    type: Encoding = "audio/pcm"
    rate: Rate | None = Field(default=None, validation_alias=AliasChoices("sample_rate_hz", "rate"))

    @model_validator(mode="after")
    def _only_pcm_keeps_a_rate(self) -> Self:
        """Or G.711's would outlast a change to PCM."""
        self.rate = self.rate if self.type == "audio/pcm" else None
        return self

    def rate_or(self, default: int) -> int:
        return self.rate or default if self.type == "audio/pcm" else G711_RATE

    def shown(self, rate: int) -> Json:
        if self.type != "audio/pcm":
            return {"type": self.type}
        name = "rate" if rate == OUTPUT_RATE else "sample_rate_hz"  # OpenAI's `rate` has only one value.
        return {"type": self.type, name: rate}


class Transcription(Fields):
    model: str | None = Field(default=None, max_length=200)
    language: Language = None
    languages: Languages | None = None
    prompt: str | None = Field(default=None, max_length=16_384)
    keywords: Items[Annotated[str, Field(max_length=200)]] | None = Field(default=None, max_length=200)


class TurnDetection(Fields):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=MAX_PADDING_MS)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)
    idle_timeout_ms: int | None = Field(default=None, ge=1000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool | None = None

    @property
    def silence_ms(self) -> int:
        return self.silence_duration_ms if self.type == "server_vad" else _SILENCE_MS[self.eagerness]

    @property
    def patience_ms(self) -> int:
        """The silence after which `semantic_vad` ends even a turn that seems unfinished."""
        return _PATIENCE_MS[self.eagerness]


class _InputSettings(Fields):
    format: Format = Format()
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = None


class _OutputSettings(Fields):
    format: Format = Format()
    voice: Name | VoiceId | None = None
    speed: float = Field(default=1.0, ge=0.25, le=4)


class _AudioSettings(Fields):
    input: _InputSettings = _InputSettings()
    output: _OutputSettings = _OutputSettings()


class _ReasoningSetting(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None


class _NamedFunction(Fields):
    name: Name | None = None


class _ToolChoice(_NamedFunction):
    type: Name
    function: _NamedFunction | None = None


class _TokenLimits(Fields):
    post_instructions: None = None


class _Retention(Fields):
    type: Literal["retention_ratio"]
    retention_ratio: float = Field(ge=0, le=1)
    token_limits: _TokenLimits | None = None


def _merged(old: Json, new: Mapping[str, Any], depth: int = 3) -> Json:
    merged = dict(old)
    for name, value in new.items():
        if name == "format" and isinstance(value, str):
            value = {"type": FORMAT_NAMES.get(value, value)}
        if depth and isinstance(value, Mapping) and name != "tool_choice":
            merged[name] = _merged(old[name] if isinstance(old.get(name), dict) else {}, value, depth - 1)
        elif value is not None or name in _SWITCHES:
            merged[name] = value
    return merged


class Settings(DuplexOptions):
    unsupported = {"prompt": (), "include": ()}  # noqa: RUF012

    type: Literal["realtime", "transcription"] | None = None
    model: Name | None = None
    instructions: str = ""
    output_modalities: Items[Literal["text", "audio"]] = Field(default=["text"], min_length=1, max_length=2)
    audio: _AudioSettings = _AudioSettings()
    max_output_tokens: Annotated[int, Field(ge=1, le=2**31)] | Literal["inf"] = "inf"
    temperature: float | None = Field(default=None, ge=0, le=2)
    seed: int | None = None
    tools: Items[Json] = Field(default=[])
    tool_choice: Name | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningSetting = _ReasoningSetting()
    truncation: Literal["auto", "disabled"] | _Retention = "auto"

    @classmethod
    def initial(cls, service: Service, given: Any) -> Self:
        info = service.info
        defaults: Json = {
            "type": None if info.does(Task.GENERATE) or not info.does(Task.TRANSCRIBE) else "transcription",
            "output_modalities": ["audio" if info.voices else "text"],
            "turn_detection": {},
            "auto_response": service.conventions.auto_response,
        }
        return cls().updated(service, defaults).updated(service, given)

    def updated(self, service: Service, given: Any, where: str = "session") -> Self:
        """These settings with the given ones laid over them, or a refusal that changes nothing."""
        if not isinstance(given, Mapping):
            raise InvalidRequest(f"`{where}` must be a JSON object.", where)
        values = self.model_dump(exclude_none=True)
        if isinstance(nested := given.get("extra_body"), Mapping):
            given = {**nested, **given}
        for flat, path in FLAT_NAMES.items():
            if flat in given:
                nested = given[flat]
                for name in reversed(path.split(".")):
                    nested = {name: nested}
                values = _merged(values, nested)
        settings = self.read(_merged(values, given), where)
        service.check_model(settings.model)
        if settings.type == "transcription":
            service.info.require(Task.TRANSCRIBE, f"{where}.type")
        elif settings.type and not service.info.does(Task.SPEAK):
            service.info.require(Task.GENERATE, f"{where}.type")
        if settings.instructions:
            service.check_prompt_size(f"{where}.instructions", chars=len(settings.instructions))
        settings.check_duplex(service, is_duplex := settings.is_duplex(service), where)
        if is_duplex and settings.tools:
            raise InvalidRequest("A duplex conversation calls no functions.", f"{where}.tools")
        settings.voice(service, where)
        settings.functions(where)
        return settings

    def is_duplex(self, service: Service) -> bool:
        return service.info.is_duplex and self.type != "transcription" and self._wants_duplex()

    def _wants_duplex(self) -> bool:
        """A client that brings functions, or holds its answers back, takes turns instead."""
        detection = self.audio.input.turn_detection
        return self.auto_response and not self.tools and (not detection or detection.create_response)

    def interrupts(self, service: Service) -> bool:
        """Whether detected speech cancels a response."""
        asked = (self.audio.input.turn_detection or TurnDetection()).interrupt_response
        return self._interrupts_by_default(service) if asked is None else asked

    def _interrupts_by_default(self, service: Service) -> bool:
        """A duplex model decides for itself."""
        return not self.is_duplex(service) or self.overlap_policy != "listen_only"

    def first_item_id(self, response_id: str) -> str:
        return new_id("item")

    def voice(self, service: Service, where: str = "session") -> str | None:
        if "audio" not in self.output_modalities:
            return None
        return service.voice(voice_name(self.audio.output.voice), f"{where}.audio.output.voice")

    def functions(self, where: str = "session") -> Tools | None:
        choice = self.model_dump(include={"tool_choice"}, exclude_none=True)["tool_choice"]
        return read_tools(self.tools, choice, self.parallel_tool_calls, f"{where}.")

    def input_rate(self, service: Service) -> int:
        """Only OpenAI's clients give the session a `type`."""
        usual = OUTPUT_RATE if self.type else service.conventions.realtime_input_rate
        return self.audio.input.format.rate_or(usual)

    @property
    def may_forget(self) -> bool:
        return self.truncation != "disabled"

    @property
    def output_rate(self) -> int:
        return self.audio.output.format.rate_or(OUTPUT_RATE)

    @property
    def transcription(self) -> Transcription | None:
        return self.audio.input.transcription or (Transcription() if self.type == "transcription" else None)

    def shown_output(self, service: Service) -> Json:
        spoken = self.audio.output
        voice = voice_name(spoken.voice) or next(iter(service.info.voices), None)
        return {"format": spoken.format.shown(self.output_rate), "voice": voice, "speed": spoken.speed}

    def shown(self, service: Service) -> Json:
        """What is in effect. No noise is removed and nothing is traced, whatever was asked."""
        heard, detection = self.audio.input, self.audio.input.turn_detection
        audio_in = {
            "format": heard.format.shown(self.input_rate(service)),
            "transcription": self.transcription and self.transcription.model_dump(exclude_none=True),
            "turn_detection": detection
            and detection.model_dump(exclude={"eagerness"} if detection.type == "server_vad" else None)
            | {"silence_duration_ms": detection.silence_ms, "interrupt_response": self.interrupts(service)},
            "noise_reduction": None,
        }
        if self.type == "transcription":
            return {
                "type": self.type,
                "object": "realtime.transcription_session",
                "audio": {"input": audio_in},
            }
        hidden = {"ref_audio"} if service.info.is_duplex else set(DuplexOptions.model_fields)
        return self.model_dump(exclude_none=True, exclude=hidden) | {
            "type": "realtime",
            "object": "realtime.session",
            "model": self.model or service.names[0],
            "output_modalities": ["audio" if "audio" in self.output_modalities else "text"],
            "audio": {"input": audio_in, "output": self.shown_output(service)},
            "reasoning": None if self.reasoning.effort in (None, "none") else self.reasoning.model_dump(),
            "tracing": None,
        }
