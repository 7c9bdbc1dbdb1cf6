"""What is too long for the context is refused, and costs the conversation nothing."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.realtime.line import MANUAL, TEXT, Line, encoded, message, of, pcm, said, silence

LONG = "x" * 700  # Over the context in tokens, but not in characters
TOOLS = [{"type": "function", "name": "f", "description": LONG}]
CALL = {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": "{}"}
BRIEF = {"temperature": 0, "max_output_tokens": 4}


def chat(line, *questions):
    for question in questions:
        line.add(question)
        events = line.respond()
        assert not of(events, "item.deleted")
    return said(events), events[-1]["response"]["usage"]["input_tokens"]


def undisturbed(served):
    with Line(served) as line:
        line.update(BRIEF, TEXT)
        return chat(line, "One", "Two", "Three")


def failure(events):
    details = events[-1]["response"]["status_details"]
    assert (details["type"], details["error"]["code"]) == ("failed", "context_length_exceeded")
    return [event["item_id"] for event in of(events, "item.deleted")]


@pytest.mark.parametrize("beta", [False, True])
@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        ("conversation.item.create", {"item": message(LONG)}, "item"),
        ("conversation.item.create", {"item": message(LONG, role="system")}, "item"),
        ("conversation.item.create", {"item": message(LONG, role="assistant")}, "item"),
        ("conversation.item.create", {"item": message({"type": "input_audio", "transcript": LONG})}, "item"),
        ("session.update", {"session": {"instructions": LONG}}, "session.instructions"),
    ],
)
def test_a_long_text_is_refused_when_it_comes(tiny, beta, kind, fields, param):
    with Line(tiny, beta=beta) as line:
        line.update(BRIEF)
        chat(line, "One", "Two")
        error = line.refusal(kind, **fields)
        assert (error["code"], error["param"]) == ("context_length_exceeded", param)
        assert chat(line, "Three") == undisturbed(tiny)


def test_one_responses_long_instructions_fail_it_alone(tiny):
    with Line(tiny) as line:
        line.update(BRIEF)
        chat(line, "One", "Two")
        line.add("Three")
        assert failure(line.respond(instructions=LONG)) == []
        events = line.respond()
    assert (said(events), events[-1]["response"]["usage"]["input_tokens"]) == undisturbed(tiny)


def test_long_instructions_in_a_key_cost_no_message_its_place(tiny):
    key = tiny.client.realtime.client_secrets.create(session={"type": "realtime", "instructions": LONG})
    with Line(tiny, key=key.value) as line:
        line.add("One")
        assert failure(line.respond()) == []
        line.update(BRIEF, instructions="")
        assert said(line.respond())


def test_long_functions_and_outputs(talker):
    with Line(talker) as line:
        line.update(BRIEF, TEXT)
        chat(line, "One", "Two")
        assert line.refusal("session.update", session={"tools": TOOLS})["param"] == "session.tools"
        assert failure(line.respond(tools=TOOLS)) == []
        line.send("conversation.item.create", item=CALL)
        line.until("item.done")
        output = {"type": "function_call_output", "call_id": "call_1", "output": LONG}
        assert line.refusal("conversation.item.create", item=output)["code"] == "context_length_exceeded"
        line.send("conversation.item.create", item=output | {"output": "Short"})
        events = line.respond()
    assert events[-1]["response"]["status"] != "failed", events[-1]
    assert not of(events, "item.deleted")


def add_picture(line):
    Image.new("RGB", (1024, 1024)).save(file := io.BytesIO(), "PNG")
    picture = {"type": "input_image", "image_url": "data:image/png;base64," + encoded(file.getvalue())}
    return line.add(*[picture] * 16)


def add_recording(line):
    return line.add({"type": "input_audio", "audio": encoded(pcm(silence(60)))})


def commit_recording(line):
    line.append(np.zeros(60 * 24_000), 10**6)
    line.send("input_audio_buffer.commit")
    return line.until("item.done")[-1]["item"]["id"]


@pytest.mark.parametrize("add", [add_picture, add_recording, commit_recording])
def test_long_media_fail_one_response_and_leave(talker, add):
    with Line(talker) as line:
        line.update(BRIEF, TEXT, MANUAL)
        chat(line, "One", "Two")
        item_id = add(line)
        assert failure(line.respond()) == [item_id]
        assert chat(line, "Three") == undisturbed(talker)


def test_a_short_question_does_not_hide_the_long_item_before_it(talker):
    with Line(talker) as line:
        line.update(BRIEF, TEXT)
        chat(line, "One", "Two")
        item_ids = {add_picture(line), add_recording(line)}
        line.add("Three")
        assert set(failure(line.respond())) == item_ids
        assert said(line.respond()) == undisturbed(talker)[0]
