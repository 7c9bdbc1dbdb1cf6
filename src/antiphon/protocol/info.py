"""What a model says that it can do. Routes go by this, and never by its name."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from antiphon.protocol.errors import InvalidRequest


class Task(enum.StrEnum):
    """`antiphon.tasks` has the method for each."""

    GENERATE = enum.auto()
    TRANSCRIBE = enum.auto()
    SPEAK = enum.auto()
    DRAW = enum.auto()
    CONVERSE = enum.auto()

    def refusal(self, param: str | None) -> InvalidRequest:
        """For a request that needs it of a model that lacks it."""
        return InvalidRequest(_REFUSALS[self], param, "unsupported_parameter" if self is Task.DRAW else None)


_REFUSALS = {
    Task.GENERATE: "This model writes no answers: start the server with --text-model.",
    Task.TRANSCRIBE: "This model cannot hear: start the server with --asr-model.",
    Task.SPEAK: "This model cannot speak: start the server with --tts-model or --tts-voice.",
    Task.DRAW: "This model cannot draw pictures.",
    Task.CONVERSE: "This model holds no duplex conversations.",
}


@dataclass(frozen=True)
class Option:
    """A request field of one model's own. The server checks it, and passes it on in `request.options`."""

    name: str
    type: Any  # As in an annotation
    least: float | None = None
    most: float | None = None
    # With no `modalities`, a field for drawing asks for a picture.
    group: Literal["drawing", "sampling", "mm_processor_kwargs"] = "drawing"
    means: str = ""  # A common field that it stands for, and outranks


@dataclass(frozen=True)
class Voices:
    """What a model that reads aloud can speak in."""

    names: tuple[str, ...]  # The best first, and so the default
    # For each voice: its tags ("en-us"), codes and English names, in lower case. Empty if they speak many.
    languages: Mapping[str, Collection[str]] = field(default_factory=dict)
    clones: bool = False  # It can imitate a recording.


@dataclass(frozen=True)
class Sight:
    """How much of a picture or video a model can use, so that no more is decoded."""

    image_side: int
    video_side: int
    video_fps: float
    video_frames: int


@dataclass(frozen=True)
class ModelInfo:
    name: str
    max_model_len: int  # 0 if the model writes no answers
    hears: bool
    sight: Sight | None
    voices: tuple[str, ...]  # The default comes first; none if the model does not speak
    hears_by_transcript: bool = False  # A recording's transcript can stand in for it, with no loss.
    reads_aloud: bool = False  # It speaks any text, and not only its own answers.
    reasons: bool = False
    calls_functions: bool = False
    clones_voices: bool = False
    is_duplex: bool = False  # It can listen while it speaks, and decides for itself when to.
    drawing_side: int = 0  # The longest side of a picture that it draws; 0 if it draws none
    drawing_stride: int = 1  # Sides are rounded down to a multiple of this.
    # For each tag ("en-us"), code and English name, in lower case. Empty if its voices speak many.
    voices_by_language: Mapping[str, str] = field(default_factory=dict, hash=False)
    hears_live: bool = False  # It transcribes sound while that is still coming.
    is_remote: bool = False  # Another server writes its text, so work may cost money, and tokens have no ids.
    options: tuple[Option, ...] = ()

    def does(self, task: Task) -> bool:
        signs = {
            Task.GENERATE: self.max_model_len,
            Task.TRANSCRIBE: self.hears,
            Task.SPEAK: self.reads_aloud,
            Task.DRAW: self.drawing_side,
            Task.CONVERSE: self.is_duplex,
        }
        return bool(signs[task])

    def require(self, task: Task, param: str | None = "model") -> None:
        if self.does(task):
            return
        if task is Task.SPEAK and self.voices:
            raise InvalidRequest("This model speaks only its own answers: use /v1/chat/completions.", param)
        raise task.refusal(param)
