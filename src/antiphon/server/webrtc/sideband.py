"""A second line into a call, by which an application's own server follows and steers it."""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Self

from antiphon.protocol.errors import LimitExceeded
from antiphon.server.realtime.outbox import new_id
from antiphon.server.schemas.fields import Json

if TYPE_CHECKING:
    from antiphon.server.webrtc.peer import PeerCall

_MOST_A_CALL = 4
_UNREAD_BYTES = 32 * 2**20  # It must not hold up the call, so one that falls this far behind is cut off.


class Sideband:
    """To a WebSocket, it looks like a `Conversation`. Leaving it does not end the call."""

    def __init__(self, call: "PeerCall") -> None:
        if len(call.sidebands) >= _MOST_A_CALL:
            raise LimitExceeded(f"The limit is {_MOST_A_CALL} WebSockets on one call.", "call_id")
        self._call = call
        self._events: asyncio.Queue[Json] = asyncio.Queue()
        self._unread = 0
        self._ending: asyncio.Future[str] = asyncio.Future()
        self.keep_up, self.reporting = call.conversation.keep_up, call.conversation.reporting

    def __enter__(self) -> Self:
        self._call.sidebands.add(self)
        if self._call.session:
            self.add({"type": "session.created", "event_id": new_id("event"), "session": self._call.session})
        return self

    def __exit__(self, *_: object) -> None:
        self._call.sidebands.discard(self)

    def add(self, event: Json) -> None:
        self._unread += len(str(event))
        if self._unread > _UNREAD_BYTES:
            return self.end("This socket fell too far behind the call.")
        self._events.put_nowait(event)

    def end(self, reason: str) -> None:
        if not self._ending.done():
            self._ending.set_result(reason)

    async def until_idle(self) -> str:
        return await self._ending

    async def events(self) -> AsyncIterator[Json]:
        while True:
            event = await self._events.get()
            self._unread -= len(str(event))
            yield event

    async def receive(self, event: Json) -> None:
        async with self._call.obeying:
            if not self._ending.done():
                await self._call.conversation.receive(event)
