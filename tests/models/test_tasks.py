"""New kinds of model, added as plug-ins with no edit to the core, behind the real server."""

import base64
import io
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from antiphon.executor.client import WorkerClient
from antiphon.media.encode import encode_audio
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError
from antiphon.protocol.events import Finished
from antiphon.protocol.requests import SpeechRequest
from antiphon.server.app import build_app
from antiphon.server.realtime.input import microphone
from antiphon.server.service import Service
from tests.models.served import Reply, Served, chat
from tests.models.spread import Spread
from tests.models.test_plugins import install
from tests.realtime.line import MANUAL, RATE, Line, encoded, kinds, of, pcm, said, silence, sound
from tests.server.served import read_wav, refusal, start, token, url_part
from tests.toys.tones import read, sounded

ROOT = Path(__file__).parents[2]
POINTS = {"tones.json": "voice", "detoner": "recogniser", "palette.json": "painter"}
VOICES = {"soft": {"language": "en", "loudness": 0.2}, "loud": {"language": "de", "loudness": 0.8}}
CHECKPOINTS = {
    "voice/tones.json": VOICES,
    "recogniser/config.json": {"model_type": "detoner"},
    "painter/palette.json": {},
}
TRANSCRIBED = {"audio": {"input": {"transcription": {"model": "whisper-1"}}}}


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    install(
        folder, "toys", {"antiphon.models": {kind: f"tests.toys.{name}" for kind, name in POINTS.items()}}
    )
    for name, content in CHECKPOINTS.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(json.dumps(content))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}:{ROOT}", prepend=":")
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="module")
def server(toys, tiny_llama):
    """Whatever it is asked, its LLM answers with the letters o and k."""
    bias = {token(letter): 100 for letter in "ok"}
    sampling = json.dumps({"0": {"logit_bias": bias, "max_tokens": 6, "seed": 1}})
    parts = "--asr-model", toys / "recogniser", "--tts-model", toys / "voice", "--voices-dir", toys / "saved"
    with start(toys, tiny_llama, *parts, "--default-sampling-params", sampling) as served:
        yield served
        served.wait_until_idle()
        assert served.new_output() == ""


def played(events):
    return read(np.frombuffer(sound(events), "<i2") / 32768, RATE)


def test_a_realtime_conversation_goes_through_a_toy_recogniser_and_a_toy_voice(server):
    with Line(server) as line:
        line.update(MANUAL, TRANSCRIBED)
        for first, rest in ("good", "morning"), ("and", "good night"):
            line.append(sounded(f"{first} {rest[:2]}", RATE))
            [early] = of(line.until("transcription.delta"), "delta")
            assert early["delta"] == first  # While the person is still speaking
            line.append(np.concatenate([sounded(rest[2:], RATE), silence(0.2)]))
            line.send("input_audio_buffer.commit")
            heard = line.until("transcription.completed")
            deltas = [early, *of(heard, "transcription.delta")]
            assert "".join(each["delta"] for each in deltas) == heard[-1]["transcript"] == f"{first} {rest}"
            assert {each["item_id"] for each in deltas} == {of(heard, "committed")[0]["item_id"]}
            answer = line.respond()
            assert len(said(answer)) == 6 and played(answer) == said(answer)
        spoken = answer[-1]["response"]["usage"]["input_tokens"]
    turns = zip(["user", "assistant", "user"], ["good morning", "x" * 6, "and good night"], strict=True)
    typed = server.chat([{"role": role, "content": text} for role, text in turns])
    assert typed.json()["usage"]["prompt_tokens"] == spoken  # A token is a letter.


def test_the_words_of_a_cleared_buffer_belong_to_no_turn(server):
    with Line(server) as line:
        line.update(MANUAL, TRANSCRIBED)
        line.append(sounded("wrong wo", RATE))
        lost = line.until("transcription.delta")[-1]
        line.send("input_audio_buffer.clear")
        line.append(np.concatenate([sounded("right", RATE), silence(0.2)]))
        line.send("input_audio_buffer.commit")
        done = line.until("transcription.completed")[-1]
        assert (done["transcript"], lost["delta"]) == ("right", "wrong") and done["item_id"] != lost[
            "item_id"
        ]


def test_a_turn_that_is_detected_is_heard_as_it_comes_and_answered(toys, tiny_llama, monkeypatch):
    """Silero takes no tone for speech, so here loudness decides, in a server within this process."""

    def loudness(samples):
        return (np.abs(samples.reshape(-1, microphone.FRAME)).max(1) > 0.1).astype(np.float32)

    monkeypatch.setattr(microphone, "VoiceActivity", lambda: loudness)
    sampling = {0: {"logit_bias": {token("k"): 100}, "max_tokens": 4}}
    parts = {"asr_model": str(toys / "recogniser"), "tts_model": str(toys / "voice")}
    config = EngineConfig(str(tiny_llama), device="cpu", default_sampling_params=sampling, **parts)
    with closing(WorkerClient(config)) as worker:
        worker.ready.result(120)
        with TestClient(build_app(Service(worker))).websocket_connect("/v1/realtime") as socket:

            def say(samples, until):
                socket.send_json({"type": "input_audio_buffer.append", "audio": encoded(pcm(samples))})
                events = [socket.receive_json()]
                while not events[-1]["type"].endswith((until, "error")):
                    events.append(socket.receive_json())
                return events

            socket.send_json({"type": "session.update", "session": TRANSCRIBED})
            begun = say(sounded("good mo", RATE), "transcription.delta")
            assert kinds(begun)[-1].endswith("speech_started") and begun[-1]["delta"] == "good"
            paused = say(np.concatenate([sounded("rning", RATE), silence(0.3)]), "transcription.delta")
            assert paused[-1]["delta"] == " morning" and not kinds(paused)
            ended = say(silence(0.5), "response.done")
    assert of(ended, "transcription.completed")[0]["transcript"] == "good morning"
    assert not of(ended, "transcription.delta") and played(ended) == said(ended) == "kkkk"


def test_a_transcript_has_its_words(server):
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    reply = server.upload(encode_audio(sounded("to you ", RATE), "wav"), **fields).json()
    assert reply["text"] == "to you"
    assert reply["words"] == [
        {"word": "to", "start": 0, "end": 0.2},
        {"word": "you", "start": 0.3, "end": 0.6},
    ]


def test_speech_has_a_language_a_manner_and_a_recording(server):
    def spoken(**fields):
        samples = read_wav(server.say("Hello", **fields))
        return read(samples, RATE), round(float(np.sqrt(2 * np.mean(samples**2))), 1)

    assert (spoken(), spoken(language="de"), spoken(voice="loud")) == (("Hello", 0.2), *[("Hello", 0.8)] * 2)
    assert spoken(instructions="Shout.")[0] == "HELLO"
    recording = encode_audio(sounded("~" * 12, RATE), "wav")
    assert spoken(ref_audio=url_part("audio", recording)["audio_url"]["url"])[0] == "~Hello"
    server.http.post("/v1/audio/voices", files={"audio_sample": recording}, data={"name": "mine"})
    assert spoken(voice="mine")[0] == "~Hello"
    streamed = {"input": "Hello", "instructions": "Sing.", "response_format": "pcm"}
    assert refusal(server.http.post("/v1/audio/speech", json=streamed))["param"] == "instructions"


def test_a_voice_is_served_alone_and_tts_voice_picks_its_default(toys):
    with Served(toys / "voice", tts_voice="loud") as served:
        assert served.model.info.voices == ("loud", "soft")
        assert read(served.one(SpeechRequest(text="**Hi**", voice="soft")).samples, 8000) == "Hi"
        assert "writes no answers" in served.all([chat("Hi")])[0].message
    with pytest.raises(LoadError, match="hoarse is not a voice of"):
        Served(toys / "voice", tts_voice="hoarse")


def test_each_choice_is_spoken_by_a_voice_on_another_worker(toys, tiny_llama):
    request = chat(
        "Hi", voice="soft", n=2, temperature=1, max_tokens=9, logit_bias={token(x): 100 for x in "ok"}
    )
    with Spread(tiny_llama, device="cpu", tts_model=str(toys / "voice"), devices={1: (1,)}) as spread:
        [reply] = spread.all([request])
    for choice in range(2):
        own = Reply(event for event in reply[1:] if event.choice == choice)
        assert read(own.samples, 8000) == own.text and isinstance(own[-1], Finished)


def test_a_model_that_only_draws_serves_the_image_routes_and_chat(toys):
    def colour(data):
        picture = Image.open(io.BytesIO(base64.b64decode(data.rpartition(",")[2])))
        return picture.size, picture.getpixel((0, 0))

    with start(toys / "painter", toys / "painter") as served:
        drawn = served.client.images.generate(prompt="A fox", size="16x8", n=2, extra_body={"shade": 7})
        assert [colour(each.b64_json) for each in drawn.data] == [((16, 8), (5, 0, 7))] * 2
        edited = served.client.images.edit(image=base64.b64decode(drawn.data[0].b64_json), prompt="Red")
        assert colour(edited.data[0].b64_json)[1] == (3, 1, 0)
        [part] = served.chat(shade=9, modalities=["image"]).json()["choices"][0]["message"]["content"]
        assert colour(part["image_url"]["url"])[1] == (5, 0, 9)
        assert refusal(served.chat(shade=256))["param"] == "shade"
        assert "writes no answers" in refusal(served.chat())["message"]
