"""A second line into a call, by which an application's own server follows and steers it."""

import asyncio
from collections.abc import AsyncIterator

from antiphon.server.realtime.conversation import Conversation
from antiphon.server.realtime.outbox import Outbox
from antiphon.server.schemas.fields import Json

_UNREAD_BYTES = 32 * 2**20  # It must not hold up the call, so one that falls this far behind is cut off.


class Sideband:
    """To a WebSocket, it looks like a `Conversation`. It holds `obeying` while an event is obeyed."""

    def __init__(self, conversation: Conversation, obeying: asyncio.Lock) -> None:
        self._conversation, self._obeying = conversation, obeying
        self._outbox = Outbox()
        self._ending: asyncio.Future[str] = asyncio.Future()
        self.take = conversation.take

    def add(self, event: Json) -> None:
        if not self._ending.done():
            self._outbox.add(event)
        if self._outbox.size > _UNREAD_BYTES:
            self.end("This socket fell too far behind the call.")

    def end(self, reason: str) -> None:
        if not self._ending.done():
            self._ending.set_result(reason)

    async def until_idle(self) -> str:
        return await self._ending

    def events(self) -> AsyncIterator[Json]:
        return self._outbox

    async def receive(self, event: Json) -> None:
        async with self._obeying:
            if not self._ending.done():
                await self._conversation.receive(event)
