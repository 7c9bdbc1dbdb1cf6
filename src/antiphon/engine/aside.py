"""A network that needs only the CPU, kept off the loop that feeds a GPU."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic

from antiphon.engine.batcher import Batcher, In, Out
from antiphon.engine.owner import Owner


class Aside(Generic[In, Out]):
    """Calls run one at a time on a thread, in the order that the engine would have given them."""

    def __init__(self, run: Callable[[In], Out], name: str) -> None:
        self._run, self._thread = run, ThreadPoolExecutor(1, name)
        self._queue = Batcher[In, asyncio.Future[Out]](self._begin, 1, lambda _: 1, self._take_next)
        self._is_busy = False

    async def __call__(self, owner: Owner, item: In) -> Out:
        return await asyncio.shield(await self._queue(owner, item))  # A thread cannot be stopped.

    def _take_next(self) -> None:
        if not self._is_busy and self._queue.pending():
            self._queue.step()

    def _begin(self, items: list[In]) -> list[asyncio.Future[Out]]:
        running = asyncio.wrap_future(self._thread.submit(self._run, *items))
        running.add_done_callback(self._end)
        self._is_busy = True
        return [running]

    def _end(self, _: asyncio.Future[Out]) -> None:
        self._is_busy = False
        self._take_next()
