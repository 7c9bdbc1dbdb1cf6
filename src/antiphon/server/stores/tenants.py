"""Memory that API keys share, though none sees what another keeps in it."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from antiphon.protocol.caller import TENANT


class Shelf(Protocol):
    size: int

    def drop_oldest(self) -> None: ...


Kind = TypeVar("Kind", bound=Shelf)


class Shelves(Generic[Kind]):
    """A shelf for each tenant. Room is made on the fullest, so a busy key cannot empty a quiet one's."""

    def __init__(self, make: "Callable[[Shelves[Kind]], Kind]", room: int) -> None:
        self.room = room
        self._make = make
        self._shelves: dict[str, Kind] = {}

    def current(self) -> Kind:
        if (tenant := TENANT.get()) not in self._shelves:
            self._shelves[tenant] = self._make(self)
        return self._shelves[tenant]

    def make_room(self) -> None:
        while sum(shelf.size for shelf in self._shelves.values()) > self.room:
            max(self._shelves.values(), key=lambda shelf: shelf.size).drop_oldest()
