"""A conversation's items in order, and what is forgotten when there are too many."""

from collections.abc import Sequence

from antiphon.api.realtime.items import Item
from antiphon.api.realtime.outbox import Outbox
from antiphon.api.service import Service
from antiphon.types.errors import InvalidRequest, LimitExceeded
from antiphon.types.limits import CHARS_PER_TOKEN, MAX_DECODED_PIXELS, MAX_MESSAGES
from antiphon.types.parts import Picture

KEPT = 0.5  # Forgetting changes the prompt's start and so loses its cache. It should be rare.
_RECORDINGS_KEPT = 4  # For `conversation.item.retrieve`, where the model needs only their words
_CHARS_AN_ITEM, _CHARS_A_PICTURE, _CHARS_A_SECOND = 20, 400, 50  # Roughly, in the context


def _pictures(items: Sequence[Item]) -> list[Picture]:
    return [part for item in items for part in item.parts if isinstance(part, Picture)]


def _seconds(items: Sequence[Item]) -> float:
    return sum(sound.audio.seconds for item in items for sound in item.sounds if sound.audio)


def _bulk(item: Item) -> float:
    media = _CHARS_A_PICTURE * len(_pictures([item])) + _CHARS_A_SECOND * _seconds([item])
    return _CHARS_AN_ITEM + item.chars + media


def oldest_turns(items: Sequence[Item], kept: float) -> list[Item]:
    """Whole turns, until about `kept` of the bulk is left. System messages and the last turn stay."""
    turns = [item for item in items if item.kind != "system"]
    excess, count = (1 - kept) * sum(map(_bulk, turns)), 0
    for index, item in enumerate(turns):
        if index and item.kind == "user":
            count = index
            if excess <= 0:
                break
        excess -= _bulk(item)
    return turns[:count]


class History:
    def __init__(self, service: Service, outbox: Outbox) -> None:
        self.items: list[Item] = []
        self._service = service
        self._outbox = outbox

    def find(self, item_id: str, param: str = "item_id") -> Item:
        for item in self.items:
            if item.id == item_id:
                return item
        raise InvalidRequest(f"The conversation has no item {item_id[:100]!r}.", param, "item_not_found")

    def before(self, item: Item) -> str | None:
        index = self.items.index(item)
        return self.items[index - 1].id if index else None

    def announce(self, stage: str, item: Item) -> None:
        if item in self.items:
            self._outbox.emit(
                f"conversation.item.{stage}", previous_item_id=self.before(item), item=item.shown()
            )

    def add(self, item: Item, index: int | None = None) -> None:
        self.items.insert(len(self.items) if index is None else index, item)
        if self._service.info.hears_by_transcript:
            for sound in [sound for each in self.items for sound in each.sounds][:-_RECORDINGS_KEPT]:
                if sound.transcript is not None:
                    sound.audio = None

    def remove(self, items: Sequence[Item]) -> None:
        for item in items:
            if item in self.items:
                self.items.remove(item)
                self._outbox.emit("conversation.item.deleted", item_id=item.id)

    def make_room(self, item: Item, may_forget: bool) -> None:
        """Bounds the memory. Whether a prompt fits the context is known only when it is rendered."""
        while excess := self._excess([*self.items, item]):
            if not (may_forget and (oldest := oldest_turns([*self.items, item], KEPT))):
                raise LimitExceeded(f"The conversation is over the limit of {excess}: delete some items.")
            self.remove(oldest)

    def check_size(self, items: list[Item], param: str) -> None:
        """A response's own items have the conversation's limits, however often they name one."""
        if excess := self._excess(items):
            raise LimitExceeded(f"`{param}` is over the limit of {excess}.", param)

    def _excess(self, items: list[Item]) -> str | None:
        limits, pictures = self._service.limits, _pictures(items)
        most_chars = CHARS_PER_TOKEN * max(self._service.info.max_model_len, MAX_MESSAGES)
        amounts = {
            "items": (len(items), MAX_MESSAGES),
            "parts": (sum(len(item.parts) for item in items), 4 * MAX_MESSAGES),
            "characters": (sum(item.chars for item in items), most_chars),
            "pictures": (len(pictures), limits.max_media_parts),
            "pixels": (sum(picture.pixels.size // 3 for picture in pictures), MAX_DECODED_PIXELS),
            "seconds of audio": (_seconds(items), limits.max_chat_audio_seconds),
        }
        return next((f"{most:,} {name}" for name, (amount, most) in amounts.items() if amount > most), None)
