"""Who starts under load, with no server."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from antiphon.api import admission as module
from antiphon.api.admission import Admission
from antiphon.types.errors import Overloaded


@pytest.mark.parametrize(("seconds_a_unit", "admitted"), [(None, 300), (0, 6), (0.2, 1)])
def test_a_burst_is_queued_unless_a_conversation_would_suffer(monkeypatch, seconds_a_unit, admitted):
    monkeypatch.setattr(module, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(module, "LATE_SECONDS", 0.1 if seconds_a_unit else 600)
    admission = Admission(least=2, most_with_speech=7)

    async def burst():
        async with AsyncExitStack() as stack:
            if seconds_a_unit is not None:
                await stack.enter_context(admission.pacing(lambda: asyncio.sleep(0)))()
                await asyncio.sleep(seconds_a_unit)
            for count in range(300):
                try:
                    (await stack.enter_async_context(admission.admit())).has_output = True
                except Overloaded:
                    return count
            return 300

    assert asyncio.run(burst()) == admitted and not admission.tickets
