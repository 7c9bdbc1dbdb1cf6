"""What a prompt is made of."""

import enum
import hashlib
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

Position = int | tuple[int, int, int]  # One number, or time, height and width


def axes(position: Position) -> tuple[int, ...]:
    return (position,) * 3 if isinstance(position, int) else position


def shifted(position: Position, distance: int) -> Position:
    if isinstance(position, int):
        return position + distance
    return position[0] + distance, position[1] + distance, position[2] + distance


def content_hash(*parts: Any) -> bytes:
    """A digest of byte strings or contiguous arrays."""
    digest = hashlib.sha256()
    for part in parts:
        view = memoryview(part)
        digest.update(repr(view.shape).encode())
        digest.update(view)
    return digest.digest()


class Mask(enum.Enum):
    CAUSAL = enum.auto()
    FULL = enum.auto()  # The span's rows see each other, and all before them.
    MEMORY = enum.auto()  # Rows that only cross-attention reads. They come first and take no positions.


@dataclass(eq=False)
class Embeds:
    """Input rows that are not tokens. `compute` runs only if the prefix cache cannot supply them.

    `digest` is of what they are made from. Without it, they and all later rows are never shared.
    """

    rows: Tensor | None = None
    compute: Callable[[], Awaitable[Tensor]] | None = None
    digest: bytes | None = None
    make: Callable[[], Tensor] | None = None  # For cheap rows: made at each use, so none are held in a queue


@dataclass(eq=False, slots=True)
class Span:
    tokens: Sequence[int]  # With `embeds`, one stand-in a row, for usage counts and penalties
    embeds: Embeds | None = None
    positions: Sequence[Position] | None = None  # By default, counting on from the largest so far
    mask: Mask = Mask.CAUSAL
    second_set: range = range(0)  # The rows that use the decoder's second set of weights

    @classmethod
    def of(
        cls, rows: Tensor, positions: Sequence[Position] | None = None, mask: Mask = Mask.CAUSAL
    ) -> "Span":
        return cls([0] * len(rows), Embeds(rows), positions, mask)


class Row(NamedTuple):
    """All that is needed to compute one cache entry, again if it was preempted."""

    source: int  # A token, or an index into `embeds`
    embeds: Embeds | None
    position: Position
    sees_ahead: int
    key: Hashable | None  # What the prefix cache knows it by
    is_second_set: bool = False


def rows_of(span: Span, next_position: int) -> list[Row]:
    count, embeds = len(span.tokens), span.embeds
    positions = span.positions
    if count == 1 and embeds is positions is None and span.mask is Mask.CAUSAL and not span.second_set:
        token = span.tokens[0]  # As at each step of an answer
        return [Row(token, None, next_position, 0, (b"", token, next_position))]
    if positions is None:
        positions = [-1] * count if span.mask is Mask.MEMORY else range(next_position, next_position + count)
    full = span.mask is Mask.FULL
    identity = embeds.digest if embeds else b""
    if full and identity is not None:  # Each row depends on the whole span.
        identity = content_hash(identity, repr((list(span.tokens), list(positions))).encode())
    if span.second_set and identity is not None:
        identity = content_hash(identity, repr(span.second_set).encode())
    sources = range(count) if embeds else span.tokens
    return [
        Row(
            source,
            embeds,
            position,
            (count - 1 - index) * full,
            None if identity is None else (identity, source, position),
            index in span.second_set,
        )
        for index, (source, position) in enumerate(zip(sources, positions, strict=True))
    ]
