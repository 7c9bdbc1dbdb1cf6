"""What a family's module defines. docs/adding-a-model.md has the names that it may add."""

from collections.abc import Callable
from typing import Literal, Protocol

from antiphon.loader.footprint import Footprint
from antiphon.loader.materials import Materials
from antiphon.tasks import Model, Speak, Transcribe

# Each part of a cascade is named after its flag. A whole model takes no other parts.
Role = Literal["asr_model", "text_model", "vision_model", "tts_model", "whole"]


class Family(Protocol):
    # From the configuration; and, if the family has `stages`, from the numbers of those on one worker.
    footprint: Callable[..., Footprint]
    load: Callable[[Materials], Model | Transcribe | Speak]
