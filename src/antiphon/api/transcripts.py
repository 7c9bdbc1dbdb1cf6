"""What spoken answers said, so that a later turn can name one by its id."""

from collections import OrderedDict

LIFETIME_SECONDS = 3600
_MAX_CHARS = 32_000_000
_ENTRY_CHARS = 200  # What an entry costs beyond its text


class Transcripts:
    def __init__(self) -> None:
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._chars = 0

    def add(self, audio_id: str, text: str) -> None:
        self._texts[audio_id] = text
        self._chars += len(text) + _ENTRY_CHARS
        while self._chars > _MAX_CHARS:
            self._chars -= len(self._texts.popitem(last=False)[1]) + _ENTRY_CHARS

    def get(self, audio_id: str) -> str | None:
        return self._texts.get(audio_id)
