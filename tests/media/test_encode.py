import io
import wave

import av
import numpy as np
import pytest

from antiphon.media.audio import decode_audio
from antiphon.media.convert import Converter
from antiphon.media.encode import StreamEncoder, encode_audio
from antiphon.protocol.errors import InvalidRequest
from tests.media.inputs import amplitude, pitch, tone

CONTAINERS = ["wav", "flac", "mp3", "opus", "aac"]


def pieces(samples):
    return np.split(samples, [0, 1, 7, 1000, 1000, 5555, 12_345])


def stream(samples, format, rate=24_000):
    encoder = StreamEncoder(format, rate)
    return [*map(encoder.write, pieces(samples)), encoder.close()]


def convert(chunks, **options):
    converter = Converter(**options)
    return np.concatenate([*(converter.write(chunk, 22_050) for chunk in chunks), converter.close()])


@pytest.mark.parametrize("format", CONTAINERS)
@pytest.mark.parametrize("rate", [8000, 24_000, 30_001, 44_100])
def test_streamed_and_whole_files_play(format, rate):
    for file in b"".join(stream(tone(1, rate), format, rate)), encode_audio(tone(1, rate), format, rate):
        samples = decode_audio(file, 10).samples
        assert 16_000 <= len(samples) < 20_000
        assert pitch(samples) == pytest.approx(440, abs=2)
        assert amplitude(samples[4000:12_000]) == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("format", CONTAINERS)
def test_most_of_a_stream_is_sent_before_it_closes(format):
    *early, last = stream(tone(1, 24_000), format)
    assert len(b"".join(early)) > 2 * len(last)


@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "opus"])
def test_a_whole_file_states_its_duration(format):
    with av.open(io.BytesIO(encode_audio(tone(2, 24_000), format))) as container:
        assert container.duration / av.time_base == pytest.approx(2, abs=0.06)


def test_pcm_is_the_same_in_every_form():
    samples = tone(1, 24_000)
    pcm = encode_audio(samples, "pcm")
    assert b"".join(stream(samples, "pcm16")) == pcm
    with wave.open(io.BytesIO(encode_audio(samples, "wav"))) as whole:
        assert (whole.getnframes(), whole.getframerate(), whole.readframes(10**6)) == (24_000, 24_000, pcm)
    with wave.open(io.BytesIO(b"".join(stream(samples, "wav")))) as streamed:
        assert streamed.readframes(streamed.getnframes()) == pcm


def test_loud_samples_clip_instead_of_wrapping():
    pcm = encode_audio(np.array([2, 1, -2, np.nan], np.float32), "pcm")
    assert np.frombuffer(pcm, "<i2").tolist() == [32767, 32767, -32768, 0]


@pytest.mark.parametrize("format", CONTAINERS)
def test_no_samples_still_make_a_file(format):
    with av.open(io.BytesIO(StreamEncoder(format).close())) as container:
        assert not any(frame.to_ndarray().any() for frame in container.decode(audio=0))


def test_bad_settings_are_refused():
    with pytest.raises(InvalidRequest, match="'wma'"):
        StreamEncoder("wma")
    with pytest.raises(InvalidRequest, match="48000"):
        encode_audio(tone(), "mp3", 96_000)
    with pytest.raises(InvalidRequest, match="speed"):
        Converter(speed=5)


@pytest.mark.parametrize("speed", [0.25, 0.7, 1, 1.5, 4])
@pytest.mark.parametrize("rate", [8000, 24_000])
def test_conversion_keeps_pitch_however_the_input_is_cut(speed, rate):
    source = tone(3, 22_050)
    whole = convert([source], rate=rate, speed=speed)
    np.testing.assert_allclose(convert(pieces(source), rate=rate, speed=speed), whole, atol=1e-6)
    assert len(whole) / rate == pytest.approx(3 / speed, rel=0.04)
    assert pitch(whole, rate) == pytest.approx(440, abs=3)
    steepest_slope = 0.5 * 2 * np.pi * 440 / rate
    assert np.abs(np.diff(whole[: -rate // 10])).max() < 1.2 * steepest_slope


def test_nothing_to_change_is_passed_through():
    np.testing.assert_array_equal(Converter(16_000).write(tone(), 16_000), tone())
    assert len(Converter().close()) == 0


def test_the_source_rate_may_change():
    converter = Converter()
    parts = [converter.write(tone(1, rate), rate) for rate in (16_000, 24_000, 22_050)]
    assert len(np.concatenate([*parts, converter.close()])) == 72_000
