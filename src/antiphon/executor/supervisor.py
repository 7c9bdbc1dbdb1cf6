"""Keeps one worker alive, whatever carries its messages."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from antiphon.executor import watchdog
from antiphon.executor.messages import Ping, Pulse
from antiphon.protocol.errors import AntiphonError, LoadError
from antiphon.protocol.info import ModelInfo

FIRST_DELAY_SECONDS = 0.5  # Before a restart. It doubles for as long as workers die young.
_LONGEST_DELAY_SECONDS = 30
_YOUNG_SECONDS = 60
_STALLED_RELOAD_SECONDS = 120

logger = logging.getLogger(__name__)


class Link(Protocol):
    """One life of a worker."""

    def send(self, message: object) -> None:
        """Never waits, and never fails."""

    def effort(self) -> tuple[float, bool]:
        """Its processor time so far, and whether it lacks only a core or a disk to use more."""

    def stop(self) -> int:
        """Returns its exit status, once it has let go of its memory."""


# Starts a worker. The argument takes each list of messages from it, and then None.
Launch = Callable[[Callable[[list[object] | None], None]], Link]


class Dependant(Protocol):
    def on_ready(self, info: ModelInfo, send: Callable[[object], None]) -> None: ...

    def on_messages(self, messages: list[object]) -> None: ...

    def on_loss(self, error: AntiphonError) -> None: ...


class _Life:
    def __init__(self, launch: Launch, dependant: Dependant, max_step_seconds: float) -> None:
        self.news = threading.Event()
        self.info: ModelInfo | None = None
        self.refusal: AntiphonError | None = None
        self.has_ended = False
        self._dependant = dependant
        self.watchdog = watchdog.Watchdog(lambda: self.link.effort(), max_step_seconds)
        self.link: Link = launch(self._receive)

    def _receive(self, messages: list[object] | None) -> None:
        match messages:
            case [Pulse() as pulse]:
                return self.watchdog.hear(pulse)
            case [ModelInfo() as info]:
                self.info = info
            case [AntiphonError() as refusal]:
                self.refusal = refusal
            case None:
                self.has_ended = True
            case _:
                self.watchdog.hear(None)
                return self._dependant.on_messages(messages)
        self.news.set()


class Supervisor:
    """Replaces a worker that dies or hangs. Only one that never loaded is given up on."""

    def __init__(self, launch: Launch, dependant: Dependant, max_step_seconds: float) -> None:
        self.restarts = 0
        self._begin = lambda: _Life(launch, dependant, max_step_seconds)
        self._dependant = dependant
        self._life: _Life | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._life:
            self._life.news.set()
        self._thread.join()

    def _supervise(self) -> None:
        delay = FIRST_DELAY_SECONDS
        while True:
            error, served_seconds = self._live()
            if self._closed.is_set() or (served_seconds is None and not self.restarts):
                return
            if (served_seconds or 0) > _YOUNG_SECONDS:
                delay = FIRST_DELAY_SECONDS
            logger.error("%s Starting another in %g s.", error.message, delay)
            if self._closed.wait(delay):
                return
            delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
            self.restarts += 1

    def _live(self) -> tuple[AntiphonError, float | None]:
        """Runs one worker to its end. Returns why it ended, and for how long it served."""
        try:
            life = self._life = self._begin()
        except LoadError as refusal:
            self._dependant.on_loss(refusal)
            return refusal, None
        except (OSError, RuntimeError, MemoryError) as cause:  # No memory, processes or threads are left.
            failure = LoadError(f"The model's worker process could not be started: {cause!r}.")
            self._dependant.on_loss(failure)
            return failure, None
        hang, served_seconds = self._wait_for_loading(life), None
        if life.info and not hang:
            began = time.monotonic()
            self._dependant.on_ready(life.info, life.link.send)
            if self.restarts:
                logger.info("The model is back.")
            hang, served_seconds = self._watch(life), time.monotonic() - began
        how = f"hung: {hang}" if hang else f"stopped with exit status {life.link.stop()}"
        error = life.refusal or LoadError(f"The model's worker process {how}.")
        if not self._closed.is_set():
            self._dependant.on_loss(error)
        life.link.stop()  # Only now for one that hangs, since it may be slow to die as well.
        return error, served_seconds

    def _tick(self, life: _Life) -> bool:
        """False once there is nothing more to wait for."""
        if not life.has_ended and life.news.wait(watchdog.TICK_SECONDS):
            life.news.clear()
        return not (life.has_ended or self._closed.is_set())

    def _wait_for_loading(self, life: _Life) -> str | None:
        """The first load may wait on a download for any time, and someone is there to see it."""
        idle_ticks, before = 0, 0.0
        while self._tick(life) and not life.info:
            if self.restarts:
                seconds, is_runnable = life.link.effort()
                idle_ticks, before = 0 if is_runnable or seconds != before else idle_ticks + 1, seconds
                if idle_ticks * watchdog.TICK_SECONDS > _STALLED_RELOAD_SECONDS:
                    return "it stood still while loading"
        return None

    def _watch(self, life: _Life) -> str | None:
        while self._tick(life):
            if hang := life.watchdog.tick():
                return hang
            life.link.send(Ping())
        return None
