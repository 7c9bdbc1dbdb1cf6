"""What takes MiniCPM-o long: every window in every scenario, the bounds on continuing, and a crash."""

import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.realtime.line import TEXT, encoded, of, pcm, sound
from tests.realtime.test_duplex import (  # noqa: F401
    RATE,
    WINDOWS,
    Duplex,
    cases,
    chat_body,
    save_voice,
    served,
    server,
    speech_of,
    voices_dir,
)
from tests.server.served import start

# ruff: noqa: F811
pytestmark = pytest.mark.slow
SHORT = {
    "basic_window_high_tokens": 100,
    "basic_window_low_tokens": 90,
    "context_max_units": 1,
    "context_previous_max_tokens": 4,
}
CRASHING = """
import os, signal
flush = os.fsync
def die_halfway(descriptor):
    if os.path.exists({flag!r}):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    flush(descriptor)
os.fsync = die_halfway
"""


def one_by_one(line, seconds, frames=()):
    """Each second is sent once the last was answered, so the server's clock supplies none."""
    for second in seconds:
        line.send("input_audio_buffer.append", audio=encoded(pcm(second)), video_frames=list(frames))
        line.units(1)


def a_short_window(line, cases):
    one_by_one(line, cases.stream[[1, 26, 0, 2, 3, 4, 5, 6]])  # This model answers the first two.


def a_burst(line, cases):
    line.append(cases.stream[:16].ravel(), size=2 * 16 * RATE)
    line.units(16)


def camera_frames(line, cases):
    frames = [encoded((cases.folder / f"media/frame_{index}.png").read_bytes()) for index in range(2)]
    one_by_one(line, cases.stream[:4], frames[:1])
    one_by_one(line, cases.stream[4:8], frames)


def two_minutes(line, cases):
    one_by_one(line, (cases.stream[second % len(cases.stream)] for second in range(120)))
    assert len(of(line.seen, "response.done")) > 2


def a_buffered_flush(line, cases):
    """Under a second, so nothing happens until the commit."""
    line.append(cases.stream[26, : RATE * 9 // 10])
    assert not of(line.settle(), "response.created")


@pytest.mark.parametrize("mode", WINDOWS)
@pytest.mark.parametrize("scenario", [a_short_window, a_burst, camera_frames, two_minutes, a_buffered_flush])
def test_it_ends_with_audio_and_a_clean_close(served, cases, mode, scenario):
    window = WINDOWS[mode] | (SHORT if scenario is a_short_window else {})
    with Duplex(served, extra_body=window) as line:
        scenario(line, cases)
        line.send("input_audio_buffer.commit")
        line.until("input_audio_buffer.committed")
        while len(of(line.seen, "response.done")) < max(1, len(of(line.seen, "response.created"))):
            line.until("response.done")
        line.hang_up()
    assert not of(line.seen, "error") and np.frombuffer(sound(line.seen), "<i2").any()
    assert {each["response"]["status"] for each in of(line.seen, "response.done")} == {"completed"}


def test_continuations_are_bounded(served, cases):
    """With one token a unit, this model never ends its turn. The two wait side by side."""

    def fall_silent(auto_response, most):
        with Duplex(served, max_output_tokens=2, extra_body={"auto_response": auto_response}, **TEXT) as line:
            line.append(cases.stream[26])
            line.send("input_audio_buffer.commit")
            if not auto_response:
                line.append(cases.stream[1])
                line.send("input_audio_buffer.clear")
                line.send("response.create")
            assert line.units(1 + most) == [""] * most + [None]
            assert line.seen[-1]["response"]["metadata"] == {
                "reason": "continuation_limit",
                "model_listen": False,
            }
            response_id, response = line.seen[-1]["response_id"], line.until("response.done")[-1]["response"]
            assert (response["id"], response["status"]) == (response_id, "incomplete")
            line.append(np.zeros(RATE))
            assert not auto_response or line.units(1) == [None]
            line.hang_up()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fall_silent, (True, False), (64, 8)))


def test_a_voice_survives_a_crash_while_it_is_replaced(cases, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(CRASHING.format(flag=str(tmp_path / "crash")))
    flags = cases.tiny, "--dtype", "float32", "--voices-dir", tmp_path / "voices"
    body = chat_body(cases, cases.chat["text_speech"]) | {"voice": "Ada"}
    with monkeypatch.context() as patched:
        patched.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        with start(tmp_path, *flags) as first:
            save_voice(first, cases.folder / "media/request.wav", "Ada").raise_for_status()
            before = speech_of(first.chat(**body))
            (tmp_path / "crash").touch()
            with pytest.raises(httpx.TransportError):
                save_voice(first, cases.tiny / "assets/HT_ref_audio.wav", "Ada")
    assert sorted(path.suffix for path in (tmp_path / "voices").iterdir()) == [".voice", ".voice-part"]
    with start(tmp_path, *flags) as second:
        assert second.http.get("/v1/audio/voices").json()["voices"] == ["default", "Ada"]
        assert np.array_equal(speech_of(second.chat(**body)), before)
        assert not np.array_equal(speech_of(second.chat(**body | {"voice": "default"})), before)
