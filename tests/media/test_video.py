from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from antiphon.media import video
from antiphon.media.video import decode_video, video_from_frames
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import Limits
from tests.media.inputs import audio_file, picture_file, pitch, tone, video_file

LIMITS = Limits()


def decode(data, limits=LIMITS, **options):
    return decode_video(
        data, limits, **{"fps": 2, "max_frames": 64, "max_side": 512, "with_sound": True} | options
    )


def numbers(clip):
    return [round(frame[20:30, 20:30].mean() / 6) for frame in clip.frames]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"options": {"g": "6"}},
        {"options": {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
        {"codec": "libx265", "options": {"x265-params": "keyint=8:log-level=none"}},
        {"muxer": "webm", "codec": "libvpx", "live": True},
        {"muxer": "webm", "codec": "libvpx-vp9", "options": {"g": "7"}},
        {"muxer": "matroska", "codec": "ffv1", "live": True},
        {"muxer": "matroska", "stamps": range(9000, 9040)},
        {"muxer": "mpegts", "stamps": range(500, 540), "options": {"g": "6"}},
        {"muxer": "avi", "codec": "mpeg4", "options": {"qmax": "2", "bf": "2"}},
        {"muxer": "h264", "options": {"bf": "0"}},
    ],
    ids=str,
)
def test_frames_are_spread_evenly(options):
    clip = decode(video_file(**options))
    assert clip.seconds == pytest.approx(4, abs=0.01)
    assert numbers(clip) == [2, 7, 12, 17, 22, 27, 32, 37]
    assert clip.frames[0].shape == (48, 64, 3)
    assert clip.sound is None


def test_a_gif_keeps_what_earlier_frames_drew():
    frames = [Image.new("L", (64, 48), 200) for _ in range(40)]
    for number, frame in enumerate(frames):
        frame.paste(6 * number, (20, 20, 30, 30))
    clip = decode(picture_file(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=100))
    assert numbers(clip) == [2, 7, 12, 17, 22, 27, 32, 37]
    assert {frame[0, 0, 0] for frame in clip.frames} == {200}


def test_the_frame_count_has_bounds():
    assert numbers(decode(video_file(), max_frames=3)) == [6, 20, 33]
    assert numbers(decode(video_file(stamps=[0]))) == [0]
    assert numbers(decode(video_file(stamps=range(3)), fps=100)) == [0, 1, 2]


def test_a_variable_frame_rate_is_sampled_by_time():
    clip = decode(video_file("matroska", stamps=[*range(10), 20, 39]))
    assert numbers(clip) == [2, 7, 9, 9, 10, 10, 10, 10]


def test_frames_far_from_the_samples_are_not_decoded(monkeypatch):
    decoded, decode_packet = [], video.decode_packet
    monkeypatch.setattr(video, "decode_packet", lambda *args: decoded.append(args[1]) or decode_packet(*args))
    assert numbers(decode(video_file(codec="mpeg4", options={"g": "5", "qmax": "2"}), max_frames=3)) == [
        6,
        20,
        33,
    ]
    assert sum(packet is not None for packet in decoded) <= 15


@pytest.mark.parametrize(
    ("rotation", "shape", "corner"),
    [(90, (64, 48), (-1, 0)), (-90, (64, 48), (0, -1)), (180, (48, 64), (-1, -1))],
)
def test_a_phone_video_is_turned_upright(rotation, shape, corner):
    for frame in decode(video_file(stamps=range(10), rotation=rotation)).frames:
        assert frame.shape[:2] == shape
        assert frame[corner].min() > 240


def test_pixels_are_made_square_and_frames_small():
    assert decode(video_file(pixel_shape=Fraction(2)), max_side=32).frames[0].shape == (12, 32, 3)


def test_sound_comes_only_when_asked_for():
    file = video_file(sound=tone(4))
    assert pitch(decode(file).sound.samples) == pytest.approx(440, abs=1)
    assert decode(file, with_sound=False).sound is None


def test_a_cut_off_file_gives_its_start():
    file = video_file("matroska", "ffv1")
    clip = decode(file[: len(file) // 2])
    assert 1 < clip.seconds < 2.5
    assert numbers(clip) == sorted(set(numbers(clip)))


@pytest.mark.parametrize(
    ("limits", "named"),
    [
        (Limits(max_video_seconds=3), "3 seconds"),
        (Limits(max_video_frames=39), "39 frames"),
        (Limits(max_video_pixels=3000), "3,000 pixels"),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"muxer": "webm", "codec": "libvpx", "live": True}, {"muxer": "mpegts"}]
)
def test_limits_are_checked_without_decoding(limits, named, options, monkeypatch):
    monkeypatch.delattr(video, "decode_packet")
    with pytest.raises(LimitExceeded, match=named):
        decode(video_file(**options), limits)


def test_a_video_at_the_limits_is_accepted():
    limits = Limits(max_video_seconds=4, max_video_frames=40, max_video_pixels=64 * 48)
    assert len(decode(video_file(sound=tone(4)), limits).frames) == 8


def test_bad_input_names_its_cause():
    with pytest.raises(InvalidRequest, match="only audio"):
        decode(audio_file("mp3", "libmp3lame", cover=True))
    with pytest.raises(InvalidRequest, match="is text"):
        decode(b"not a video")


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x / 255, lambda x: [*map(Image.fromarray, x)]])
def test_bare_frames(convert):
    frames = np.stack([np.full((80, 120, 3), 6 * number, np.uint8) for number in range(10)])
    clip = video_from_frames(convert(frames), LIMITS, max_frames=5, max_side=60)
    assert (numbers(clip), clip.frames[0].shape, clip.seconds) == ([1, 3, 5, 7, 9], (40, 60, 3), 5)


@pytest.mark.parametrize("frames", [[], np.zeros((8, 8, 3)), [np.zeros((8, 8, 3)), np.zeros((9, 8, 3))]])
def test_bad_bare_frames_are_refused(frames):
    with pytest.raises(InvalidRequest, match="frame"):
        video_from_frames(frames, LIMITS, max_frames=5, max_side=60)


def test_a_real_clip(shared):
    clip = decode((shared / "media/big-buck-bunny.mp4").read_bytes())
    assert clip.seconds == pytest.approx(5.3, abs=0.1)
    assert clip.sound.seconds == pytest.approx(5.3, abs=0.1)
    assert len({frame.tobytes() for frame in clip.frames}) == 11
