"""One sequence's rows, and the pages that hold as many of them as are computed."""

import itertools
import time
from collections.abc import Callable

from antiphon.engine.owner import Owner
from antiphon.engine.pages import Keys, PagePool
from antiphon.engine.span import Row, content_hash
from antiphon.kernels.paged import PAGE, pages_for
from antiphon.nn.decoder import Decoder
from antiphon.protocol.caller import Lane

_serials = itertools.count()
# Each further sequence of one owner in one decoder counts as this much younger, so that many choices cannot
# keep newcomers out.
_SIBLING_SECONDS = 5.0
_BULK_SECONDS = 30.0  # And so does an item of a batch.


class CachedSequence:
    def __init__(self, pool: PagePool, decoder: Decoder, owner: Owner, siblings: int) -> None:
        self._pool = pool
        self._decoder = decoder
        self.owner = owner
        handicap = _SIBLING_SECONDS * siblings + _BULK_SECONDS * (owner.lane is Lane.BULK)
        self.seniority = (owner.arrival + handicap, next(_serials))
        self.rows: list[Row] = []
        self.memory_rows = 0
        self.pages: list[int] = []
        self.computed = 0
        self.edited = False  # Its cache no longer follows from its rows, so it cannot be rebuilt or shared.
        # How many of its first rows were computed elsewhere, and what writes them to its pages
        self.origin: tuple[int, Callable[[list[int]], None]] | None = None
        self.last_step = time.monotonic()
        self._digests = [content_hash(owner.cache_salt.encode())]  # Of the rows before each page

    def copy_from(self, other: "CachedSequence") -> None:
        self.rows, self._digests = other.rows.copy(), other._digests.copy()
        self.memory_rows, self.computed, self.edited = other.memory_rows, other.computed, other.edited
        self.origin = other.origin
        self.pages = other.pages[: pages_for(other.computed)]
        for page in self.pages:
            self._pool.hold(page)

    def _keys(self, index: int, limit: int) -> Keys:
        rows = self.rows[index * PAGE : min((index + 1) * PAGE, limit)]
        return tuple(row.key for row in itertools.takewhile(lambda row: row.key is not None, rows))

    def _chain(self, keys: Keys) -> None:
        self._digests.append(content_hash(self._digests[-1], repr(keys).encode()))

    def adopt_prefix(self, limit: int) -> None:
        """Start from whatever the prefix cache has of the first `limit` rows."""
        while keys := self._keys(len(self.pages), limit):
            page, agreed = self._pool.find(self._digests[-1], keys)
            if agreed:
                self._pool.hold(page)
                self.pages.append(page)
                self.computed += agreed
            if agreed < PAGE:
                return
            self._chain(keys)

    def publish(self, unfinished_page: bool = False) -> None:
        while not self.edited and (unfinished_page or len(self._digests) * PAGE <= self.computed):
            index = len(self._digests) - 1
            keys = self._keys(index, self.computed)
            if len(keys) == PAGE or (keys and unfinished_page):
                self._pool.publish(self.pages[index], self._digests[-1], keys)
            if len(keys) < PAGE:
                return
            self._chain(keys)

    def lacks_only_a_token(self) -> bool:
        """Whether its last row is a token that a page of its own has room for"""
        page = self.computed // PAGE
        is_last = self.computed + 1 == len(self.rows) and page < len(self.pages)
        return is_last and self.rows[-1].embeds is None and self._pool.is_private(self.pages[page])

    def _shared_from(self, index: int) -> list[int]:
        used = min(len(self.pages), pages_for(len(self.rows)))
        return [at for at in range(index // PAGE, used) if not self._pool.is_private(self.pages[at])]

    def pages_lacking(self, write_from: int, spare_rows: int) -> int:
        holders = [self._pool.holders[self.pages[at]] for at in self._shared_from(write_from)]
        added = max(pages_for(len(self.rows) + spare_rows) - len(self.pages), 0)
        # A page that only the prefix cache shares is available again as soon as it is copied.
        return max(added + sum(count > 1 for count in holders), 1 in holders)

    def reserve(self, write_from: int, spare_rows: int) -> None:
        """Hold pages for every row, with private copies of those that will be written."""
        for at in sorted(self._shared_from(write_from), key=lambda at: self._pool.holders[self.pages[at]]):
            shared, self.pages[at] = self.pages[at], self._pool.take()
            self._decoder.copy_page(shared, self.pages[at])
            self._pool.release(shared)
        self.pages += [
            self._pool.take() for _ in range(pages_for(len(self.rows) + spare_rows) - len(self.pages))
        ]
        if self.origin and not self.computed:
            count, write = self.origin
            write(self.pages)
            self.computed = count

    def rewind(self, computed: int) -> None:
        """Forget the cache past this row. Later pages go idle first, so they are evicted first."""
        self.computed = min(self.computed, computed)
        del self._digests[self.computed // PAGE + 1 :]
        while len(self.pages) > pages_for(self.computed):
            self._pool.release(self.pages.pop())

    def drop_spare_pages(self) -> None:
        while len(self.pages) > pages_for(len(self.rows)):
            self._pool.release(self.pages.pop())

    def release(self) -> None:
        self.publish(unfinished_page=True)
        self.rewind(0)
