"""A conversation in which the model listens and speaks at once. Each `Unit` gets one `Reaction`."""

from dataclasses import dataclass
from typing import Literal

from antiphon.protocol.parts import INPUT_RATE, Audio, Pixels, Samples

UNIT_SAMPLES = INPUT_RATE


@dataclass(frozen=True)
class Window:
    """When old units are forgotten."""

    mode: Literal["off", "basic", "context"] = "off"
    high_tokens: int = 8000  # In basic mode, a context longer than this is cut to `low_tokens`.
    low_tokens: int = 6000
    units: int = 24  # In context mode, this many are kept, and `memory_tokens` of what was said before.
    memory_tokens: int = 500


@dataclass(frozen=True, kw_only=True)
class DuplexRequest:
    instructions: str = ""
    opening: str = ""  # The user's text, which the model begins by answering
    speaks: bool = True
    voice_sample: Audio | None = None
    temperature: float | None = None
    seed: int | None = None
    max_unit_tokens: int | None = None
    listening_units: int = 0  # The model keeps quiet for this many at first.
    window: Window = Window()


@dataclass(frozen=True, eq=False)
class Unit:
    """`UNIT_SAMPLES` of sound, and what the camera saw meanwhile."""

    samples: Samples
    frames: tuple[Pixels, ...] = ()
    is_speech: bool = True
    must_listen: bool = False  # It also ends the model's turn.
    must_speak: bool = False
    is_aside: bool = False  # The client said that it is no interruption.


@dataclass(frozen=True, eq=False)
class Reaction:
    decision: Literal["speak", "listen", "forced_listen"]
    text: str
    samples: Samples  # At `OUTPUT_RATE`
    ends_turn: bool
    input_tokens: int
    token_ids: tuple[int, ...]  # All that the model wrote, its markers included
