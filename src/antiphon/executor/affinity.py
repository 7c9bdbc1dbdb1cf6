"""Chooses among replicas: the least busy, unless another already holds the work's beginning."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from numpy.typing import NDArray

from antiphon.protocol.caller import TENANT
from antiphon.protocol.parts import Audio, Media, Part, Picture
from antiphon.protocol.requests import ChatRequest, CompletionRequest

Holder = TypeVar("Holder", bound=Hashable)

_BLOCK = 512  # Characters
_BLOCKS_A_REQUEST = 4  # A cached prefix of this many blocks is worth waiting behind one more request.
_MOST_FOR_A_PREFIX, _FOR_A_CONVERSATION = 4, 8  # Requests
_MARKS_KEPT = 200_000


@dataclass(frozen=True)
class Marks:
    """Hashes that tell what a request has in common with earlier ones. A wrong guess costs only time."""

    prefixes: tuple[int, ...] = ()  # Of its first block, its first two, and so on
    conversation: int | None = None  # What the next turn will follow
    follows: int | None = None


def _glimpse(values: NDArray) -> bytes:
    return values.flat[:: max(1, values.size // 509)].tobytes()


def _identity(media: Media) -> bytes:
    if isinstance(media, Audio | Picture):
        return _glimpse(media.samples if isinstance(media, Audio) else media.pixels)
    return b"".join(map(_glimpse, media.frames[:4]))


def _blocks(part: Part | tuple[int, ...]) -> Iterator[Hashable]:
    if isinstance(part, str | tuple):
        size = _BLOCK if isinstance(part, str) else _BLOCK // 4
        yield from (part[start : start + size] for start in range(0, len(part), size))
    else:
        yield from [_identity(part)] * _BLOCKS_A_REQUEST


def marks_of(request: object, conversation: str | None) -> Marks:
    """Without a name, a conversation is known by its messages: a turn repeats those of the last."""
    if not isinstance(request, ChatRequest | CompletionRequest):
        return Marks()
    chain, follows = [hash((TENANT.get(), request.cache_salt))], None

    def add(*parts: Part | tuple[int, ...]) -> None:
        for block in (block for part in parts for block in _blocks(part)):
            chain.append(hash((chain[-1], block)))

    if isinstance(request, CompletionRequest):
        add(*request.media, request.prompt)
    else:
        add(repr(request.tools.definitions) if request.tools else "")
        for message in request.messages:
            follows = ~chain[-1] if message.role == "assistant" else follows
            add(*message.parts)
    if conversation:
        return Marks(tuple(chain[1:]), hash(conversation), hash(conversation))
    return Marks(tuple(chain[1:]), ~chain[-1], follows)


class Affinity:
    def __init__(self) -> None:
        self._held: OrderedDict[tuple[Hashable, int], None] = OrderedDict()
        self._homes: OrderedDict[int, Hashable] = OrderedDict()

    def choose(self, loads: Mapping[Holder, int], marks: Marks) -> Holder:
        """Of equals, the first. A holder stands for one life of a worker, since its cache dies with it."""

        def cost(holder: Holder) -> float:
            if marks.follows is not None and self._homes.get(marks.follows) == holder:
                return loads[holder] - _FOR_A_CONVERSATION - 0.5
            blocks = sum((holder, mark) in self._held for mark in marks.prefixes)
            return loads[holder] - min(blocks / _BLOCKS_A_REQUEST, _MOST_FOR_A_PREFIX)

        chosen = min(loads, key=cost)
        for mark in marks.prefixes:
            self._held[chosen, mark] = None
            self._held.move_to_end((chosen, mark))
        if marks.conversation is not None:
            self._homes[marks.conversation] = chosen
            self._homes.move_to_end(marks.conversation)
        for table in self._held, self._homes:
            while len(table) > _MARKS_KEPT:
                table.popitem(last=False)
        return chosen
