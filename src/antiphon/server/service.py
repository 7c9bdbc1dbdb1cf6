"""The served model as the routes and the Python API see it."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from antiphon.executor.client import WorkerClient
from antiphon.media.yielding import SMALL_BYTES
from antiphon.protocol.caller import tenant_of
from antiphon.protocol.errors import InvalidRequest, LimitExceeded, NotFound, Unavailable
from antiphon.protocol.events import Event
from antiphon.protocol.info import ModelInfo, Task
from antiphon.protocol.limits import CHARS_PER_TOKEN, MAX_NAME_CHARS, Limits, MediaAccess
from antiphon.protocol.parts import Audio, Samples
from antiphon.protocol.requests import Request
from antiphon.server.admission import Admission, Ticket
from antiphon.server.conventions import OPENAI, Conventions
from antiphon.server.metrics.recorder import Metrics
from antiphon.server.stores.tenants import Shelves
from antiphon.server.stores.transcripts import MAX_CHARS, Transcripts
from antiphon.server.stores.voices import SavedVoices

Result = TypeVar("Result")
_DRAWING_TOKENS = 1000  # For a model that only draws: about OpenAI's 32,000 characters

# The names that OpenAI's clients send when nobody has changed them.
_STOCK_MODEL = re.compile(r"(chat)?gpt-.+|o\d(-.+)?|whisper-1|tts-1(-.+)?|dall-e-\d")
_STOCK_VOICE = re.compile(
    "default|alloy|ash|ballad|cedar|coral|echo|fable|marin|nova|onyx|sage|shimmer|verse"
)


def check_length(text: str | list[str] | None, param: str, most: int = MAX_NAME_CHARS) -> None:
    """Before a name is folded or normalised, which can take quadratic time."""
    texts = text if isinstance(text, list) else [text]
    if sum(len(each) for each in texts if isinstance(each, str | bytes)) > most:
        raise LimitExceeded(f"`{param}` is over the limit of {most:,} characters.", param)


@dataclass
class Service:
    worker: WorkerClient
    limits: Limits = field(default_factory=Limits)
    access: MediaAccess = field(default_factory=MediaAccess)
    served_names: tuple[str, ...] = ()
    conventions: Conventions = OPENAI
    allowed_origins: tuple[str, ...] = ()
    stun_server: str | None = None
    turn_model: Callable[[Samples], float] | None = None  # How likely it is that this sound ends a turn
    saved_voices: SavedVoices = field(default_factory=SavedVoices)
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    loopback_port: int | None = None  # If only this machine can connect
    admission: Admission = field(default_factory=Admission)
    conversations: int = 0  # Live ones, now open
    transcripts: Shelves[Transcripts] = field(default_factory=lambda: Shelves(Transcripts, MAX_CHARS))
    # Few threads, since each decode may briefly hold hundreds of megabytes. Small files have their own.
    _decoders: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2, "media"))
    _small_decoders: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2, "media"))

    @property
    def info(self) -> ModelInfo:
        return self.worker.info

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_names or (self.info.name,)

    @cached_property
    def tenants(self) -> dict[bytes, str]:
        """By key, in the order of the keys."""
        return {key: tenant_of(key) for key in map(str.encode, self.api_keys)}

    @cached_property
    def metrics(self) -> Metrics:
        """Their labels are known once the model has loaded."""
        return Metrics(self.names[0], self.worker.placements)

    def run(
        self,
        request: Request,
        ticket: Ticket | None,
        conversation: str | None = None,
        is_counted: bool = True,
    ) -> "aclosing[AsyncGenerator[Event, None]]":
        """The request's events, which admission and the metrics watch. A live turn needs no ticket."""
        events = self.worker.run(request, conversation=conversation)
        return aclosing(self.admission.watch(self.metrics.watch(events) if is_counted else events, ticket))

    @contextmanager
    def connection(self) -> Iterator[None]:
        """Holds one of the places for live connections."""
        if self.conversations >= (most := self.limits.max_conversations):
            message = f"The server is at its limit of {most} live connections (--max-conversations)."
            raise Unavailable(message, code="too_many_conversations")
        self.conversations += 1
        try:
            yield
        finally:
            self.conversations -= 1

    def check_model(self, name: str | None) -> None:
        check_length(name, "model")
        if name not in (self.info.name, *self.names, None, "") and not _STOCK_MODEL.fullmatch(name or ""):
            message = f"The model {str(name)[:100]!r} does not exist; this server has {self.names[0]!r}."
            raise NotFound(message, "model", "model_not_found")

    def voice(self, name: str | None, param: str, language: str | None = None) -> str:
        """A stock name names no voice of ours, so `language` then chooses."""
        check_length(name, param)
        voices = self.info.voices
        if not voices:
            raise Task.SPEAK.refusal(param)
        if name is None or _STOCK_VOICE.fullmatch(name.lower()):
            return self._voice_for(language) if language and self.info.voices_by_language else voices[0]
        for voice in voices:
            if voice.lower() == name.lower():
                return voice
        if self.voice_sample(name):
            return name
        raise InvalidRequest(f"`{param}` {name[:100]!r} is not a known voice: see /v1/audio/voices.", param)

    def _voice_for(self, language: str) -> str:
        voices, tag = self.info.voices_by_language, language.strip().lower().replace("_", "-")
        if voice := voices.get(tag) or voices.get(tag.partition("-")[0]):
            return voice
        message = f"No voice speaks the `language` {language[:40]!r}: see /v1/audio/voices."
        raise InvalidRequest(message, "language")

    def is_own_voice(self, name: str) -> bool:
        return bool(_STOCK_VOICE.fullmatch(name.lower())) or name.lower() in map(str.lower, self.info.voices)

    def voice_sample(self, name: str | None) -> Audio | None:
        """The recording behind a saved voice."""
        check_length(name, "voice")
        is_saved = name and self.info.clones_voices and not self.is_own_voice(name)
        return self.saved_voices.sample(name) if name and is_saved else None

    def check_prompt_size(self, param: str, chars: int = 0, tokens: int = 0) -> None:
        """Refuse what cannot fit without tokenising it. The exact count is checked later."""
        if not self.info.does(Task.DRAW):
            self.info.require(Task.GENERATE)
        context = self.info.max_model_len or _DRAWING_TOKENS
        if chars > CHARS_PER_TOKEN * context or tokens > context:
            size = f"{chars:,} characters" if chars else f"{tokens:,} tokens"
            raise LimitExceeded(
                f"The prompt's {size} are over this model's maximum context length, a limit of {context} "
                "tokens (--max-model-len).",
                param,
                "context_length_exceeded",
            )

    def check_speech_size(self, text: str, param: str = "input") -> None:
        if len(text) > (most := self.limits.max_speech_chars):
            message = f"`{param}` is over the limit of {most:,} characters (--max-speech-chars)."
            raise LimitExceeded(message, param)

    async def decode(self, decoder: Callable[..., Result], *arguments: Any) -> Result:
        """A spoken question must not wait for someone's two-hour recording."""
        loop = asyncio.get_running_loop()
        if arguments and isinstance(arguments[0], bytes | str) and len(arguments[0]) <= SMALL_BYTES:
            return await loop.run_in_executor(self._small_decoders, decoder, *arguments)
        # With the request's context, it gives way to speech.
        return await loop.run_in_executor(self._decoders, copy_context().run, decoder, *arguments)
