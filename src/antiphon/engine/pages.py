"""Who holds each cache page, and which pages can be found again by their contents."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from itertools import takewhile

from antiphon.engine.memory import Blocks

Keys = tuple[Hashable, ...]


class PagePool:
    """One decoder's pages. Each is held (by one or more sequences), idle (only in the prefix cache) or free.

    A published page is filed under the digest of all rows before it and the keys of its own rows,
    and is never written again.
    """

    def __init__(self, blocks: Blocks, pages_a_block: int = 1, max_idle: int | None = None) -> None:
        self._blocks = blocks
        self._pages_a_block = pages_a_block
        self.size = blocks.size * pages_a_block
        self._max_idle = self.size if max_idle is None else max_idle
        self.holders = [0] * self.size
        self._held = 0
        self._busy: Counter[int] = Counter()  # How many pages of each busy block are held
        self._free: dict[int, None] = {}  # In blocks that we have claimed
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._published: dict[int, tuple[bytes, Keys]] = {}
        self._following: dict[bytes, dict[Keys, int]] = {}

    @property
    def available(self) -> int:
        return self.size - self._held - (self._blocks.busy - len(self._busy)) * self._pages_a_block

    def take(self) -> int:
        if len(self._idle) > self._max_idle:
            self._evict(next(iter(self._idle)))
        if not self._free:
            if (block := self._blocks.claim()) is None:
                self._evict(next(iter(self._idle)))
            else:
                self._free.update(dict.fromkeys(reversed(self._pages_of(block))))
        page, _ = self._free.popitem()
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self.holders[page] += 1
        if self.holders[page] == 1:
            self._held += 1
            self._busy[page // self._pages_a_block] += 1
            self._idle.pop(page, None)
            self._blocks.idle.pop(page // self._pages_a_block, None)

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        block = page // self._pages_a_block
        self._held -= 1
        self._busy[block] -= 1
        if not self._busy[block]:
            del self._busy[block]
            self._blocks.idle[block] = self._vacate
        if page in self._published:
            self._idle[page] = None
        else:
            self._set_free(page)

    def is_private(self, page: int) -> bool:
        return self.holders[page] == 1 and page not in self._published

    def publish(self, page: int, before: bytes, keys: Keys) -> None:
        if (
            page not in self._published
            and self._following.setdefault(before, {}).setdefault(keys, page) == page
        ):
            self._published[page] = (before, keys)

    def find(self, before: bytes, keys: Keys) -> tuple[int, int]:
        """The page whose rows begin most like `keys`, and how many rows agree (0 if none do)."""
        candidates = self._following.get(before, {})
        if keys in candidates:
            return candidates[keys], len(keys)
        agreed, page = max(
            (
                (len(list(takewhile(lambda pair: pair[0] == pair[1], zip(keys, other, strict=False)))), page)
                for other, page in candidates.items()
            ),
            default=(0, -1),
        )
        return page, agreed

    def _pages_of(self, block: int) -> range:
        return range(block * self._pages_a_block, (block + 1) * self._pages_a_block)

    def _vacate(self, block: int) -> None:
        for page in [page for page in self._pages_of(block) if page in self._idle]:
            self._evict(page)

    def _evict(self, page: int) -> None:
        del self._idle[page]
        before, keys = self._published.pop(page)
        del self._following[before][keys]
        if not self._following[before]:
            del self._following[before]
        self._set_free(page)

    def _set_free(self, page: int) -> None:
        self._free[page], block = None, page // self._pages_a_block
        if block not in self._busy and all(other in self._free for other in self._pages_of(block)):
            for other in self._pages_of(block):
                del self._free[other]
            del self._blocks.idle[block]
            self._blocks.free.append(block)
