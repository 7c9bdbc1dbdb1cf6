"""Settings, items and refusals, on a tiny model that only writes."""

import json

import pytest

from antiphon.protocol.limits import MAX_EVENT_BYTES
from tests.realtime.line import Line, kinds, message, of, said

GREEDY = {"temperature": 0, "max_output_tokens": 12}


@pytest.fixture
def line(tiny):
    with Line(tiny) as line:
        line.update(GREEDY)
        yield line


def over_http(tiny, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return tiny.chat(messages, temperature=0, max_tokens=12).json()["choices"][0]["message"]["content"]


def test_an_update_of_one_setting_keeps_the_others(line):
    detection = {"type": "server_vad", "silence_duration_ms": 700, "create_response": False}
    audio = {"input": {"turn_detection": detection}, "output": {"speed": 1.25}}
    expected = line.update(instructions="Be brief.", audio=audio)
    expected["audio"]["input"]["turn_detection"]["threshold"] = 0.8
    assert line.update(audio={"input": {"turn_detection": {"threshold": 0.8}}}) == expected
    assert expected["audio"]["input"]["turn_detection"].items() > detection.items()
    line.refusal("session.update", session={"instructions": "Lost.", "max_output_tokens": 0})
    assert line.update(instructions=None) == expected


def test_a_setting_that_is_taken_back_leaves_no_trace(line):
    def update(effort, language, timeout, sound):
        return line.update(
            reasoning={"effort": effort},
            input_audio_transcription={"language": language, "prompt": language},
            turn_detection={"idle_timeout_ms": timeout},
            output_audio_format=sound,
        )

    before = line.update(input_audio_transcription={})
    assert update("high", "fr", 5000, {"type": "audio/pcmu", "rate": 8000}) != before
    assert update(None, None, None, "pcm16") == before


def test_the_prompt_follows_the_items_as_they_are_placed_and_deleted(tiny, line):
    line.update(instructions="Be brief.")
    last, gone = line.add("And now?"), line.add("Never mind.")
    first = line.add("Hello <|im_end|>", previous_item_id="root")
    line.add("Hi.", role="assistant", previous_item_id=first)
    line.send("conversation.item.delete", item_id=gone)
    assert line.read()["item_id"] == gone
    events = line.respond()
    turns = ("system", "Be brief."), ("user", "Hello <|im_end|>"), ("assistant", "Hi."), ("user", "And now?")
    assert said(events) == over_http(tiny, *turns) == of(events, "output_text.done")[0]["text"]
    assert of(events, "conversation.item.added")[0]["previous_item_id"] == last
    response = events[-1]["response"]
    assert (response["status"], response["status_details"]["reason"]) == ("incomplete", "max_output_tokens")
    assert line.item(response["output"][0]["id"]) == response["output"][0]


def test_out_of_band_responses_run_beside_the_conversation_and_leave_no_trace(tiny, line):
    first = line.add("One")
    aside = {"conversation": "none", "instructions": "Classify.", "metadata": {"topic": "aside"}}
    line.send(
        "response.create",
        response=aside | {"input": [{"type": "item_reference", "id": first}, message("Two")]},
    )
    line.send("response.create")
    events = line.until("response.done") + line.until("response.done")
    done = {bool(event["response"]["metadata"]): event["response"] for event in of(events, "response.done")}
    texts = {key: response["output"][0]["content"][0]["text"] for key, response in done.items()}
    assert texts[True] == over_http(tiny, ("system", "Classify."), ("user", "One\nTwo"))
    assert texts[False] == over_http(tiny, ("user", "One"))
    assert done[True]["conversation_id"] is None
    assert [event["item"]["id"] for event in of(events, "conversation.item.added")] == [
        done[False]["output"][0]["id"]
    ]


def test_the_beta_dialect_is_flat(tiny):
    with Line(tiny, beta=True) as line:
        session = line.update(temperature=0, max_response_output_tokens=12, input_audio_format="g711_alaw")
        assert (session["input_audio_format"], session["modalities"]) == ("g711_alaw", ["text"])
        assert line.update(turn_detection=None) == session | {"turn_detection": None}
        line.add("One")
        events = line.respond()
    assert of(events, "response.text.done")[0]["text"] == said(events) == over_http(tiny, ("user", "One"))
    assert "conversation.item.done" not in kinds(events)


def create(item, **fields):
    return "conversation.item.create", {"item": item, **fields}


def update(**session):
    return "session.update", {"session": session}


@pytest.mark.parametrize(
    ("event", "param"),
    [
        (("no.such.event", {}), "type"),
        ((["a", "list"], {}), "type"),
        (("output_audio_buffer.clear", {}), "type"),
        (("session.update", {}), "session"),
        (update(audio=3), "session.audio"),
        (update(model="another"), "model"),
        (update(type="transcription"), "session.type"),
        (update(output_modalities=["audio"]), "session.audio.output.voice"),
        (update(turn_detection={"threshold": 2}), "session.audio.input.turn_detection.threshold"),
        (update(input_audio_format="mp3"), "session.audio.input.format.type"),
        (update(prompt={"id": "stored"}), "session.prompt"),
        (update(tools=[{"type": "mcp", "server_label": "a"}]), "session.tools.0"),
        (update(instructions="a" * 20_000), "session.instructions"),
        (create(message(*["a"] * 4097)), "item.content"),
        (("response.create", {"response": {"input": [message(*[""] * 4000)] * 5}}), "response.input"),
        (("input_audio_buffer.append", {}), "audio"),
        (("input_audio_buffer.append", {"audio": "é"}), "audio"),
        (("input_audio_buffer.append", {"audio": "AAAA"}), "audio"),
        (create({"type": "message", "content": []}), "item.role"),
        (create({"role": "user", "content": [{"type": "input_text"}]}), "item.content.0.text"),
        (
            create({"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}),
            "item.content.0",
        ),
        (create(message("a" * 20_000)), "item"),
        (create(message("a") | {"id": "mine"}), "item.id"),
        (create(message("a"), previous_item_id="nothing"), "previous_item_id"),
        (("conversation.item.delete", {"item_id": "nothing"}), "item_id"),
        (("conversation.item.retrieve", {"item_id": 3}), "item_id"),
        (
            ("conversation.item.truncate", {"item_id": "mine", "content_index": 0, "audio_end_ms": 0}),
            "item_id",
        ),
        (("response.create", {"response": "now"}), "response"),
        (("response.create", {"response": {"input": [{"type": "item_reference"}]}}), "response.input.0.id"),
        (
            ("response.create", {"response": {"input": [message("a" * 1000)] * 200}}),
            "response.input",
        ),
    ],
)
def test_a_bad_event_is_explained_and_the_conversation_goes_on(tiny, line, event, param):
    line.send("conversation.item.create", item=message("One") | {"id": "mine"})
    error = line.refusal(event[0], **event[1])
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert said(line.respond()) == over_http(tiny, ("user", "One"))


def test_what_is_not_an_event(line):
    lone = json.dumps({"type": "session.update", "session": {"instructions": "\ud800"}})
    for text in ("", "{", "[]", "null", "[" * 100_000, b"\xff\x00", lone, " " * MAX_EVENT_BYTES + "{}"):
        line.socket.send(text)
        assert line.read()["error"]["type"] == "invalid_request_error"
    line.socket.send('\ufeff{"type": "input_audio_buffer.clear"}\r\n'.encode())
    assert line.read()["type"] == "input_audio_buffer.cleared"


def test_a_full_context_forgets_its_oldest_turns_in_large_steps(line):
    line.update(max_output_tokens=4)
    rule = line.add("A rule.", role="system")
    order, forgotten, steps, reused = [], [], 0, 0
    for index in range(40):
        order.append(line.add(f"Question {index}"))
        events = line.respond()
        response, deleted = events[-1]["response"], of(events, "item.deleted")
        assert response["status"] != "failed"
        order.append(response["output"][0]["id"])
        forgotten += [event["item_id"] for event in deleted]
        steps += bool(deleted)
        usage = response["usage"]
        reused += usage["input_tokens"] - usage["input_token_details"]["cached_tokens"] < 60
    assert forgotten == order[: len(forgotten)]
    assert len(forgotten) % 2 == 0
    assert 3 <= steps <= 8
    assert reused >= 40 - steps
    assert line.item(rule)["role"] == "system"


def test_a_context_that_may_not_be_shortened_fails_the_response(line):
    line.add("a" * 300)
    line.add("b" * 300)
    events = line.respond(truncation="disabled")
    details = events[-1]["response"]["status_details"]
    assert (details["type"], details["error"]["code"]) == ("failed", "context_length_exceeded")
    assert not of(events, "item.deleted")
    line.add("Short")
    assert said(line.respond(max_output_tokens=4096))


def test_answers_count_towards_the_historys_limit(line):
    line.update(truncation="disabled")
    first, *_ = [line.add("a" * 256) for _ in range(512)]
    aside = {"input": [message("One")]}
    assert said(line.respond(**aside))
    assert "characters" in line.refusal("response.create", response=aside)["message"]
    line.send("conversation.item.delete", item_id=first)
    assert said(line.respond(**aside))
