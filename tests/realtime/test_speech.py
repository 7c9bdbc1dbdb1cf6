"""Spoken conversations with the default model."""

import base64

import numpy as np
import pytest

from antiphon.media.raw import decode_raw, encode_raw
from benchmarks.inputs.audio import from_pcm16, to_wav
from tests.realtime.line import (
    MANUAL,
    RATE,
    TEXT,
    Line,
    encoded,
    kinds,
    of,
    pcm,
    said,
    silence,
    sound,
    speech,
)
from tests.server.served import SENTENCE, checked, wait_until, words

FRANCE = "What is the capital of France?"
STORY = "Write a long story about a dragon who lives by the sea."
HEARING = {"audio": {"input": {"transcription": {"model": "whisper-1", "language": "en"}}}}
BRIEF = {"temperature": 0, "max_output_tokens": 16}
TURN = [
    "input_audio_buffer.speech_started",
    "input_audio_buffer.speech_stopped",
    "input_audio_buffer.committed",
    "conversation.item.added",
    "conversation.item.done",
]
ANSWER = [
    "response.created",
    "response.output_item.added",
    "conversation.item.added",
    "response.content_part.added",
    "response.output_audio.done",
    "response.output_audio_transcript.done",
    "response.content_part.done",
    "response.output_item.done",
    "conversation.item.done",
    "response.done",
]


def turn(served, text, rate=RATE):
    return np.concatenate([silence(0.4, rate), speech(served, text, rate), silence(0.8, rate)])


def heard(served, data):
    return served.hear(to_wav(from_pcm16(data), RATE))


class Stock:
    """The `openai` package's own client."""

    def __init__(self, served, connection):
        self._served, self._connection = served, connection

    def say(self, text):
        self._connection.input_audio_buffer.append(audio=encoded(pcm(turn(self._served, text))))

    def until(self, kind):
        events = []
        for event in self._connection:
            events.append(checked(event).to_dict())
            assert event.type != "error", event
            if event.type.endswith(kind):
                return events


@pytest.fixture
def connection(cascade):
    with cascade.client.realtime.connect(
        model="gpt-realtime", websocket_connection_options={"proxy": None}
    ) as it:
        assert it.recv().type == "session.created"
        yield it


def test_the_stock_client_holds_two_spoken_turns(cascade, connection):
    client = Stock(cascade, connection)
    connection.session.update(session={"type": "realtime", **BRIEF})
    client.until("session.updated")
    client.say(FRANCE)
    first = client.until("response.done")
    assert kinds(first) == TURN + ANSWER
    assert "paris" in words(said(first))
    started, stopped = first[:2]
    assert started["audio_start_ms"] < 400 < 1500 < stopped["audio_end_ms"]
    assert started["item_id"] == stopped["item_id"] == first[3]["item"]["id"]

    client.say("Tell me about that city.")
    second = client.until("response.done")
    assert "paris" in words(said(second))
    assert heard(cascade, sound(second))[:4] == words(said(second))[:4]
    before, after = (events[-1]["response"] for events in (first, second))
    assert second[2]["previous_item_id"] == before["output"][0]["id"]
    assert after["output"][0]["content"] == [{"type": "output_audio", "transcript": said(second)}]
    assert after["usage"]["input_token_details"]["cached_tokens"] >= before["usage"]["input_tokens"]
    times = after["timings"]
    assert 0 <= times["heard"] <= times["first_text"] <= times["first_audio"] <= times["done"]
    assert 0 <= times["turn_ended"] <= times["first_audio"]


def test_the_stock_client_interrupts_and_history_keeps_what_was_heard(cascade, connection):
    client = Stock(cascade, connection)
    connection.session.update(session={"type": "realtime", "temperature": 0})
    connection.conversation.item.create(
        item={"type": "message", "role": "user", "content": [{"type": "input_text", "text": STORY}]}
    )
    connection.response.create()
    story = []
    while len(sound(story)) < 2 * RATE * 5:
        story += client.until("output_audio.delta")
    connection.session.update(session={"type": "realtime", **BRIEF})
    client.say(FRANCE)
    story += client.until("response.done")
    assert kinds(story)[-7:] == [TURN[0], *ANSWER[-6:]]
    response = story[-1]["response"]
    assert (response["status"], response["status_details"]["reason"]) == ("cancelled", "turn_detected")
    answer = client.until("response.done")
    assert response["id"] not in str(answer)
    assert "paris" in words(said(answer))
    cascade.wait_until_idle()

    item_id, written = response["output"][0]["id"], said(story)
    for end_ms in (4400, 3000, 900, 0):
        connection.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=end_ms)
        connection.conversation.item.retrieve(item_id=item_id)
        kept = client.until("retrieved")[-1]["item"]["content"][0]["transcript"]
        played = heard(cascade, sound(story)[: end_ms * 48]) if end_ms else []
        assert written.startswith(kept)
        assert abs(len(words(kept)) - len(played)) <= bool(end_ms), (kept, played)
    connection.response.create(response={"max_output_tokens": 1, **TEXT})
    before, after = answer[-1]["response"]["usage"], client.until("response.done")[-1]["response"]["usage"]
    assert after["input_tokens"] < before["total_tokens"]


def test_noise_and_silence_start_nothing_and_a_question_is_then_answered(cascade):
    random = np.random.default_rng(0)
    hum, clicks = 0.3 * np.sin(np.arange(3 * RATE) / 30), 0.9 * (random.random(3 * RATE) < 2e-4)
    question = turn(cascade, FRANCE)
    with Line(cascade) as line:
        line.update(BRIEF, TEXT)
        line.append(np.concatenate([random.normal(0, 0.2, 12 * RATE), hum, clicks, silence(2)]), 48_000)
        assert line.settle() == []
        line.append(question + random.normal(0, 0.005, len(question)), 4801)  # Samples are cut in half.
        events = line.until("response.done")
    assert 20_000 < events[0]["audio_start_ms"] < 20_400
    assert "paris" in words(said(events))


@pytest.mark.parametrize("goes_on", [False, True])
def test_work_done_in_a_pause_is_used_if_it_lasts_and_only_then(cascade, goes_on):
    whole, first, second = (speech(cascade, text) for text in (FRANCE, "I have a question.", FRANCE))
    with Line(cascade) as line:
        line.update(BRIEF, HEARING, turn_detection={"silence_duration_ms": 900})
        before = cascade.metrics()
        line.append(np.concatenate([first if goes_on else whole, silence(0.2)]), 10**6)
        wait_until(
            lambda: cascade.metrics()["vllm:generation_tokens_total"] > before["vllm:generation_tokens_total"]
        )
        assert kinds(line.settle()) == TURN[:1]
        line.append(np.concatenate([second if goes_on else silence(0), silence(1.2)]), 10**6)
        events = line.until("response.done")
        assert line.settle() == []
    [transcript] = of(events, "transcription.completed")
    assert words(transcript["transcript"]) == words("I have a question. " * goes_on + FRANCE)
    assert "paris" in words(said(events))
    response = events[-1]["response"]
    prompted = cascade.metrics()["vllm:prompt_tokens_total"] - before["vllm:prompt_tokens_total"]
    assert (prompted == response["usage"]["input_tokens"]) != goes_on
    assert (response["timings"]["heard"] < response["timings"]["turn_ended"]) != goes_on


def test_a_picture_shown_during_the_pause_is_seen(cascade, shared):
    url = "data:image/png;base64," + encoded((shared / "media/cat.png").read_bytes())
    with Line(cascade) as line:
        line.update(BRIEF, TEXT)
        line.append(np.concatenate([speech(cascade, "What animal is this?"), silence(0.1)]), 10**6)
        line.add({"type": "input_image", "image_url": url})
        line.append(silence(0.8))
        assert "cat" in words(said(line.until("response.done")))


def test_a_manual_turn_waits_for_its_commit_and_then_for_its_response(cascade):
    question = turn(cascade, FRANCE)
    with Line(cascade) as line:
        line.update(BRIEF, MANUAL, TEXT)
        line.append(speech(cascade, SENTENCE))
        line.send("input_audio_buffer.clear")
        assert line.refusal("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
        line.append(question)
        line.send("input_audio_buffer.commit")
        committed = line.settle()
        assert kinds(committed) == TURN[2:]
        events = line.respond()
        assert "paris" in words(said(events))
        assert events[-1]["response"]["timings"]["turn_ended"] is None
        [part] = line.item(committed[0]["item_id"])["content"]
    assert words(part["transcript"]) == words(FRANCE)
    assert np.corrcoef(from_pcm16(base64.b64decode(part["audio"]))[: len(question)], question)[0, 1] > 0.9


def test_cancel_then_create_with_no_pause(cascade):
    with Line(cascade) as line:
        line.update(temperature=0)
        line.add(STORY)
        line.send("response.create")
        line.until("output_audio.delta")
        assert line.refusal("response.create")["code"] == "conversation_already_has_active_response"
        line.send("response.cancel")
        line.send("response.create", response={"max_output_tokens": 5})
        first, second = line.until("response.done")[-1]["response"], line.until("response.done")
        assert (first["status"], first["status_details"]["reason"]) == ("cancelled", "client_cancelled")
        assert second[0]["type"] == "response.created"
        assert sound(second)
        assert first["id"] not in str(second)
        assert line.settle() == []
        too_late = {"item_id": second[1]["item"]["id"], "content_index": 0}
        error = line.refusal(
            "conversation.item.truncate", **too_late, audio_end_ms=len(sound(second)) // 48 + 2
        )
        assert error["param"] == "audio_end_ms"
        assert line.refusal("response.cancel")["code"] == "response_cancel_not_active"


@pytest.mark.parametrize(("encoding", "quiet"), [("audio/pcmu", 0xFF), ("audio/pcma", 0xD5)])
def test_g711_both_ways(cascade, encoding, quiet):
    assert encode_raw(silence(1, 3), encoding) == bytes([quiet] * 3)
    formats = {"input": {"format": {"type": encoding}}, "output": {"format": {"type": encoding}}}
    with Line(cascade) as line:
        line.update(BRIEF, audio=formats)
        line.append(encode_raw(turn(cascade, "What color is the sky?", 8000), encoding), 160)
        events = line.until("response.done")
    assert "blue" in words(said(events))
    assert cascade.hear(to_wav(decode_raw(sound(events), encoding), 8000)) == words(said(events))


def test_the_beta_dialect_speaks(cascade):
    with Line(cascade, beta=True) as line:
        line.update(
            temperature=0, max_response_output_tokens=8, input_audio_transcription={"model": "whisper-1"}
        )
        line.append(turn(cascade, FRANCE))
        events = line.until("response.done")
        slow = line.respond(input=[], instructions="Say hello.", speed=0.5, max_response_output_tokens=4)
        plain = line.respond(input=[], instructions="Say hello.", max_response_output_tokens=4)
    assert {"conversation.item.created", "response.audio.done", "response.audio_transcript.done"} < set(
        kinds(events)
    )
    assert words(of(events, "transcription.completed")[0]["transcript"]) == words(FRANCE)
    assert events[-1]["response"]["output"][0]["content"] == [{"type": "audio", "transcript": said(events)}]
    assert len(sound(slow)) == pytest.approx(2 * len(sound(plain)), rel=0.1)


@pytest.mark.parametrize("beta", [False, True])
def test_transcription_only(cascade, beta):
    with Line(cascade, "?intent=transcription", beta) as line:
        if beta:
            line.send(
                "transcription_session.update", session={"input_audio_transcription": {"language": "en"}}
            )
            line.until("transcription_session.updated")
        line.append(np.concatenate([turn(cascade, FRANCE), turn(cascade, SENTENCE)]))
        events = line.until("transcription.completed") + line.until("transcription.completed")
        assert line.refusal("response.create")["param"] == "type"
    transcripts = {event["item_id"]: words(event["transcript"]) for event in of(events, "completed")}
    assert [transcripts[event["item_id"]] for event in of(events, "committed")] == [
        words(FRANCE),
        words(SENTENCE),
    ]
    assert not of(events, "response.created")


def test_a_transcription_that_fails_says_so(cascade):
    with Line(cascade, "?intent=transcription") as line:
        line.update(input_audio_transcription={"language": "elvish"})
        line.append(turn(cascade, FRANCE))
        assert "elvish" in line.until("transcription.failed")[-1]["error"]["message"]


def test_a_long_silence_counts_as_a_turn_if_asked(cascade):
    with Line(cascade) as line:
        line.update(TEXT, max_output_tokens=2, turn_detection={"idle_timeout_ms": 5000})
        line.append(silence(4.9))
        assert line.settle() == []
        line.append(silence(0.3))
        events = line.until("response.done")
    assert kinds(events)[:2] == ["input_audio_buffer.timeout_triggered", "input_audio_buffer.committed"]


def test_a_client_that_stops_reading_stops_its_own_answer_and_no_other(cascade):
    def tokens():
        return cascade.metrics()["vllm:generation_tokens_total"]

    def only_the_other_moves():
        before = tokens()
        return other.respond(input=[])[-1]["response"]["usage"]["output_tokens"] == tokens() - before

    with Line(cascade, max_queue=1, max_size=None, close_timeout=0) as stuck, Line(cascade) as other:
        other.update(TEXT, max_output_tokens=8)
        bulky = stuck.add({"type": "input_audio", "audio": encoded(pcm(silence(15)))})
        stuck.add(STORY)
        stuck.send("response.create", response={"temperature": 0})
        stuck.until("transcript.delta")
        for _ in range(24):  # These fill the network's buffers sooner than speech would.
            stuck.send("conversation.item.retrieve", item_id=bulky)
        wait_until(only_the_other_moves)
        assert cascade.metrics()["vllm:num_requests_running"] == 1
        stuck.send("response.cancel")
        assert stuck.until("response.done")[-1]["response"]["status"] == "cancelled"


def test_the_shortest_commit_is_a_tenth_of_a_second_exactly(thinker):
    with Line(thinker) as line:
        line.update(MANUAL)
        line.append(silence(0.098))
        assert line.refusal("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
        line.send("input_audio_buffer.clear")
        line.append(silence(0.1))
        line.send("input_audio_buffer.commit")
        assert kinds(line.settle())[1:] == TURN[2:]


def test_an_answer_can_be_cancelled_before_its_question_is_heard(thinker):
    with Line(thinker) as line:
        line.append(turn(thinker, FRANCE), 10**6)
        line.send("response.cancel")
        assert line.until("response.done")[-1]["response"]["status"] == "cancelled"
        assert line.respond(max_output_tokens=1)[-1]["response"]["status"] == "incomplete"
        assert line.settle() == []


def test_a_language_set_during_the_pause_applies_to_the_turn(thinker):
    with Line(thinker) as line:
        line.update(HEARING, type="transcription", turn_detection={"silence_duration_ms": 2000})
        line.append(turn(thinker, FRANCE), 10**6)
        line.update(input_audio_transcription={"language": "no such language"})
        line.append(silence(2))
        assert "language" in line.until("transcription.failed")[-1]["error"]["message"]
