"""A model that hears sound itself: the tiny Qwen3-Omni checkpoint, served with --omni."""

import base64

import numpy as np
import pytest

from benchmarks.inputs.audio import decode, from_pcm16, to_wav
from tests.realtime.line import MANUAL, TEXT, Duplex, Line, encoded, kinds, of, pcm, said, silence, sound
from tests.server.served import read_wav, start, url_part
from tests.server.test_qwen3_omni import FLOAT32, Golden

SEEDED = {"temperature": 0, "seed": 1, "max_output_tokens": 4}


@pytest.fixture(scope="module")
def golden(shared):
    return Golden(shared / "models/qwen3-omni/golden")


@pytest.fixture(scope="module")
def qwen(golden_or_built, tmp_path_factory):
    limits = "--omni --max-turn-seconds 4 --max-chat-audio-seconds 9 --max-media-parts 3"
    with start(
        tmp_path_factory.mktemp("omni"), golden_or_built("qwen3-omni"), *FLOAT32, *limits.split()
    ) as served:
        yield served


@pytest.fixture(scope="module")
def recording(shared):
    """Eleven seconds of speech at 16 kHz."""
    return decode((shared / "media/librispeech-2412-153948-0000.flac").read_bytes())


def over_http(qwen, *messages):
    reply = qwen.chat(list(messages), temperature=0, seed=1, max_tokens=4).json()["choices"][0]["message"]
    return reply["content"], read_wav(base64.b64decode(reply["audio"]["data"]))


def user(samples):
    return {"role": "user", "content": [url_part("audio", to_wav(samples))]}


def test_a_golden_case_with_sound_and_text(qwen, golden):
    case = golden.cases["audio"]
    system, question = case["messages"][0]["content"], case["messages"][1]["content"][1]["text"]
    tones = decode((golden.folder / "media/tones.wav").read_bytes())
    with Line(qwen) as line:
        line.update(TEXT, temperature=0, instructions=system)
        line.add({"type": "input_audio", "audio": encoded(pcm(tones))}, question)
        events = line.respond()
    assert (said(events), events[-1]["response"]["usage"]["input_tokens"]) == (
        case["text"],
        len(case["prompt_ids"]),
    )


def test_history_keeps_the_sound_and_turns_match_http(qwen, recording):
    messages = []
    with Line(qwen) as line:
        line.update(SEEDED)
        for start_at in (48_000, 80_000):
            line.append(np.concatenate([recording[start_at:][:40_000], silence(0.8, 16_000)]), 3200)
            events = line.until("response.done")
            [part] = line.item(events[0]["item_id"])["content"]
            messages.append(user(from_pcm16(base64.b64decode(part["audio"]))))
            text, samples = over_http(qwen, *messages)
            assert said(events) == text
            np.testing.assert_allclose(from_pcm16(sound(events)), samples, atol=1e-3)
            messages.append({"role": "assistant", "content": text})
        assert any(message["content"] for message in messages[1::2])
        assert events[-1]["response"]["usage"]["input_token_details"]["cached_tokens"] > 30


def test_truncation_is_estimated_where_the_model_does_not_say(qwen, golden):
    with Line(qwen) as line:
        line.add(golden.cases["long"]["messages"][0]["content"])
        events = line.respond(temperature=0, seed=1, max_output_tokens=14)
        item_id, length, kept = events[-1]["response"]["output"][0]["id"], len(sound(events)) // 48, []
        for end_ms in (length, 2 * length // 3, length // 3, 0):
            line.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=end_ms)
            kept.append(line.item(item_id)["content"][0]["transcript"])
    assert kept[0] == said(events)
    assert all(said(events).startswith(text) for text in kept)
    assert len(kept[0]) > len(kept[1]) > len(kept[2]) > len(kept[3]) == 0


def test_turn_mode_answers_each_turn_alone(qwen, recording):
    with Line(qwen) as line:
        line.types = None  # These are vLLM-Omni's events.
        line.send("session.update", model="another")
        assert "does not exist" in line.read()["error"]
        line.send("session.update", model=line.first["session"]["model"], **SEEDED)
        for clip in (recording[48_000:88_000], recording[48_000:80_000]):
            line.send("input_audio_buffer.commit", final=False)
            line.append(clip)
            line.send("input_audio_buffer.commit", final=True)
            events = line.until("response.output_audio.done")
            text, samples = over_http(qwen, user(clip))
            assert kinds(events) == ["transcription.done", "response.output_audio.done"]
            assert (
                events[-2]["text"] == text == "".join(e["delta"] for e in of(events, "transcription.delta"))
            )
            pieces = of(events, "output_audio.delta")
            assert {piece["sample_rate_hz"] for piece in pieces} == {24_000}
            data = b"".join(base64.b64decode(piece["audio"]) for piece in pieces)
            np.testing.assert_allclose(from_pcm16(data), samples, atol=1e-3)
        line.send("input_audio_buffer.commit", final=True)
        assert line.read()["code"] == "input_audio_buffer_commit_empty"


def test_the_input_rate_is_the_declared_one_or_the_dialects(qwen):
    with Line(qwen) as line:
        formats = [line.first["session"], line.update(type="realtime"), line.update(sample_rate_hz=48_000)]
    formats = [session["audio"]["input"]["format"] for session in formats]
    assert [each.get("rate") or each["sample_rate_hz"] for each in formats] == [16_000, 24_000, 48_000]
    with Line(qwen, beta=True) as line:
        assert line.first["session"]["sample_rate_hz"] == 24_000


def test_the_buffer_a_turn_and_the_history_are_bounded(qwen, golden, recording):
    with Line(qwen) as line:
        line.update(turn_detection={"create_response": False})
        line.append(np.concatenate([recording, silence(1, 16_000)]))
        events = line.settle()
        spans = zip(of(events, "speech_started"), of(events, "speech_stopped"), strict=True)
        assert 3900 < max(stop["audio_end_ms"] - start["audio_start_ms"] for start, stop in spans) <= 4000
        assert of(events, "item.deleted")[0]["item_id"] == events[0]["item_id"]

        line.update(MANUAL, truncation="disabled")
        line.send("input_audio_buffer.clear")
        line.append(silence(3, 16_000))
        error = line.refusal("input_audio_buffer.append", audio=encoded(pcm(silence(2, 16_000))))
        assert error["code"] == "limit_exceeded"
        url = url_part("image", (golden.folder / "media/shapes.png").read_bytes())["image_url"]["url"]
        picture = {"type": "input_image", "image_url": url}
        line.add(picture, picture, picture)
        error = line.refusal("conversation.item.create", item={"role": "user", "content": [picture]})
        assert "3 pictures" in error["message"]


def test_input_transcripts_come_from_the_model_itself(qwen, recording):
    clips, transcripts = [recording[start_at:][:24_000] for start_at in (8000, 48_000, 88_000, 136_000)], []
    with Line(qwen) as line:
        line.update(MANUAL, input_audio_transcription={})
        for clip in clips:
            line.append(clip)
            line.send("input_audio_buffer.commit")
            transcripts.append(line.until("transcription.completed")[-1]["transcript"])
    assert transcripts == [qwen.upload(to_wav(clip)).json()["text"].strip() for clip in clips]
    assert any(transcripts)  # Random weights find no words in some.


def test_a_hang_up_stops_every_stage(qwen, golden):
    with Line(qwen) as line:
        line.add(golden.cases["long"]["messages"][0]["content"])
        finished = qwen.metrics().get("vllm:request_success_total")
        line.send("response.create", response={"temperature": 0})
        line.until("output_audio.delta")
        line.socket.close_socket()
    qwen.wait_until_idle()
    assert qwen.metrics().get("vllm:request_success_total") == finished


def test_vllm_omnis_duplex_protocol_takes_turns(qwen, golden):
    case = golden.cases["audio"]
    speech = decode((golden.folder / "media/tones.wav").read_bytes())
    session = SEEDED | {"playback_commit_policy": "ack_only", "extra_body": {"auto_response": False}}
    with Duplex(qwen, instructions=case["messages"][0]["content"], **session) as line:
        assert line.first["session"]["capabilities"]["supports_image_input"]
        line.append(speech)
        line.send("input_audio_buffer.commit", response_create=True)
        events = line.until("response.done")
        text, samples = over_http(qwen, case["messages"][0], user(from_pcm16(pcm(speech))))
        assert text and said(events) == text and len(from_pcm16(sound(events))) == len(samples)
        item_id = f"item_{events[-1]['response_id']}"
        line.send("playback.ack", played_ms=10, item_id=item_id)
        line.until("playback.acknowledged")
        line.send("input_audio_buffer.append", audio=encoded(pcm(speech)), force_barge_in=True)
        cut = line.until("item.truncated")[-1]
        assert (cut["item_id"], cut["audio_end_ms"]) == (item_id, 10)
        line.send("input_audio_buffer.commit")
        line.send("session.heartbeat")
        assert not of(line.until("heartbeat_ack") + line.settle(), "response.created")
        line.append(speech)
        line.send("input.commit")
        line.until("response.created")
        line.hang_up()


def test_a_transcription_session_in_the_duplex_protocol(qwen, tones_wav):
    with Duplex(qwen, type="transcription", max_output_tokens=4) as line:
        assert line.first["session"]["type"] == "transcription"
        line.append(decode(tones_wav))
        line.send("input.commit")
        assert not of(line.until("input_audio_buffer.committed") + line.settle(), "response.created")


def test_typed_text_in_the_duplex_protocol_is_sent_where_a_turn_model_takes_it(qwen):
    with Duplex(qwen, **SEEDED) as line:
        assert "an item" in line.refusal("input.text.append", text="Hello")["message"]
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
        line.send("conversation.item.create", item=item)
        line.send("response.create")
        assert said(line.until("response.done"))
