"""For how long urgent work may hold back the rest."""

import time
from collections.abc import Iterable

from antiphon.engine.owner import Owner, Urgency

_MOST_CREDIT, _MOST_DEBT = 3.0, 0.5  # Seconds
_LONGEST_PAUSE = 0.1


class RightOfWay:
    """Each urgency spends its credit while others wait for it, and earns as much while none do."""

    def __init__(self) -> None:
        self._credit = dict.fromkeys((Urgency.NOW, Urgency.SOON), _MOST_CREDIT)
        self._pauses = dict.fromkeys(self._credit, 0.0)
        self._counted = time.monotonic()
        self._expected: dict[Owner, float] = {}  # With the time at which each was last heard of

    def holders(self) -> list[Urgency]:
        """Those that may hold others back now, the most urgent first."""
        now = time.monotonic()
        for urgency, credit in self._credit.items():
            self._credit[urgency] = min(credit + now - self._counted, _MOST_CREDIT)
        self._counted = now
        self._expected = {owner: at for owner, at in self._expected.items() if now - at < _LONGEST_PAUSE}
        return [urgency for urgency, credit in self._credit.items() if credit > 0]

    def charge(self, urgency: Urgency) -> None:
        """Others have waited for it since `holders` was called."""
        now = time.monotonic()
        self._credit[urgency] = max(self._credit[urgency] - (now - self._counted), -_MOST_DEBT)
        self._counted = now

    def note_step(self, urgency: Urgency, seconds: float) -> None:
        for each in self._pauses:
            if each < urgency:
                self._pauses[each] = min(seconds / 2, _LONGEST_PAUSE)

    def expect(self, owners: Iterable[Owner]) -> None:
        """They are likely to ask for more in a moment, such as when a thread has tokenised their prompt."""
        self._expected |= dict.fromkeys(owners, time.monotonic())

    def forget(self, owner: Owner) -> None:
        self._expected.pop(owner, None)

    def pause(self, urgency: Urgency) -> float:
        """How much longer to wait for those who are expected, since a step cannot be interrupted."""
        times = [at for owner, at in self._expected.items() if owner.urgency() <= urgency]
        return max(times) + self._pauses[urgency] - time.monotonic() if times else 0.0
