import asyncio
import base64
import tracemalloc
import wave
from types import SimpleNamespace

import numpy as np
import pytest

from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.events import AudioDelta, Finished
from antiphon.protocol.info import ModelInfo
from antiphon.server.routes.speech import SpeechOptions
from antiphon.server.routes.voices import _VoiceForm
from antiphon.server.service import Service
from tests.server.served import SENTENCE, events, read_wav, refusal, words

TWO_SENTENCES = f"Good morning, my friend. {SENTENCE}"


@pytest.mark.parametrize(
    ("format", "media_type"),
    [("mp3", "mpeg"), ("opus", "ogg"), ("aac", "aac"), ("flac", "flac"), ("wav", "wav")],
)
@pytest.mark.parametrize("streaming", [{}, {"stream_format": "audio"}])
def test_every_format_is_heard_again(cascade, format, media_type, streaming):
    reply = cascade.client.audio.speech.create(
        model="tts-1",
        voice="alloy",
        input=SENTENCE,
        response_format=format,
        extra_body={"seed": 0},
        **streaming,
    )
    assert reply.response.headers["content-type"] == f"audio/{media_type}"
    assert cascade.hear(reply.content) == words(SENTENCE)


def test_streamed_speech_equals_whole_speech(cascade):
    whole, streamed = cascade.say(TWO_SENTENCES), cascade.say(TWO_SENTENCES, stream_format="audio")
    assert streamed[44:] == whole[44:] == cascade.say(TWO_SENTENCES, "pcm")
    assert streamed[4:8] == streamed[40:44] == b"\xff" * 4
    body = {"input": TWO_SENTENCES, "seed": 0, "response_format": "wav", "stream": True}
    *deltas, done = events(cascade.http.post("/v1/audio/speech", json=body))
    assert ({delta["type"] for delta in deltas}, done["type"]) == (
        {"speech.audio.delta"},
        "speech.audio.done",
    )
    assert base64.b64decode("".join(delta["audio"] for delta in deltas), validate=True) == streamed


def test_clauses_meet_without_a_jump(cascade):
    first, both = (read_wav(cascade.say(text)) for text in (SENTENCE, f"{SENTENCE} {SENTENCE}"))
    assert len(both) == pytest.approx(2 * len(first), abs=2)
    assert np.abs(np.diff(both[len(first) - 3 : len(first) + 3])).max() < 0.01


def test_speed_and_rate(cascade):
    usual = len(read_wav(cascade.say(SENTENCE)))
    for speed in (0.25, 2):
        assert len(read_wav(cascade.say(SENTENCE, speed=speed))) == pytest.approx(usual / speed, rel=0.03)
    assert len(read_wav(cascade.say(SENTENCE, sample_rate=8000), 8000)) == pytest.approx(usual / 3, abs=2)


def test_only_words_are_spoken(cascade):
    text = "# Shopping list\n\n- **Green** apples 😀\n- Fresh [orange juice](https://example.com/drinks)"
    assert cascade.hear(cascade.say(text)) == words("Shopping list green apples fresh orange juice")


def test_voices(cascade):
    listed = cascade.http.get("/v1/audio/voices").json()
    assert (listed["voices"][0], listed["uploaded_voices"]) == ("en_US-ljspeech-medium", [])
    assert "en_US-john-medium" in listed["voices"]
    default, john = cascade.say(SENTENCE), cascade.say(SENTENCE, speaker="en_us-john-medium")
    cascade.new_output()  # A first download may show its progress.
    assert (
        default == cascade.say(SENTENCE, voice="shimmer") == cascade.say(SENTENCE, voice=listed["voices"][0])
    )
    assert john != default and cascade.hear(john) == words(SENTENCE)


def test_language_picks_a_voice_unless_one_is_named():
    by_language = {"en": "amy", "pt": "faber", "pt-pt": "rui", "portuguese": "faber"}
    info = ModelInfo(
        "m", 0, False, None, ("amy", "faber", "rui"), reads_aloud=True, voices_by_language=by_language
    )
    service = Service(SimpleNamespace(info=info))

    def chosen(**fields):
        return SpeechOptions.read(fields).known_voice(service)

    languages = "Portuguese", "pt", "pt-AO", "pt_PT", "auto"
    assert [chosen(language=each) for each in languages] == ["faber", "faber", "faber", "rui", "amy"]
    assert (chosen(language="pt", voice="alloy"), chosen(language="pt", voice="Amy")) == ("faber", "amy")


def test_instructions_are_a_hint(cascade):
    assert cascade.say(SENTENCE, instructions="Whisper it.") == cascade.say(SENTENCE)


def recorded(seconds, reason="stop", **options):
    async def spoken():
        for _ in range(seconds):
            yield AudioDelta(0, np.full(24_000, 0.1, np.float32), 24_000)
        yield Finished(0, reason)

    return asyncio.run(SpeechOptions(**options).recorded(spoken()))


def test_a_long_file_is_not_held_in_memory():
    tracemalloc.start()
    try:
        with recorded(150, speed=0.25, sample_rate=48_000) as file:
            peak = tracemalloc.get_traced_memory()[1]
            with wave.open(file, "rb") as header:
                size = 2 * header.getnframes()
            assert file.seek(0, 2) == 44 + size
    finally:
        tracemalloc.stop()
    assert size == pytest.approx(150 * 4 * 96_000, rel=0.01) and peak < size / 3


def test_a_file_of_speech_that_was_cut_is_an_error():
    with pytest.raises(AntiphonError, match="stopped before the end"):
        recorded(1, "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"input": ""},
        {"input": " \n"},
        {"language": "Klingon"},
        {"voice": "nobody"},
        {"speaker": "nobody"},
        {"speed": 5},
    ],
)
def test_refusals_name_the_field(cascade, fields):
    (name,) = fields
    error = refusal(cascade.http.post("/v1/audio/speech", json={"input": "Hi"} | fields))
    assert error["param"] == name and f"`{name}`" in error["message"]


def test_names_of_saved_voices():
    for name in "Ada L", "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627", "\u5c71\u7530\u3000\u82b1":
        assert _VoiceForm.read({"name": name, "audio_sample": b""}).name == name
    for name in "", "Ada ", "A\nda", "\u200d":
        with pytest.raises(InvalidRequest, match="must be printable"):
            _VoiceForm.read({"name": name, "audio_sample": b""})
