"""Tells a long step that works its way through a network from one that has stopped or goes in circles."""

import sys
from collections import Counter
from types import FrameType

from torch.nn import Module

from antiphon.kernels.llvm.machine import Machine
from antiphon.kernels.weights import Linear
from antiphon.nn.layer import Layer

_MOST_VISITS = 32  # A step may go through a network once for each of its items.


def _place(frame: FrameType | None) -> tuple[int, int] | None:
    """The innermost part of a network that a thread is in, and how many of its tasks are done."""
    while frame:
        if frame.f_code is Machine.run.__code__ and (counters := frame.f_locals.get("counters")) is not None:
            return id(frame.f_locals["table"]), int(counters.sum())
        for value in [*frame.f_locals.values()]:
            if issubclass(type(value), Linear | Layer | Module):
                return id(value), 0
        frame = frame.f_back
    return None


class Headway:
    """Another thread looks at the stepping thread's stack, so steps pay nothing and no model need report."""

    def __init__(self) -> None:
        self.step: tuple[int, float] | None = None  # The thread that is in a step, and since when
        self._seen: tuple[int, float] | None = None
        self._place = 0, 0
        self._visits = Counter[int]()
        self._marks = 0

    def look(self) -> int:
        """A count that grows for as long as the step goes forward."""
        if not (step := self.step) or step != self._seen:  # Most steps end before a second look.
            self._seen, self._place, self._visits = step, (0, 0), Counter()
        elif (place := _place(sys._current_frames().get(step[0]))) and place != self._place:
            (part, done), (last_part, last_done), self._place = place, self._place, place
            self._visits[part] += part != last_part or done < last_done
            self._marks += self._visits[part] <= _MOST_VISITS
        return self._marks
