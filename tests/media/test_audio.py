import tracemalloc

import numpy as np
import pytest
from PIL import Image

from antiphon.media import audio
from antiphon.media.audio import audio_from_array, decode_audio, decode_pcm16
from antiphon.media.encode import encode_audio
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from tests.media.inputs import amplitude, audio_file, picture_file, pitch, tone, video_file, wav


def assert_is_the_tone(samples, seconds=1.0, level=0.5):
    assert samples.dtype == np.float32
    assert len(samples) / 16_000 == pytest.approx(seconds, abs=0.08)
    assert pitch(samples) == pytest.approx(440, abs=2)
    assert amplitude(samples) == pytest.approx(level, rel=0.1)


@pytest.mark.parametrize(
    ("muxer", "codec", "options"),
    [
        *[("wav", f"pcm_{depth}", {}) for depth in ("u8", "s16le", "s24le", "s32le", "f32le", "f64le")],
        ("wav", "pcm_mulaw", {"rate": 8000}),
        ("wav", "pcm_s24le", {"layout": "5.1", "rate": 96_000}),
        ("wav", "pcm_s16le", {"live": True}),
        ("webm", "libopus", {"live": True, "layout": "stereo"}),
        ("ogg", "libopus", {}),
        ("ipod", "aac", {"rate": 44_100}),
        ("ipod", "alac", {}),
        ("flac", "flac", {"layout": "7.1"}),
        ("adts", "aac", {}),
        ("mp3", "libmp3lame", {"cover": True}),
        ("flac", "flac", {"rate": 11_025}),
        ("aiff", "pcm_s16be", {}),
        ("caf", "pcm_s16le", {}),
    ],
)
def test_every_format_gives_the_same_sound(muxer, codec, options):
    assert_is_the_tone(decode_audio(audio_file(muxer, codec, **options), 10).samples)


def test_the_sound_of_a_video_is_read():
    assert_is_the_tone(decode_audio(video_file(sound=tone()), 10).samples)


def test_16_bit_mono_at_16_khz_is_exact():
    pcm = np.arange(-32768, 32768).astype("<i2")
    file = encode_audio(pcm / np.float32(32768), "wav", 16_000)
    assert file[44:] == pcm.tobytes()
    np.testing.assert_array_equal(decode_audio(file, 10).samples, pcm / 32768)
    np.testing.assert_array_equal(decode_pcm16(pcm.tobytes() + b"\0", 16_000, 10).samples, pcm / 32768)


@pytest.mark.parametrize("size", [0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_streamed_wav_is_read_to_its_end(size):
    np.testing.assert_array_equal(decode_audio(wav([tone()], size=size), 1).samples, tone())


def test_stereo_is_the_mean():
    left, right = tone(), tone(hertz=700)
    np.testing.assert_array_equal(decode_audio(wav([left, right]), 10).samples, (left + right) / 2)


@pytest.mark.parametrize("count", [2, 3, 12, 80])
def test_sound_on_one_channel_is_heard(count):
    channels = np.zeros((count, 16_000))
    channels[-1] = tone()
    assert_is_the_tone(decode_audio(wav(channels), 10).samples, level=0.5 / count)


def test_opposite_channels_do_not_cancel():
    np.testing.assert_array_equal(decode_audio(wav([-0.9 * tone(), tone()]), 10).samples, tone())


def test_rate_and_layout_may_change_mid_stream():
    joined = audio_file("adts", "aac", 48_000, "stereo") + audio_file("adts", "aac", 32_000)
    samples = decode_audio(joined, 10).samples
    assert_is_the_tone(samples[:16_000])
    assert_is_the_tone(samples[-16_000:])


def test_values_that_are_not_numbers_become_silence():
    file = wav([[0.25, np.nan, np.inf, -np.inf, 3e38, 2.0]])
    assert decode_audio(file, 10).samples.tolist() == [0.25, 0, 0, 0, 0, 2]


@pytest.mark.parametrize(
    ("muxer", "codec"), [("wav", "pcm_s24le"), ("mp3", "libmp3lame"), ("flac", "flac"), ("webm", "libopus")]
)
def test_a_cut_off_file_gives_its_start(muxer, codec):
    file = audio_file(muxer, codec, seconds=4)
    assert 1.2 < decode_audio(file[: len(file) // 2], 3).seconds < 2.2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"Hello, this is not audio.\n", "is text"),
        (bytes(1000), "unknown format"),
        (picture_file(Image.new("RGB", (8, 8))), "is a picture"),
        (picture_file(Image.new("RGB", (8, 8)), "GIF"), "is a picture"),
        (video_file(), "no audio track"),
        (audio_file("wav", "pcm_s64le"), "not supported"),
        (wav([[]]), "no samples"),
        (wav([tone()], rate=1), "sample rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(data, cause):
    with pytest.raises(InvalidRequest, match=cause):
        decode_audio(data, 100_000)


@pytest.mark.parametrize(
    "script",
    ["ffconcat version 1.0\nfile a.wav\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n"],
)
def test_a_playlist_opens_no_other_file(script, tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(wav([tone()]))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidRequest, match="is text"):
        decode_audio(script.encode(), 10)


@pytest.mark.parametrize(("muxer", "codec"), [("flac", "flac"), ("webm", "libopus"), ("mp3", "libmp3lame")])
@pytest.mark.parametrize("live", [False, True])
def test_long_audio_is_refused_without_decoding(muxer, codec, live, monkeypatch):
    monkeypatch.delattr(audio, "decode_packet")
    with pytest.raises(LimitExceeded, match="limit of 2 seconds"):
        decode_audio(audio_file(muxer, codec, seconds=4, live=live), 2)


def test_audio_just_over_the_limit_is_refused():
    with pytest.raises(LimitExceeded, match="limit of 1 seconds"):
        decode_audio(wav([tone(1.01)]), 1)


def test_memory_stays_near_the_size_of_the_result():
    file = wav([tone(120, 48_000)] * 2, 48_000)
    tracemalloc.start()
    samples = decode_audio(file, 120).samples
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * samples.nbytes


@pytest.mark.parametrize(
    "reshape",
    [
        lambda x: x,
        lambda x: x.tolist(),
        lambda x: x.astype(np.float16),
        lambda x: x[:, None],
        lambda x: np.stack([x, x]),
        lambda x: np.stack([x, -x], axis=1),
        lambda x: (x * 2**15).astype(np.int16),
        lambda x: (x * 2**15).astype(np.int16).tolist(),
        lambda x: (x * 2**31).astype(np.int32),
        lambda x: (x * 128 + 128).astype(np.uint8),
    ],
)
def test_arrays_of_any_shape_and_type(reshape):
    assert_is_the_tone(audio_from_array(reshape(tone(2, 44_100)), 44_100, 10).samples, seconds=2)


@pytest.mark.parametrize("array", [[], np.zeros((0, 2)), np.zeros((2, 2, 2)), "text", [[1], [1, 2]]])
def test_bad_arrays_are_refused(array):
    with pytest.raises(InvalidRequest):
        audio_from_array(array, 16_000, 10)


@pytest.mark.parametrize(
    ("name", "seconds"), [("jfk.flac", 11.0), ("common-voice-651325.mp3", 2.4), ("big-buck-bunny.mp4", 5.3)]
)
def test_real_recordings(shared, name, seconds):
    sound = decode_audio((shared / "media" / name).read_bytes(), 60)
    assert sound.seconds == pytest.approx(seconds, abs=0.1)
    assert amplitude(sound.samples) > 0.001


def test_tags_that_are_not_utf8_do_no_harm():
    file = audio_file("wav", "pcm_s16le")
    tags = b"LIST" + (16).to_bytes(4, "little") + b"INFOINAM" + (4).to_bytes(4, "little") + b"Zo\xeb\0"
    at = file.index(b"data")
    assert_is_the_tone(decode_audio(file[:at] + tags + file[at:], 10).samples)
