"""What spoken answers said, so that a later turn can name one by its id."""

from collections import OrderedDict

from antiphon.server.stores.tenants import Shelves

LIFETIME_SECONDS = 3600
MAX_CHARS = 32_000_000
_ENTRY_CHARS = 200  # What an entry costs beyond its text


class Transcripts:
    """One tenant's."""

    def __init__(self, shelves: "Shelves[Transcripts]") -> None:
        self.size = 0
        self._shelves = shelves
        self._texts: OrderedDict[str, str] = OrderedDict()

    def add(self, audio_id: str, text: str) -> None:
        self._texts[audio_id] = text
        self.size += len(text) + _ENTRY_CHARS
        self._shelves.make_room()

    def drop_oldest(self) -> None:
        self.size -= len(self._texts.popitem(last=False)[1]) + _ENTRY_CHARS

    def get(self, audio_id: str) -> str | None:
        return self._texts.get(audio_id)
