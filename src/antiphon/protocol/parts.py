"""The contents of a message, decoded."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]
Pixels = NDArray[np.uint8]

INPUT_RATE = 16_000
OUTPUT_RATE = 24_000


@dataclass(frozen=True, eq=False)
class Audio:
    """Mono samples at `INPUT_RATE`, with full scale at 1."""

    samples: Samples

    @property
    def seconds(self) -> float:
        return len(self.samples) / INPUT_RATE


@dataclass(frozen=True, eq=False)
class Picture:
    """Upright RGB pixels, shaped (height, width, 3)."""

    pixels: Pixels
    high_detail: bool = False


@dataclass(frozen=True, eq=False)
class Video:
    """Frames sampled evenly over `seconds`, and the sound track if it was asked for and exists."""

    frames: tuple[Pixels, ...]
    seconds: float
    sound: Audio | None = None


class Transcript(str):
    """A recording's words, which stand in for it. To all but the cascade they are plain text."""


Media = Audio | Picture | Video
Part = str | Media


@dataclass(frozen=True)
class ToolCall:
    """A function call from an earlier turn."""

    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # The call that a message in the role "tool" answers
