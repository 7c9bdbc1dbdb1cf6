"""Server events on their way to the client."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

from antiphon.media.raw import Encoding
from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.parts import Samples
from antiphon.server.exchange import error_body
from antiphon.server.schemas.fields import Json


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(11)}"


def error_event(error: AntiphonError, cause: str | None = None) -> Json:
    details = error_body(error)["error"] | {"event_id": cause}
    return {"type": "error", "event_id": new_id("event"), "error": details}


@dataclass(frozen=True, eq=False)
class AudioChunk:
    """The `delta` of `response.output_audio.delta`, until a dialect encodes it."""

    samples: Samples = field(repr=False)
    rate: int
    encoding: Encoding  # That the client asked for


class Outbox:
    """Adding never waits, so that events which belong together stay together. Producers wait for `room`."""

    def __init__(self, withheld: frozenset[str] = frozenset()) -> None:
        self._withheld = withheld  # Types of event that this client does not know
        self._events: asyncio.Queue[tuple[Json, int]] = asyncio.Queue()
        self.size = 0
        self._taken = asyncio.Event()

    def emit(self, kind: str, /, **fields: Any) -> None:
        if kind not in self._withheld:
            self.add({"type": kind, "event_id": new_id("event"), **fields})

    def add(self, event: Json) -> None:
        delta = event.get("delta")
        size = len(str(event)) + (delta.samples.nbytes if isinstance(delta, AudioChunk) else 0)
        self._events.put_nowait((event, size))
        self.size += size

    async def room(self, most_bytes: int) -> None:
        while self.size > most_bytes:
            self._taken.clear()
            await self._taken.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Json:
        event, size = await self._events.get()
        self.size -= size
        self._taken.set()
        return event
