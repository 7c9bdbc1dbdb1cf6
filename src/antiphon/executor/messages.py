"""What the API process and a worker say to each other. A worker that calls a stage speaks as a client."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from antiphon.logs import REQUEST_ID
from antiphon.protocol.caller import LANE, TENANT, Lane
from antiphon.protocol.duplex import DuplexRequest, Unit
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.events import Event
from antiphon.protocol.parts import Audio
from antiphon.protocol.requests import Request

WINDOW = 64  # Events of one request that a worker sends before it must hear that some were read.


@dataclass(frozen=True)
class Submit:
    """The request is pickled apart, so that one which cannot make the journey fails alone."""

    request_id: int
    pickled: bytes
    arrays: list[Any]  # Kept out of `pickled`, which spares a long recording a copy
    label: str  # For the log
    stage: int = 0
    caller: int | None = None  # For a later stage: the work that calls it
    tenant: str = ""
    lane: Lane = Lane.USUAL

    @classmethod
    def of(cls, request_id: int, request: Request | DuplexRequest) -> "Submit":
        arrays: list[Any] = []
        try:
            pickled = pickle.dumps(request, protocol=5, buffer_callback=arrays.append)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InvalidRequest(f"The request holds a value that is not plain data: {error}.") from error
        return cls(request_id, pickled, arrays, REQUEST_ID.get(), tenant=TENANT.get(), lane=LANE.get())

    def request(self) -> Request | DuplexRequest:
        return pickle.loads(self.pickled, buffers=self.arrays)


@dataclass(frozen=True)
class More:
    """A conversation's next unit, more sound to transcribe, or a later stage's next input."""

    request_id: int
    item: Unit | Audio | bytes | None  # None ends them.


@dataclass(frozen=True)
class Taken:
    """A stage has read this many inputs. Its caller keeps within `WINDOW` of that."""

    request_id: int
    count: int


@dataclass(frozen=True)
class Played:
    """A later stage has sent the listener this much sound."""

    request_id: int
    seconds: float


@dataclass(frozen=True)
class HaveRead:
    request_id: int
    events: int


@dataclass(frozen=True)
class Cancel:
    request_id: int


@dataclass(frozen=True)
class AskLoad:
    pass


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Pulse:
    """The answer to a ping. It comes from a thread, so it comes even while the event loop is held up."""

    turns: int  # Earlier pings that have reached the event loop
    is_stepping: bool
    headway: int = 0  # Grows while a long step goes forward


@dataclass(frozen=True)
class Emitted:
    request_id: int
    event: Event


@dataclass(frozen=True)
class Ended:
    request_id: int
    error: AntiphonError | None
    result: Any = None  # Of a later stage


def write_message(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def read_messages(pipe: IO[bytes], deliver: Callable[[Any], object]) -> None:
    """Deliver each message from a thread of its own, then None once the other side has gone."""

    def read() -> None:
        try:
            with suppress(EOFError, OSError, pickle.UnpicklingError), pipe:
                while True:
                    deliver(pickle.load(pipe))
        finally:  # After any failure, nothing more can be read.
            deliver(None)

    threading.Thread(target=read, name="pipe", daemon=True).start()
