"""LiveKit answers `speech_started` with a `response.cancel` that names no response."""

from types import SimpleNamespace

import pytest

from antiphon.server.realtime.output import responder
from tests.realtime.line import of
from tests.realtime.test_turn_taking import Scripted, Talk, in_loop, phrase, word  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize(("delay", "status"), [(0.1, "completed"), (1, "cancelled")])
@in_loop
async def test_a_cancel_that_crosses_a_barge_in_spares_the_next_answer(word, monkeypatch, delay, status):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(responder, "time", SimpleNamespace(monotonic=lambda: clock.now))
    talk = Talk(worker := Scripted("Stop."))
    worker.may_finish.clear()
    await talk.answer()
    turns = talk.conversation._turns
    end_turn = turns._end_turn

    def slowly():
        clock.now += 5  # The server's own delay, during which the cancel waits behind the sound
        end_turn()

    monkeypatch.setattr(turns, "_end_turn", slowly)
    assert of(await talk.say(0.3, word, 1), "response.created")
    clock.now += delay
    await talk.conversation.receive({"type": "response.cancel"})
    worker.may_finish.set()
    while (event := await anext(talk._events))["type"] != "response.done":
        pass
    assert event["response"]["status"] == status
