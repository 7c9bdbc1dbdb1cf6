"""Who starts under load, with no server."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np
import pytest

from antiphon.media import yielding
from antiphon.media.audio import decode_audio
from antiphon.media.fetch import fetch
from antiphon.protocol.errors import Overloaded
from antiphon.protocol.events import AudioDelta, Started
from antiphon.protocol.limits import MediaAccess
from antiphon.server import admission as module
from antiphon.server.admission import Admission
from antiphon.server.service import Service
from benchmarks.inputs.audio import to_wav
from benchmarks.load.soak.cases import data_url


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


async def events(*given):
    for event in given:
        yield event


async def listening(stack, admission, seconds):
    sound = admission.watch(events(AudioDelta(0, np.zeros(seconds), 1)))
    stack.push_async_callback(sound.aclose)
    await anext(sound)
    for ticket in admission.tickets:
        ticket.unread_since = None


@pytest.mark.parametrize(("listeners", "admitted"), [(1, 4), (40, 10)])
def test_newcomers_that_the_worker_has_no_room_for_keep_others_out(monkeypatch, listeners, admitted):
    monkeypatch.setattr(module, "WAIT_SECONDS", 0.05)
    admission = Admission(least=1)

    async def burst():
        async with AsyncExitStack() as stack:
            for _ in range(listeners):
                await listening(stack, admission, 600)
            with pytest.raises(Overloaded):
                for _ in range(100):
                    ticket = await stack.enter_async_context(admission.admit())
                    ticket.began -= 60
                    assert [each async for each in admission.watch(events(Started()), ticket)]
            return len(admission.tickets) - listeners

    assert asyncio.run(burst()) == admitted


@pytest.mark.parametrize(
    ("in_hand", "upload_seconds", "waits"), [(1, 100, True), (600, 100, False), (1, 10, False)]
)
def test_a_large_upload_waits_a_while_for_speech_that_is_short(monkeypatch, in_hand, upload_seconds, waits):
    monkeypatch.setattr(yielding, "MOST_SECONDS", 0.1)
    service, file = Service(None), to_wav(np.zeros(upload_seconds * 16_000))

    async def has_waited(work):
        yielding.YIELDING.set(pauses := yielding.Yielding(service.admission.speech_needs_the_cores))
        await work()
        return pauses._left <= 0

    async def upload():
        async with AsyncExitStack() as stack:
            await listening(stack, service.admission, in_hand)
            return [
                await has_waited(lambda: fetch(data_url(file), MediaAccess(), 2**30)),
                await has_waited(lambda: service.decode(decode_audio, file, 600)),
            ]

    assert asyncio.run(upload()) == [waits, waits]
