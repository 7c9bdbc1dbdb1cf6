"""How stages talk: typed items, then exactly one end."""

import asyncio
from collections import deque
from typing import Generic, Protocol, Self, TypeVar

Item = TypeVar("Item")
Sent = TypeVar("Sent", contravariant=True)


class Sink(Protocol[Sent]):
    """A writer's view of a stream. It has no way to end it: only the scope does that."""

    async def send(self, item: Sent) -> None: ...


class Stream(Generic[Item]):
    """Bounded, so a slow reader slows its own writer. The reader gets every item before the end."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: deque[Item] = deque()
        self._end: BaseException | type[StopAsyncIteration] | None = None  # Raised after the last item
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    async def send(self, item: Item) -> None:
        while len(self._items) >= self._capacity:
            self._writable.clear()
            await self._writable.wait()
        assert self._end is None, "The stream has ended."
        self._items.append(item)
        self._readable.set()

    def finish(self, writer: asyncio.Task[None]) -> None:
        assert self._end is None, "A stream ends once."
        error = asyncio.CancelledError() if writer.cancelled() else writer.exception()
        self._end = error or StopAsyncIteration
        self._readable.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        while not self._items:
            if self._end:
                raise self._end
            self._readable.clear()
            await self._readable.wait()
        self._writable.set()
        return self._items.popleft()
