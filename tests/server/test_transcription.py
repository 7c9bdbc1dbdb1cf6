import io
import re
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

from tests.media.inputs import wav
from tests.server.served import SENTENCE, checked, read_wav, refusal, words


def encoded(samples, muxer, codec):
    file = io.BytesIO()
    with av.open(file, "w", muxer) as container:
        stream = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@pytest.fixture(scope="module")
def long_recording(cascade, spoken):
    """45 seconds, with the sentence at the start and a password at 40 s."""
    samples = np.zeros(45 * 48_000, np.float32)
    secret = read_wav(cascade.say("The password is elephant.", sample_rate=48_000), 48_000)
    samples[: len(spoken)] = spoken
    samples[40 * 48_000 :][: len(secret)] = secret
    return wav([samples], 48_000)


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
def test_every_response_format(cascade, spoken, route):
    def ask(format):
        create = getattr(cascade.client.audio, route).create
        return create(model="whisper-1", file=wav([spoken], 48_000), response_format=format)

    assert checked(ask("json")).text == SENTENCE
    assert ask("text") == SENTENCE + "\n"
    verbose = checked(ask("verbose_json"))
    (segment,) = verbose.segments
    assert (verbose.text, verbose.language, segment.text.strip()) == (SENTENCE, "english", SENTENCE)
    assert verbose.duration == pytest.approx(len(spoken) / 48_000, abs=0.001)
    assert 0 <= segment.start < 0.5 and verbose.duration - 0.5 < segment.end <= verbose.duration
    cue = f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}"
    assert ask("vtt") == f"WEBVTT\n\n{cue}\n{SENTENCE}\n\n"
    assert ask("srt") == f"1\n{cue.replace('.', ',')}\n{SENTENCE}\n\n"


@pytest.mark.parametrize(
    ("muxer", "codec"), [("webm", "libopus"), ("ipod", "aac"), ("mp4", "aac"), ("mp3", "libmp3lame")]
)
def test_the_format_comes_from_the_bytes(cascade, spoken, muxer, codec):
    file = encoded(spoken, muxer, codec)
    assert cascade.hear(file, "a.wav", "audio/wav") == cascade.hear(file, "blob", None) == words(SENTENCE)


def test_speech_on_one_channel(cascade, spoken):
    assert cascade.hear(wav([0 * spoken, spoken], 48_000)) == words(SENTENCE)


def test_a_late_word_is_heard_at_its_time(cascade, long_recording):
    reply = cascade.client.audio.transcriptions.create(
        model="whisper-1",
        file=long_recording,
        response_format="verbose_json",
        timestamp_granularities=["segment"],
    )
    assert words(checked(reply).text) == words(f"{SENTENCE} The password is elephant")
    assert (int(reply.segments[-1].start), int(reply.segments[-1].end)) == (39, 41)  # Just around the speech


def test_a_streamed_transcript_joins_to_the_whole(cascade, long_recording):
    create = cascade.client.audio.transcriptions.create
    *deltas, done = map(checked, create(model="gpt-4o-transcribe", file=long_recording, stream=True))
    assert {delta.type for delta in deltas} == {
        "transcript.text.delta"
    } and done.type == "transcript.text.done"
    assert (
        "".join(delta.delta for delta in deltas)
        == done.text
        == create(model="whisper-1", file=long_recording).text
    )


def test_short_and_long_recordings_at_once(cascade, spoken, long_recording):
    files = [long_recording, wav([spoken], 48_000)] * 2
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(cascade.hear, files))
            == [words(f"{SENTENCE} The password is elephant"), words(SENTENCE)] * 2
        )


@pytest.mark.parametrize("loudness", [0, 0.3])
def test_silence_and_noise_have_no_words(cascade, loudness):
    file = wav([loudness * np.random.default_rng(0).standard_normal(32_000)])
    assert cascade.upload(file).json()["text"] == ""
    assert cascade.upload(file, response_format="verbose_json").json()["segments"] == []


def test_a_prompt_guides_spelling(cascade):
    file = cascade.say("I spoke to Catherine this morning.")
    for name in ("Kathryn", "Catherine"):
        assert name in cascade.upload(file, prompt=f"{name} is my friend. I like {name}.").json()["text"]


def test_language_and_temperature(cascade, spoken):
    def verbose(**fields):
        return cascade.upload(wav([spoken], 48_000), response_format="verbose_json", **fields).json()

    assert [verbose(language=name)["language"] for name in ("de", "en-US", "auto")] == [
        "german",
        "english",
        "english",
    ]
    assert verbose(to_language="en")["task"] == "translate"
    assert verbose(temperature=2, seed=1)["text"] == verbose(temperature=2, seed=1)["text"] != SENTENCE
    assert refusal(cascade.upload(wav([spoken], 48_000), language="elvish"))["param"] == "language"


def test_languages_narrow_the_detection(cascade, spoken):
    def heard(*languages):
        return cascade.client.audio.transcriptions.create(
            model="whisper-1", file=wav([spoken], 48_000), response_format="verbose_json", languages=languages
        ).language

    assert heard("de", "en-GB", "zu") == "english"
    assert heard("de", "nl") in ("german", "dutch")
    assert refusal(cascade.upload(wav([spoken], 48_000), languages="elvish"))["param"] == "languages"


def test_hints_are_taken(cascade):
    file = cascade.say("I spoke to Catherine this morning.")
    hints = {"keywords[]": ["Kathryn is my friend", "Kathryn"], "chunking_strategy[type]": "server_vad"}
    assert "Kathryn" in cascade.upload(file, **hints).json()["text"]


@pytest.mark.parametrize("name", ["model", "language", "languages[]", "seed", "prompt", "keywords[]"])
def test_lengths_are_checked_before_the_file_is_read(cascade, name):
    error = refusal(cascade.upload(b"No recording", **{name: "1" * 70_000}))
    assert (error["code"], error["param"]) == ("limit_exceeded", name.strip("[]"))


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "empty"), (b"Dear diary,\n", "text"), (wav([[]]), "no samples")]
)
def test_a_file_that_is_no_recording(cascade, data, cause):
    error = refusal(cascade.upload(data))
    assert error["param"] == "file" and re.search(cause, error["message"])


def test_a_real_recording(cascade, shared):
    said = """And so my fellow Americans, ask not what your country can do for you,
    ask what you can do for your country."""
    assert cascade.hear((shared / "media/jfk.flac").read_bytes()) == words(said)
