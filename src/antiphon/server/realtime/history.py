"""A conversation's items in order, and what is forgotten when there are too many."""

from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence

from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import CHARS_PER_TOKEN, MAX_DECODED_PIXELS, MAX_MESSAGES
from antiphon.protocol.parts import INPUT_RATE, Picture
from antiphon.server.realtime.items import Item, Sound
from antiphon.server.realtime.outbox import Outbox
from antiphon.server.service import Service

KEPT = 0.5  # Forgetting changes the prompt's start and so loses its cache. It should be rare.
_RECORDINGS_KEPT = 4  # For `conversation.item.retrieve`, where the model needs only their words
_CHARS_AN_ITEM, _CHARS_A_PICTURE, _CHARS_A_SECOND = 20, 400, 50  # Roughly, in the context
_TILES_IN_DETAIL = 16


def _pictures(item: Item) -> list[Picture]:
    return [part for part in item.parts if isinstance(part, Picture)]


def _samples(item: Item) -> int:
    return sum(len(sound.audio.samples) for sound in item.sounds if sound.audio)


def bulk(item: Item) -> float:
    tiles = sum(_TILES_IN_DETAIL if picture.high_detail else 1 for picture in _pictures(item))
    media = _CHARS_A_PICTURE * tiles + _CHARS_A_SECOND * _samples(item) / INPUT_RATE
    return _CHARS_AN_ITEM + item.chars + media


def oldest_turns(items: Sequence[Item], kept: float) -> list[Item]:
    """Whole turns, until about `kept` of the bulk is left. System messages and the last turn stay."""
    turns = [item for item in items if item.kind != "system"]
    excess, count = (1 - kept) * sum(map(bulk, turns)), 0
    for index, item in enumerate(turns):
        if index and item.kind == "user":
            count = index
            if excess <= 0:
                break
        excess -= bulk(item)
    return turns[:count]


def _amounts(item: Item) -> Counter[str]:
    pictures = _pictures(item)
    return Counter(
        items=1,
        parts=len(item.parts),
        characters=item.chars,
        pictures=len(pictures),
        pixels=sum(picture.pixels.size // 3 for picture in pictures),
        samples=_samples(item),
    )


class History:
    """It keeps running totals, so that adding an item costs the same however many there are."""

    def __init__(self, service: Service, outbox: Outbox) -> None:
        self.items: list[Item] = []
        self._service = service
        self._outbox = outbox
        self._by_id: dict[str, Item] = {}
        self._calls = Counter[str]()
        self._counted: dict[Item, Counter[str]] = {}
        self._total = Counter[str]()
        self._recordings: deque[tuple[Item, Sound]] = deque()  # Whose sound is still kept
        self.rounds = 0

    def __contains__(self, item: Item) -> bool:
        return item in self._counted

    def find(self, item_id: str, param: str = "item_id") -> Item:
        if not (item := self._by_id.get(item_id)):
            raise InvalidRequest(f"The conversation has no item {item_id[:100]!r}.", param, "item_not_found")
        return item

    def index(self, item: Item) -> int:
        """Clients nearly always mean the last, which is found without a search."""
        return len(self.items) - 1 if item is self.items[-1] else self.items.index(item)

    def before(self, item: Item) -> str | None:
        index = self.index(item)
        return self.items[index - 1].id if index else None

    def announce(self, stage: str, item: Item) -> None:
        if item in self:
            self._outbox.emit(
                f"conversation.item.{stage}", previous_item_id=self.before(item), item=item.shown()
            )

    def check_names(self, item: Item) -> None:
        if item.id in self._by_id:
            message = f"The conversation already has an item {item.id!r}."
            raise InvalidRequest(message, "item.id", "item_exists")
        if item.kind == "function_call_output" and item.call_id not in self._calls:
            raise InvalidRequest(f"The conversation has no call {item.call_id!r}.", "item.call_id")

    def add(self, item: Item, index: int | None = None) -> None:
        self.items.insert(len(self.items) if index is None else index, item)
        self._by_id[item.id], self._counted[item] = item, Counter()
        if item.kind == "function_call":
            self._calls[item.call_id] += 1
        self.recount(item)
        self._recordings += ((item, sound) for sound in item.sounds if sound.needs_transcript and sound.audio)
        self._drop_recordings()

    def end_round(self) -> None:
        """The items so far have had their chance of an answer."""
        self.rounds += 1
        for item in self.items:
            item.round = min(item.round, self.rounds)

    def recount(self, item: Item) -> None:
        """Call it when an item's text or sound has changed."""
        if item in self:
            self._total.subtract(self._counted[item])
            self._counted[item] = _amounts(item)
            self._total.update(self._counted[item])

    def remove(self, items: Sequence[Item]) -> None:
        for item in items:
            if item in self:
                del self.items[self.index(item)]
                self._by_id.pop(item.id, None)
                self._total.subtract(self._counted.pop(item))
                if item.kind == "function_call":
                    self._calls[item.call_id] -= 1
                    if not self._calls[item.call_id]:
                        del self._calls[item.call_id]
                self._outbox.emit("conversation.item.deleted", item_id=item.id)
        if any(item.sounds for item in items):
            self._recordings = deque(each for each in self._recordings if each[0] in self)

    def has_room(self, item: Item) -> bool:
        return not self._excess(self._total + _amounts(item))

    def make_room(self, item: Item, may_forget: bool) -> None:
        """Bounds the memory, and forgets nothing unless that makes room. The context is checked elsewhere."""
        total, gone = self._total + _amounts(item), dict[Item, None]()
        while excess := self._excess(total):
            left = [each for each in (*self.items, item) if each not in gone] if may_forget else []
            if not (oldest := oldest_turns(left, KEPT)):
                raise LimitExceeded(f"The conversation is over the limit of {excess}: delete some items.")
            for each in oldest:
                total.subtract(self._counted[each])
            gone |= dict.fromkeys(oldest)
        self.remove(list(gone))

    async def gather(self, items: AsyncIterator[Item], param: str) -> list[Item]:
        """A response's own items have the conversation's limits, however often they name one."""
        gathered, total = [], Counter[str]()
        async for item in items:
            total.update(self._counted.get(item) or _amounts(item))
            if excess := self._excess(total):
                raise LimitExceeded(f"`{param}` is over the limit of {excess}.", param)
            gathered.append(item)
        return gathered

    def _drop_recordings(self) -> None:
        """They are transcribed in order, so those behind one that is still waiting can stay too."""
        while len(self._recordings) > _RECORDINGS_KEPT:
            item, sound = self._recordings[0]
            if sound.transcript is not None:
                sound.audio = None
                self.recount(item)
            elif not sound.error:
                break
            self._recordings.popleft()

    def _excess(self, amounts: Counter[str]) -> str | None:
        limits = self._service.limits
        bounds = {
            "items": MAX_MESSAGES,
            "parts": 4 * MAX_MESSAGES,
            "characters": CHARS_PER_TOKEN * max(self._service.info.max_model_len, MAX_MESSAGES),
            "pictures": limits.max_media_parts,
            "pixels": MAX_DECODED_PIXELS,
        }
        if amounts["samples"] > limits.max_chat_audio_seconds * INPUT_RATE:
            return f"{limits.max_chat_audio_seconds:,} seconds of audio"
        return next((f"{most:,} {name}" for name, most in bounds.items() if amounts[name] > most), None)
