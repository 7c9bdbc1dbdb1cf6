"""Who holds each cache page, and which pages can be found again by their contents."""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import takewhile

Keys = tuple[Hashable, ...]


class PagePool:
    """A page is held (by one or more sequences), idle (unheld, but in the prefix cache) or free.

    A published page is filed under the digest of all rows before it and the keys of its own rows,
    and is never written again.
    """

    def __init__(self, size: int, max_idle: int | None = None) -> None:
        self._max_idle = size if max_idle is None else max_idle
        self.size = size
        self.holders = [0] * size
        self._free = list(range(size - 1, -1, -1))  # A stack, so that untouched memory stays untouched.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._published: dict[int, tuple[bytes, Keys]] = {}
        self._following: dict[bytes, dict[Keys, int]] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        if not self._free or len(self._idle) > self._max_idle:
            self._evict()
        page = self._free.pop()
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.holders[page] += 1
        self._idle.pop(page, None)

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            if page in self._published:
                self._idle[page] = None
            else:
                self._free.append(page)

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

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        before, keys = self._published.pop(page)
        del self._following[before][keys]
        if not self._following[before]:
            del self._following[before]
        self._free.append(page)
