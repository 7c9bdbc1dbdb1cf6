"""What every WebSocket route does alike: accept, read, write, notice idleness and close."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from starlette.websockets import WebSocket, WebSocketDisconnect

from antiphon.protocol.errors import AntiphonError, InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MAX_EVENT_BYTES
from antiphon.server.schemas.fields import Json, read_json_body
from antiphon.server.service import Service

Result = TypeVar("Result")
NORMAL, REFUSED, TRY_LATER = 1000, 1008, 1013
_CLOSING_SECONDS = 5


def read_event(message: str | bytes) -> Json:
    if len(message) > MAX_EVENT_BYTES:
        raise LimitExceeded(f"The event is over the limit of {MAX_EVENT_BYTES:,} bytes.")
    event = read_json_body(message.encode() if isinstance(message, str) else message)
    if not isinstance(event, dict):
        raise InvalidRequest("An event must be a JSON object.", code="invalid_event")
    return event


async def first_of(*works: Coroutine[Any, Any, Result]) -> Result:
    """The outcome of the first to end, or of those that end together the first given. It cancels the rest."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    return min(done, key=tasks.index).result()


class Socket:
    """Once the client has gone, reading and sending raise `WebSocketDisconnect`."""

    def __init__(self, connection: WebSocket) -> None:
        self.connection = connection
        self.service: Service = connection.app.state.service
        self._under_way = 0
        self._idle_since = time.monotonic()

    async def read(self) -> str | bytes:
        if (message := await self.connection.receive())["type"] != "websocket.receive":
            raise WebSocketDisconnect
        return message.get("text") or message.get("bytes") or ""

    async def listen(self, take: Callable[[str | bytes], Awaitable[None]]) -> NoReturn:
        while True:
            await take(await self.read())

    async def send(self, message: Json | str | bytes) -> None:
        try:
            if isinstance(message, bytes):
                await self.connection.send_bytes(message)
            else:
                text = message if isinstance(message, str) else json.dumps(message, separators=(",", ":"))
                await self.connection.send_text(text)
        except RuntimeError as error:  # Starlette's word for a socket that is already closed
            raise WebSocketDisconnect from error
        await asyncio.sleep(0)  # Sending need not pause, and a lost connection shows only in a pause.

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            self._idle_since = time.monotonic()

    async def until_idle(self, seconds: float) -> None:
        """Returns once the socket has not been `busy` for so long."""
        while (left := seconds if self._under_way else self._idle_since + seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)

    async def close(
        self, code: int = NORMAL, reason: str | None = None, last_word: Json | None = None
    ) -> None:
        with suppress(TimeoutError, RuntimeError):  # The client may have stopped reading, or gone.
            async with asyncio.timeout(_CLOSING_SECONDS):
                if last_word:
                    await self.send(last_word)
                await self.connection.close(code, reason)

    async def refuse(self, error: AntiphonError, event: Json) -> None:
        """`event` tells of the error, since a page cannot read the body of a refused handshake."""
        await self.close(REFUSED if error.status < 500 else TRY_LATER, error.code, event)


@asynccontextmanager
async def accepted(connection: WebSocket) -> AsyncIterator[Socket]:
    """The block ends quietly when the client hangs up."""
    with suppress(WebSocketDisconnect):
        # A browser that offered subprotocols hangs up unless one is chosen, and it must not be the key.
        await connection.accept("realtime" if "realtime" in connection.scope["subprotocols"] else None)
        yield Socket(connection)
