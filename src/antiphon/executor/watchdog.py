"""Tells a worker that hangs from one that is slow: a single honest step may take hours."""

from collections.abc import Callable

from antiphon.executor.messages import Pulse

TICK_SECONDS = 0.5
_PATIENCE_TICKS = 12
_NOTICEABLE_SECONDS = 0.025  # Of processor time: more than pings cost, and than the clock's grain


class Watchdog:
    """Time is counted in ticks, so that a pause of the whole machine is not held against the worker."""

    def __init__(self, effort: Callable[[], tuple[float, bool]], max_step_seconds: float) -> None:
        self._effort = effort
        self._max_step_seconds = max_step_seconds
        self._progress = -1, 0
        self._silent = self._idle = 0  # Ticks since it made progress, and since it computed
        self._noticed = 0.0  # Its processor time when it last computed
        self._stuck = 0  # Pulses since its event loop turned or was in a step that is not overdue
        self._stuck_from = 0.0

    def hear(self, pulse: Pulse | None) -> None:
        """None stands for any message from the event loop itself."""
        if not pulse or (pulse.turns, pulse.headway) != self._progress:
            self._silent = self._idle = self._stuck = 0
        if pulse:
            self._progress = pulse.turns, pulse.headway
            self._stuck = 0 if pulse.is_stepping else self._stuck + 1

    def tick(self) -> str | None:
        """How the worker hangs, if it does."""
        self._silent += 1
        if self._silent < 2:
            return None
        seconds, is_runnable = self._effort()
        self._idle += 1
        if self._silent == 2 or is_runnable or abs(seconds - self._noticed) > _NOTICEABLE_SECONDS:
            self._idle, self._noticed = 0, seconds
        if self._silent == 2 or self._stuck < 2:
            self._stuck_from = seconds
        if self._idle >= _PATIENCE_TICKS:
            return "it neither answered nor computed"
        # Work between steps takes milliseconds.
        if self._stuck >= _PATIENCE_TICKS and seconds - self._stuck_from > _PATIENCE_TICKS * TICK_SECONDS / 2:
            return "it was busy, but not with the model's usual work"
        if self._silent * TICK_SECONDS > self._max_step_seconds + 1:
            return f"a step made no progress for {self._max_step_seconds:g} seconds (--max-step-seconds)"
        return None
