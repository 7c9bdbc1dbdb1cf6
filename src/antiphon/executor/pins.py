"""The commits and the precision that the first worker finds hold for the others, and after restarts."""

import threading
from collections.abc import Sequence
from dataclasses import replace

from antiphon.protocol.config import EngineConfig, Pins, Placement


class Agreement:
    """In the API process, which may itself have no way to the hub."""

    def __init__(self, placements: Sequence[Placement]) -> None:
        # The first holder of a stage chooses its precision, so that no race does.
        self._leaders = [
            next(index for index, other in enumerate(placements) if {*other.stages} & {*placement.stages})
            for placement in placements
        ]
        self._pins = [Pins()] * len(placements)
        self._is_known = [threading.Event() for _ in placements]

    def record(self, index: int, pins: Pins | None = None) -> None:
        """With no pins: the worker will announce none, so nobody should wait for it."""
        self._pins[index] = pins or self._pins[index]
        self._is_known[index].set()

    def pinned(self, index: int, config: EngineConfig) -> EngineConfig:
        """Waits for the worker that this one follows."""
        leader = self._leaders[index]
        if not index or self._is_known[index].is_set():
            return replace(config, pins=self._pins[index])
        if leader == index:
            self._is_known[0].wait()
            return replace(config, pins=replace(self._pins[0], precision=None))
        self._is_known[leader].wait()
        return replace(config, pins=self._pins[leader])
