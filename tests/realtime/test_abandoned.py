"""A question whose answer was never heard does not take the place of the next."""

import numpy as np
import pytest

from tests.realtime.caller import call
from tests.realtime.line import TEXT, Line, message, of, said, silence, speech
from tests.realtime.test_events import GREEDY, over_http
from tests.realtime.test_speech import BRIEF, FRANCE, STORY, turn
from tests.server.served import words


def cancel_at_once(line):
    line.send("response.create")
    line.send("response.cancel")
    line.until("response.done")


def truncate_to_nothing(line):
    item_id = line.respond()[-1]["response"]["output"][0]["id"]
    line.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=0)


def delete_the_answer(line):
    line.send("conversation.item.delete", item_id=line.respond(**TEXT)[-1]["response"]["output"][0]["id"])


def fail(line):
    assert line.respond(instructions="1 " * 9000)[-1]["response"]["status"] == "failed"


@pytest.mark.parametrize("abandon", [cancel_at_once, truncate_to_nothing, delete_the_answer, fail])
def test_the_new_question_is_answered(cascade, abandon):
    with Line(cascade) as line:
        line.update(temperature=0, max_output_tokens=8)
        line.add(STORY)
        abandon(line)
        line.add(FRANCE)
        assert "paris" in words(said(line.respond(**TEXT)))


def test_over_webrtc(cascade):
    async def script(caller):
        await caller.dial(cascade, **BRIEF)
        caller.ask(STORY)
        caller.send("response.cancel")
        await caller.until("response.done")
        caller.ask(FRANCE)
        return said(await caller.until("response.done"))

    assert "paris" in words(call(script))


def test_a_spoken_question_that_cuts_in_is_answered(cascade):
    with Line(cascade) as line:
        line.update(BRIEF, TEXT)
        line.append(np.concatenate([turn(cascade, STORY), turn(cascade, FRANCE)]), 10**6)
        line.until("speech_stopped")
        line.until("speech_stopped")
        assert "paris" in words(said(line.until("response.done")))


@pytest.mark.parametrize(
    ("first", "rest", "expected", "is_joined"),
    [
        ("Tell me the capital city of", "Japan", "tokyo", True),
        ("Could you tell me what the", "largest planet in the solar system is?", "jupiter", False),
    ],
)
def test_a_pause_in_the_middle_of_a_sentence_loses_neither_half(cascade, first, rest, expected, is_joined):
    with Line(cascade) as line:
        line.update(BRIEF, TEXT, input_audio_transcription={"language": "en"})
        pieces = speech(cascade, first), silence(0.8), speech(cascade, rest), silence(0.8)
        line.append(np.concatenate(pieces), 10**6)
        events = line.until("speech_stopped") + line.until("speech_stopped")
        events += (answer := line.until("response.done"))
    assert expected in words(said(answer))
    joined = cascade.answer(
        *[{"type": "text", "text": each["transcript"]} for each in of(events, "completed")]
    )
    tokens = answer[-1]["response"]["usage"]["input_tokens"]
    assert (tokens == joined.json()["usage"]["prompt_tokens"]) == is_joined


def test_an_abandoned_question_can_be_asked_again_and_is_remembered(tiny):
    with Line(tiny) as line:
        line.update(GREEDY)
        reference = {"type": "item_reference", "id": line.add("One")}
        line.respond(instructions="x" * 700)
        aside = line.respond(conversation="none", input=[message("Zero"), reference, message("Two")])
        assert said(aside) == over_http(tiny, ("user", "Zero\nOne\nTwo"))
        assert said(line.respond(conversation="none")) == over_http(tiny, ("user", "One"))
        line.add("Two")
        line.add("Three")
        turns = ("user", "One"), ("assistant", "..."), ("user", "Two\nThree")
        assert said(line.respond()) == over_http(tiny, *turns)
