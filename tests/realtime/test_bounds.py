"""A client's events cost no more than their size, and its socket is not kept for nothing."""

import asyncio
import cProfile
import pstats
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from antiphon.protocol.events import Started
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.limits import MAX_NAME_CHARS, Limits
from antiphon.server.realtime.conversation import Conversation
from antiphon.server.service import Service
from tests.realtime.line import Duplex, Line, message

LONG = "e" + "\u0301" * MAX_NAME_CHARS


def open_conversation(worker=None, **limits):
    """With no socket, and no model unless one is given."""
    info = ModelInfo("none", 8192, hears=False, sight=None, voices=(), hears_by_transcript=True)
    service = Service(SimpleNamespace(info=info, run=worker), Limits(**limits))
    service.metrics = Mock(watch=lambda events: events)
    return closing(Conversation(service, {}))


def test_adding_an_item_is_the_same_work_however_many_there_are():
    async def add(conversation, events, index):
        call = {"type": "function_call", "call_id": str(index), "name": "f", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": str(index), "output": "a"}
        for item in (message("a", {"type": "input_audio", "transcript": "b"}), call, output):
            event = {"type": "conversation.item.create", "item": item | {"id": f"{item['type']}{index}"}}
            after = {"previous_item_id": f"message{index}"} if item is call else {}
            assert await conversation.receive(event | after)
            await anext(events), await anext(events)

    async def count_calls():
        with open_conversation() as conversation:
            events, counts = conversation.events(), []
            for index in range(500):
                if index not in (10, 499):
                    await add(conversation, events, index)
                    continue
                with cProfile.Profile() as profile:
                    await add(conversation, events, index)
                counts.append(pstats.Stats(profile).total_calls)
        return counts

    early, late = asyncio.run(count_calls())
    assert late < 1.1 * early


def test_an_item_that_cannot_be_kept_displaces_nothing():
    async def accept(request, conversation):
        yield Started()

    async def fill():
        with open_conversation(accept) as conversation:
            rule, events = message(*[""] * 4000, role="system"), conversation.events()
            await anext(events)
            for item in (rule, rule, rule, rule, message("a"), message("b")):
                assert await conversation.receive({"type": "conversation.item.create", "item": item})
                await anext(events), await anext(events)
            await conversation.receive({"type": "conversation.item.create", "item": message(*[""] * 4000)})
            return (await anext(events))["error"]["message"]

    assert "16,384 parts" in asyncio.run(fill())


def test_a_client_that_sends_but_never_reads_is_idle():
    async def chatter():
        with open_conversation(max_idle_seconds=0.05) as conversation:
            await anext(events := conversation.events())
            idling = asyncio.create_task(conversation.until_idle())
            for _ in range(1000):
                await conversation.receive()
                await asyncio.sleep(0.001)
                if idling.done():
                    await events.aclose()
                    return idling.result()

    assert "idle" in asyncio.run(chatter())


def transcription(**fields):
    return {"session": {"input_audio_transcription": fields}}


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        ("session.update", {"session": {"model": "gpt-" + LONG}}, "model"),
        ("session.update", {"session": {"voice": LONG}}, "voice"),
        ("session.update", {"session": {"voice": {"id": LONG}}}, "voice.id"),
        ("session.update", {"session": {"tool_choice": LONG}}, "tool_choice"),
        ("session.update", {"session": {"tool_choice": {"type": "function", "name": LONG}}}, "choice.name"),
        ("session.update", {"session": {"overlap_policy": LONG}}, "overlap_policy"),
        ("session.update", {"session": {"sliding_window_mode": LONG}}, "sliding_window_mode"),
        ("session.update", transcription(language=LONG), "language"),
        ("session.update", transcription(languages=[LONG]), "languages.0"),
        ("response.create", {"response": {"voice": LONG}}, "voice"),
        ("response.create", {"response": {"input": [{"type": "item_reference", "id": LONG}]}}, "0.id"),
        ("response.cancel", {"response_id": LONG}, "response_id"),
        ("conversation.item.create", {"item": message("a"), "previous_item_id": LONG}, "previous_item_id"),
        ("conversation.item.delete", {"item_id": LONG}, "item_id"),
        ("playback.ack", {"played_ms": 0, "item_id": LONG}, "item_id"),
    ],
)
def test_a_long_name_is_refused_for_its_length(tiny, kind, fields, param):
    with Line(tiny) as line:
        error = line.refusal(kind, **fields)
    assert error["param"].endswith(param)
    assert f"at most {MAX_NAME_CHARS} characters" in error["message"]


def test_a_long_session_id_is_refused_for_its_length(tiny):
    with Duplex(tiny, {"type": "session.resume", "session_id": LONG, "resume_token": "a"}) as line:
        assert f"at most {MAX_NAME_CHARS} characters" in line.first["error"]["message"]
