"""Finished responses, kept in memory so that a later request can go on from one."""

import json
from collections import Counter, OrderedDict
from dataclasses import dataclass

from antiphon.protocol.errors import NotFound
from antiphon.protocol.parts import Audio, Message, Picture
from antiphon.server.schemas.content import characters
from antiphon.server.schemas.fields import Json
from antiphon.server.stores.tenants import Shelves

MAX_BYTES = 256 * 2**20
_OBJECT_BYTES = 512  # What a response, item, message or part costs beyond its contents


def _size(message: Message) -> int:
    media = [part.pixels.nbytes for part in message.parts if isinstance(part, Picture)]
    media += [part.samples.nbytes for part in message.parts if isinstance(part, Audio)]
    objects = 1 + len(message.parts) + len(message.calls)
    return 4 * characters(message) + sum(media) + objects * _OBJECT_BYTES


@dataclass(frozen=True)
class Stored:
    encoded: bytes  # As JSON, whose size is known
    messages: tuple[Message, ...]  # The whole conversation, this response included
    items: dict[str, bytes]
    socket_id: str | None  # Of the one socket that may see it

    @property
    def own_size(self) -> int:
        items = sum(len(item) + _OBJECT_BYTES for item in self.items.values())
        return len(self.encoded) + items + 8 * len(self.messages) + _OBJECT_BYTES


class Store:
    """One tenant's. A conversation's responses share messages, which count once."""

    def __init__(self, shelves: "Shelves[Store]") -> None:
        self.size = 0
        self._shelves = shelves
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._items: dict[str, bytes] = {}
        self._uses: Counter[int] = Counter()  # By a message's identity

    def add(self, response: Json, messages: tuple[Message, ...], socket_id: str | None = None) -> None:
        items = {item["id"]: json.dumps(item).encode() for item in response["output"] if not socket_id}
        stored = Stored(json.dumps(response).encode(), messages, items, socket_id)
        if stored.own_size + sum(map(_size, messages)) > self._shelves.room:
            return  # It would push out all the others, and then itself.
        self._responses[response["id"]] = stored
        self._items |= items
        self.size += stored.own_size + sum(_size(each) for each in messages if id(each) not in self._uses)
        self._uses.update(map(id, messages))
        self._shelves.make_room()

    def drop_oldest(self) -> None:
        response_id, stored = next(iter(self._responses.items()))
        self.delete(response_id, stored.socket_id)

    def get(self, response_id: str, socket_id: str | None = None) -> Stored:
        if not (stored := self._responses.get(response_id)) or stored.socket_id not in (None, socket_id):
            raise NotFound(f"The response {response_id[:100]!r} was never stored, or is no longer kept.")
        self._responses.move_to_end(response_id)
        return stored

    def item(self, item_id: str) -> Json:
        if item_id not in self._items:
            raise NotFound(f"The item {item_id[:100]!r} was never stored, or is no longer kept.")
        return json.loads(self._items[item_id])

    def delete(self, response_id: str, socket_id: str | None = None) -> None:
        stored = self.get(response_id, socket_id)
        del self._responses[response_id]
        self.size -= stored.own_size
        for item_id in stored.items:
            del self._items[item_id]
        for message in stored.messages:
            self._uses[id(message)] -= 1
            if not self._uses[id(message)]:
                del self._uses[id(message)]
                self.size -= _size(message)
