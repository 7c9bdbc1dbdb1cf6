"""Reads request bodies. Each must keep coming, and together they have a bounded size."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.types import Message, Receive

from antiphon.media.yielding import SMALL_BYTES, Yielding
from antiphon.protocol.errors import BodyTooLarge, BodyTooSlow, Overloaded
from antiphon.protocol.limits import MAX_SILENT_SECONDS

_LEAST_RATE = 1024  # Bytes a second
_NAP_SECONDS = 0.05
_PATIENCE_SECONDS = 30  # With one other upload


@dataclass(eq=False)
class Upload:
    declared: int
    size: int = 0
    is_whole: bool = False


class Uploads:
    """A body counts until its request is accepted or ends. With no room, the rest waits in the network."""

    def __init__(self, max_body_bytes: int, room: int) -> None:
        self._most, self._room = max_body_bytes, room
        self._arriving: dict[Upload, None] = {}  # The eldest first
        self._held = self._held_whole = 0

    @contextmanager
    def holding(self, declared: int) -> Iterator[Upload]:
        self._arriving[upload := Upload(declared)] = None
        try:
            yield upload
        finally:
            self._arriving.pop(upload, None)
            self.release(upload)

    def release(self, upload: Upload) -> None:
        self._held -= upload.size
        self._held_whole -= upload.size * upload.is_whole
        upload.size = 0

    async def read(self, upload: Upload, receive: Receive, yielding: Yielding) -> AsyncIterator[Message]:
        """The body's pieces. If the client hangs up, they end before `upload` is whole."""
        patience: float = MAX_SILENT_SECONDS
        while max(upload.declared, upload.size) <= self._most:
            asked_at = time.monotonic()
            try:
                async with asyncio.timeout(patience):
                    message = await receive()
            except TimeoutError:
                raise BodyTooSlow(
                    f"The request body stopped for {MAX_SILENT_SECONDS} seconds, "
                    f"or came at under {_LEAST_RATE:,} bytes a second."
                ) from None
            if message["type"] == "http.disconnect":
                return
            size = len(message.get("body", b""))
            patience = min(patience + size / _LEAST_RATE - (time.monotonic() - asked_at), MAX_SILENT_SECONDS)
            upload.size += size
            self._held += size
            yield message
            if not message.get("more_body") and upload.size <= self._most:
                del self._arriving[upload]
                upload.is_whole = True
                self._held_whole += upload.size
                return
            if upload.size > SMALL_BYTES:
                await yielding.wait()
            await self._wait_for_room(upload)
        raise BodyTooLarge(f"The request body is over the limit of {self._most:,} bytes (--max-body-bytes).")

    async def _wait_for_room(self, upload: Upload) -> None:
        """The one that goes on may take hours. Then those that hold the most give way, so that others fit."""
        awaited, since = None, 0.0
        while self._held >= self._room and (leader := self._leader()) is not upload:
            if not leader or leader is not awaited:
                awaited, since = leader, time.monotonic()
            elif time.monotonic() - since >= _PATIENCE_SECONDS:
                paused_bytes = self._held - self._held_whole - leader.size
                if upload.size * (len(self._arriving) - 1) >= paused_bytes:
                    raise Overloaded("The server has no room for so many uploads at once. Try again shortly.")
            await asyncio.sleep(_NAP_SECONDS)

    def _leader(self) -> Upload | None:
        """The eldest does not wait for other halves of bodies, which may be waiting for it."""
        return next(iter(self._arriving)) if self._held_whole < self._room / 4 else None
