"""The one pool of cache memory, which all of a device's decoders draw on."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from antiphon.kernels.weights import round_up

_ALIGNMENT = 64


class Blocks:
    """A block is as large as the largest page, and holds pages of one decoder at a time.

    It is busy (some page is held), idle (only the prefix cache has pages in it) or free.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.free = list(range(size - 1, -1, -1))  # A stack, so that untouched memory stays untouched.
        self.idle: OrderedDict[int, Callable[[int], None]] = OrderedDict()  # Each with its way to be freed

    @property
    def busy(self) -> int:
        return self.size - len(self.free) - len(self.idle)

    def claim(self) -> int | None:
        """A free block, or else the one that has been idle longest."""
        if not self.free and self.idle:
            block, vacate = next(iter(self.idle.items()))
            vacate(block)
        return self.free.pop() if self.free else None


@dataclass(frozen=True)
class Division:
    blocks: int
    block_bytes: int
    pages_a_block: list[int]


def divide(page_bytes: Sequence[int], pages: Sequence[int]) -> Division:
    """As much memory as the decoders ask for together, and enough for any one of them alone."""
    counts = [max(page_bytes) // size for size in page_bytes]
    block_bytes = round_up(max(page_bytes), _ALIGNMENT * math.lcm(*counts))
    together = sum(map(math.prod, zip(page_bytes, pages, strict=True))) // block_bytes
    alone = (-(-asked // count) for asked, count in zip(pages, counts, strict=True))
    return Division(max(together, *alone), block_bytes, counts)
