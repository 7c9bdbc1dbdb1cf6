"""What a model can be asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from antiphon.protocol.drawing import Drawing
from antiphon.protocol.parts import Audio, Message, Picture, Video
from antiphon.protocol.sampling import SamplingParams


@dataclass(frozen=True)
class Tools:
    """Functions that the model may call."""

    definitions: tuple[Mapping[str, Any], ...]  # Each {"type": "function", "function": {...}}
    choice: Literal["none", "auto", "required"] = "auto"
    named: str | None = None  # The one function that a required call must name
    parallel: bool = True


@dataclass(frozen=True)
class Grammar:
    """What the answer must match, once any reasoning has ended."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any  # A JSON schema, a pattern, a list of strings, or a Lark or GBNF text
    param: str  # The field to blame if it cannot be enforced
    is_strict: bool = False  # For another server: ours enforces every schema.


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    sampling: SamplingParams = field(default_factory=SamplingParams)
    later_stages: tuple[SamplingParams, ...] = ()  # For the stages after the one that writes text
    voice: str | None = None  # Speak the answer in this voice
    voice_sample: Audio | None = None  # A recording to imitate, in the place of `voice`
    is_streamed: bool = False  # Someone listens as it comes, so speech may begin before its text is whole.
    options: Mapping[str, Any] = field(default_factory=dict)  # See `Option`.
    language: str | None = None  # Of the speech that comes in
    cache_salt: str = ""  # Only requests with equal salts share cached prefixes
    grammar: Grammar | None = None
    drawing: Drawing | None = None  # Answer with a picture for each choice. Any text is its plan.


@dataclass(frozen=True, kw_only=True)
class ChatRequest(GenerationRequest):
    messages: tuple[Message, ...]
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Tools | None = None
    reasoning_effort: str | None = None  # "none" turns thinking off; a template argument wins.
    thinking_budget: int | None = None  # Tokens


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(GenerationRequest):
    """A prompt that is already templated. Its media take the places that the model marks for them."""

    prompt: str | tuple[int, ...]
    media: tuple[Audio | Picture | Video, ...] = ()
    add_special_tokens: bool = True
    echo: bool = False


@dataclass(frozen=True, kw_only=True)
class DrawRequest:
    prompt: str
    pictures: tuple[Picture, ...] = ()  # To edit
    drawing: Drawing = field(default_factory=Drawing)
    # Its `n` and `seed` are the pictures'. The rest is for a plan.
    sampling: SamplingParams = field(default_factory=SamplingParams)
    thinks: bool | None = None  # Write a plan first.
    thinking_budget: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str = ""


@dataclass(frozen=True, kw_only=True)
class SpeechRequest:
    text: str = ""  # Empty if it is still being written
    voice: str
    language: str | None = None
    instructions: str = ""  # On the manner, for a model that can follow them
    voice_sample: Audio | None = None  # A recording to imitate, in the place of `voice`
    voice_sample_text: str = ""  # What is said in it
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class TranscriptionRequest:
    audio: Audio
    language: str | None = None
    languages: tuple[str, ...] = ()  # Without `language`, it is detected among these; among all if none
    prompt: str = ""
    translate: bool = False
    timestamps: bool = False  # Segments are timed as finely as the model can.
    subtitles: bool = False  # And it is refused unless that is about a sentence.
    words: bool = False  # Each word is timed too.
    temperature: float = 0.0
    seed: int | None = None
    is_live: bool = False  # `audio` is only the beginning, and the rest follows as it comes.


Request = ChatRequest | CompletionRequest | DrawRequest | SpeechRequest | TranscriptionRequest
