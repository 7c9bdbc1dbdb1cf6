"""One life of a worker, reached through its actor."""

import contextlib
import io
import itertools
import logging
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from antiphon.executor import process
from antiphon.executor.messages import read_messages
from antiphon.executor.on_ray.actor import PIECE_BYTES
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError

_EFFORT_SECONDS = 0.1  # The watchdog's tick waits for this. A later answer serves the next one.
_STOP_SECONDS = 3
_BULK_BYTES = 2**16
_lives = itertools.count()

logger = logging.getLogger(__name__)


class _Incoming(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = pieces, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._piece.readinto(buffer)):
            self._piece = io.BytesIO(next(self._pieces, b""))
        return count or self._piece.readinto(buffer)


class _Outgoing(io.RawIOBase):
    def __init__(self, carry: Callable[[bytes], None]) -> None:
        self._carry = carry

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._carry(piece := bytes(memoryview(data).cast("B")[:PIECE_BYTES]))
        return len(piece)


class ActorLink:
    """A `Link`. The bytes are those of a worker's pipes, so the actor never has to unpickle them."""

    def __init__(
        self, config: EngineConfig, find_actor: Callable[[], Any], deliver: Callable[[Any], None]
    ) -> None:
        self._life, self._deliver = next(_lives), deliver
        self._actor: Any = None
        self._status: int | None = None
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._asked: Any = None
        self._seconds = 0.0
        self._is_moving = False
        self._drained = threading.Event()
        read_messages(io.BufferedReader(_Incoming(self._pieces(config, find_actor))), deliver)

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def effort(self) -> tuple[float, bool]:
        """A worker whose pulse is held up behind a large message lacks only a network."""
        is_runnable, self._is_moving = self._is_moving, False
        if self._actor:
            self._asked = self._asked or self._actor.effort.remote(self._life)
            try:
                self._seconds, has_work = ray.get(self._asked, timeout=_EFFORT_SECONDS)
                self._asked, is_runnable = None, is_runnable or has_work
            except GetTimeoutError:
                pass
            except RayError:
                self._asked = None
        return self._seconds, is_runnable

    def stop(self) -> int:
        self._outbox.put(None)
        if self._status is None:
            self._status = -signal.SIGKILL
            if self._actor:
                try:
                    ray.get(self._actor.stop.remote(self._life), timeout=_STOP_SECONDS)
                    self._drained.wait(_STOP_SECONDS)  # For the last of its log
                except RayError:  # The worker dies with its actor, which Ray then starts again.
                    ray.kill(self._actor, no_restart=False)
        return self._status

    def _pieces(self, config: EngineConfig, find_actor: Callable[[], Any]) -> Iterator[bytes]:
        try:
            actor = find_actor()
            if self._status is not None:
                return
            self._actor = actor
            place = ray.get(actor.start.remote(self._life, config, process.COMMAND[1:]))
            logger.info("The worker for %s is %s.", config.placement.name, place)
            writing = io.BufferedWriter(_Outgoing(self._carry), _BULK_BYTES), self._outbox
            threading.Thread(target=process.write_messages, args=writing, name="pipe", daemon=True).start()
            for reference in actor.read.remote(self._life):
                match ray.get(reference):
                    case bytes(piece):
                        self._is_moving |= len(piece) > _BULK_BYTES
                        yield piece
                    case str(text):
                        with contextlib.suppress(OSError):
                            print(text, end="", file=sys.stderr, flush=True)
                    case status:
                        self._status = status
        except LoadError as error:
            self._deliver([error])
        except RayError as error:
            self._lose(error)
        finally:
            self._drained.set()

    def _carry(self, piece: bytes) -> None:
        """One at a time: what comes meanwhile goes together, and nothing can follow a piece that was lost."""
        if self._status is not None:  # Closing the pipe flushes it, and would wait for the next actor.
            raise BrokenPipeError
        try:
            ray.get(self._actor.write.remote(self._life, piece))
        except RayError as error:
            if not isinstance(error, BrokenPipeError):  # Of that the reader knows more.
                self._lose(error)
                self._deliver(None)
            raise BrokenPipeError from error
        self._is_moving |= len(piece) > _BULK_BYTES

    def _lose(self, error: Exception) -> None:
        if self._status is None:
            self._status = -signal.SIGKILL  # If it lives on, the actor ends it before it starts another.
            logger.error("Ray reports: %s", error)
            self._deliver(
                [LoadError(f"The model's worker was lost with its actor ({type(error).__name__}).")]
            )
