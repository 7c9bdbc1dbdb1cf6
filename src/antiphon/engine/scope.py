"""Everything that one request holds."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self

from antiphon.engine.owner import Owner
from antiphon.engine.stream import Item, Sink, Stream


class Scope(Owner):
    """Leaving the scope stops its stages, ends its streams and frees its cache."""

    def __init__(self, cache_salt: str = "") -> None:
        super().__init__(cache_salt)
        self.stages: set[asyncio.Task[None]] = set()
        self.call_elsewhere: Callable[..., Coroutine[Any, Any, Any]] | None = None  # Its host sets this.

    @property
    def is_heard(self) -> bool:
        return self._audio_ends is not None

    def stream(
        self, stage: Callable[[Sink[Item]], Coroutine[Any, Any, None]], capacity: int = 64
    ) -> Stream[Item]:
        """Start a stage. Its stream ends when it returns, raises or is cancelled."""
        stream = Stream[Item](capacity)
        task = asyncio.create_task(stage(stream))
        self.stages.add(task)
        task.add_done_callback(stream.finish)
        task.add_done_callback(self.stages.discard)
        return stream

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            while self.stages:  # A stage may start another while it is being cancelled.
                for task in self.stages:
                    task.cancel()
                await asyncio.wait(self.stages)
        finally:
            for cache in list(self.caches):
                cache.close()
