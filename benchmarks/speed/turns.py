"""Times Antiphon and a peer in turns, and holds one row of the speed table."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PAUSE_SECONDS = 0.5  # Idle thread pools spin for a while before they sleep.


class Timings(NamedTuple):
    peer: list[float]
    ours: list[float]


@dataclass
class Row:
    title: str
    unit: str  # "tokens/s", "ms" or "s"
    tokens: int = 0  # What a round counts, for a rate
    peer: list[float] = field(default_factory=list)  # Seconds, a round each
    ours: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    machine: str = ""

    @property
    def ratio(self) -> float:
        return statistics.median(self.peer) / statistics.median(self.ours)

    def cells(self) -> list[str]:
        def show(rounds: list[float]) -> str:
            values = [self.tokens / each or each * (1000 if self.unit == "ms" else 1) for each in rounds]
            return f"{statistics.median(values):,.1f} {self.unit} ({min(values):,.1f}-{max(values):,.1f})"

        figures = show(self.ours), show(self.peer), f"{self.ratio:.2f}×"
        return [self.title, *figures, "; ".join(self.notes)]


def take_turns(
    peer: Callable[..., float], ours: Callable[..., float], rounds: Sequence[tuple[Any, ...]]
) -> Timings:
    """Time both sides on each round's arguments. The first round only warms them up."""
    timings = Timings([], [])
    sides = [(peer, timings.peer), (ours, timings.ours)]
    for number, arguments in enumerate(rounds):
        for run, results in sides:
            time.sleep(PAUSE_SECONDS)
            seconds = run(*arguments)
            if number:
                results.append(seconds)
        sides.reverse()
    return timings
