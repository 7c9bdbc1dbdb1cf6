"""What Realtime asks of a recogniser that hears a turn as it comes, and what it hands to the model."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

from antiphon.protocol.caller import LANE, Lane
from antiphon.protocol.events import Finished, Segment, Started
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.parts import Transcript
from antiphon.protocol.requests import ChatRequest
from antiphon.server.realtime.conversation import Conversation
from antiphon.server.service import Service
from tests.realtime.line import MANUAL, encoded, message, of, pcm, silence

APPEND = {"type": "input_audio_buffer.append", "audio": encoded(pcm(silence(0.2)))}
COMMIT = {"type": "input_audio_buffer.commit"}


class Worker:
    """Its transcript is the language that was asked for, and then how many samples came."""

    info = ModelInfo("toy", 8192, True, None, (), hears_by_transcript=True, hears_live=True)

    def __init__(self):
        self.lanes, self.chats = [], []

    async def run(self, request, sound=None, conversation=None):
        self.lanes.append(LANE.get())
        yield Started()
        if isinstance(request, ChatRequest):
            self.chats.append(request)
            yield Finished(0, "stop")
            return
        yield Segment(0, 1, f" {request.language}")
        yield Segment(1, 2, f" {len(request.audio.samples) + sum([len(x.samples) async for x in sound])}")


def converse(worker, *steps):
    """Each step is a client's event, or the end of the type of an event to wait for."""

    async def go():
        service, seen = Service(worker), []
        service.metrics = SimpleNamespace(watch=lambda events: events)
        with closing(Conversation(service, MANUAL)) as conversation:
            events = conversation.events()
            for step in steps:
                if isinstance(step, dict):
                    assert await conversation.receive(step)
                    continue
                seen.append(await anext(events))
                while not seen[-1]["type"].endswith(step):
                    seen.append(await anext(events))
        return seen

    return asyncio.run(asyncio.wait_for(go(), 60))  # The limit is only so that a failure ends.


def transcribing(language):
    return {"type": "session.update", "session": {"input_audio_transcription": {"language": language}}}


def test_a_turn_is_transcribed_whole_with_the_settings_that_hold_at_its_end():
    steps = transcribing("en"), APPEND, "delta", transcribing("de"), APPEND, COMMIT, "completed"
    events = converse(Worker(), *steps)
    [committed], done = of(events, "committed"), events[-1]
    deltas = [each["delta"] for each in of(events, "delta") if each["item_id"] == committed["item_id"]]
    assert "".join(deltas) == done["transcript"] == "de 6400"


def test_a_turn_that_is_transcribed_as_it_comes_is_as_urgent_as_any_other():
    converse(worker := Worker(), transcribing("en"), APPEND, COMMIT, "completed")
    assert worker.lanes == [Lane.LIVE]


def test_only_a_recording_beside_typed_text_is_shown_and_not_said():
    spoken = {"type": "input_audio", "transcript": "Hello"}
    items = message(spoken, spoken), message("Who is this?", spoken)
    creations = ({"type": "conversation.item.create", "item": item} for item in items)
    converse(worker := Worker(), *creations, {"type": "response.create"}, "response.done")
    [asked] = worker.chats[0].messages
    assert [isinstance(part, Transcript) for part in asked.parts] == [False, False, False, True]
