"""What a family supplies so that it can be sized, loaded and put to work beside others."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Protocol

from antiphon.engine.engine import Engine
from antiphon.engine.scope import Scope
from antiphon.executor.stages import Stages
from antiphon.kernels.paged import pages_for
from antiphon.nn.checkpoint import Checkpoint
from antiphon.protocol.config import EngineConfig, Placement
from antiphon.protocol.events import Segment
from antiphon.protocol.parts import Samples
from antiphon.protocol.requests import TranscriptionRequest
from antiphon.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Footprint:
    """A checkpoint's needs, from its configuration alone."""

    multiplied_parameters: int
    embedding_parameters: int
    cache_values_per_token: int
    positions: int
    fixed_cache_tokens: int = 0  # If 0, the cache is sized to the context length and the free memory.
    unquantised_parameters: int = 0
    media_values: int = 0  # Activations for its largest input, which the cache should leave room for
    decoders: tuple[Any, ...] = ()  # Their configurations. Ranks can split the first.
    int4_parameters: int = 0  # Those of the multiplied ones that int4 applies to
    expert_parameters: int = 0  # Those of these that are in experts, whose groups are longer
    media_tokens: int = 0  # Of that largest input, if a shorter context means a smaller one
    working_bytes: int = 0  # What else it holds on a GPU at its peak, such as a vocoder's graphs
    speaker_bytes: int = 0  # For each request that is speaking, outside the cache

    def __add__(self, other: "Footprint") -> "Footprint":
        """Of two stages on one device. Their caches grow together, up to the first's positions."""
        sums = {each.name: getattr(self, each.name) + getattr(other, each.name) for each in fields(self)}
        return replace(Footprint(**sums), positions=self.positions)


@dataclass(frozen=True)
class Materials:
    name: str
    folder: Path
    config: Any
    tokenizer: Tokenizer
    checkpoint: Checkpoint
    engine: Engine
    context: int
    cache_tokens: int
    flags: EngineConfig
    stages: Stages = field(default_factory=lambda: Stages(Placement()))
    speakers_bytes: int = 0  # Left for speakers, beyond the footprint's `working_bytes`

    @property
    def pages(self) -> int:
        return pages_for(self.cache_tokens) + 1  # One spare, for copying a shared page.


class Ears(Protocol):
    def transcribe(self, scope: Scope, request: TranscriptionRequest) -> AsyncIterator[Segment]:
        """Refuses a bad request when called, before it is iterated."""


Speaker = Callable[[str], AsyncIterator[tuple[Samples, int]]]  # A clause to pieces of sound, and their rate


class Voices(Protocol):
    names: tuple[str, ...]

    async def speaker(self, scope: Scope, name: str, repeatable: bool) -> Speaker: ...
