"""What a model can be asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from antiphon.types.parts import Audio, Message, Picture, Video
from antiphon.types.sampling import SamplingParams


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    sampling: SamplingParams = field(default_factory=SamplingParams)
    later_stages: tuple[SamplingParams, ...] = ()  # For the stages after the one that writes text
    voice: str | None = None  # Speak the answer in this voice
    language: str | None = None  # Of the speech that comes in
    cache_salt: str = ""  # Only requests with equal salts share cached prefixes


@dataclass(frozen=True, kw_only=True)
class ChatRequest(GenerationRequest):
    messages: tuple[Message, ...]
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(GenerationRequest):
    """A prompt that is already templated. Its media take the places that the model marks for them."""

    prompt: str | tuple[int, ...]
    media: tuple[Audio | Picture | Video, ...] = ()
    add_special_tokens: bool = True
    echo: bool = False


@dataclass(frozen=True, kw_only=True)
class SpeechRequest:
    text: str
    voice: str
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class TranscriptionRequest:
    audio: Audio
    language: str | None = None
    prompt: str = ""
    translate: bool = False
    timestamps: bool = False
    temperature: float = 0.0
    seed: int | None = None


Request = ChatRequest | CompletionRequest | SpeechRequest | TranscriptionRequest
