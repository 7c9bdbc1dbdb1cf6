"""What ten times the usual input costs the default model, and what a refusal past each limit costs.

python -m benchmarks.load.growth

Time is both processes' processor time. It fails if a cost grows too fast, or a refusal is slow.
"""

import argparse
import io
import json
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import httpx
import numpy as np
import psutil
from PIL import Image

from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import PeakMemory, Server, resident_bytes, serve
from benchmarks.inputs.audio import RATE, add_media_argument, decode, to_wav
from benchmarks.load.soak.cases import CHAT, chat

TRANSCRIBE = "/v1/audio/transcriptions"
_REFUSAL_SECONDS, _MEMORY_CAP = 3, 512 * 2**20
Sending = tuple[str, dict[str, Any]]


def asking(text: str, media: tuple[str, bytes] | None = None) -> Sending:
    body = chat(text, 0, media, max_tokens=1, cache_salt=str(random.random()))
    return CHAT, {"content": json.dumps(body).encode()}


def hearing(file: bytes) -> Sending:
    return TRANSCRIBE, {"files": {"file": file}, "data": {"language": "en"}}


def video(frames: int, rate: int, width: int = 320, height: int = 240) -> tuple[str, bytes]:
    planes = np.resize(np.arange(251, dtype=np.uint8), (height * 3 // 2, width))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate, {"preset": "ultrafast"}, width=width, height=height)
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(planes, number, 1), "yuv420p")))
        container.mux(stream.encode(None))
    return "video", file.getvalue()


def silence(seconds: int) -> bytes:
    """A small file, however long."""
    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", 8000, layout="mono")
        for start in range(0, seconds, 60):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 60 * 8000), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 8000, start * 8000
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def inputs(media: Path) -> Iterator[tuple[str, str, Callable[[int], Sending], float]]:
    """Each with its usual size, its maker, and the most that ten times as much may cost."""
    speech = decode((media / "jfk.flac").read_bytes())
    yield "Recording", "30 s", lambda times: hearing(to_wav(np.resize(speech, 30 * RATE * times))), 15
    yield "Video", "10 s", lambda times: asking("What is this?", video(250 * times, 25)), 10
    # Attention is quadratic, and at 4,000 tokens it is a third of this model's arithmetic.
    yield "Prompt", "400 tokens", lambda times: asking("The cat sat on a mat. " * 57 * times), 20


def excesses() -> Iterator[tuple[str, Sending]]:
    Image.new("1", (20_000, 20_000)).save(picture := io.BytesIO(), "PNG")
    yield "A body of 1 GiB, its size undeclared", (CHAT, {"content": (bytes(2**20) for _ in range(1024))})
    yield "A prompt of 80,000 tokens", asking("a, " * 40_000)
    yield "A prompt of 100 million characters", asking("a" * 10**8)
    yield "20 million JSON values", (CHAT, {"content": b"[" + b"0," * 20_000_000 + b"0]"})
    yield "40,000 messages", (CHAT, {"json": {"messages": [{"role": "user", "content": "a"}] * 40_000}})
    yield "A picture of 400 million pixels", asking("Look.", ("image", picture.getvalue()))
    yield "A recording of 3 hours", hearing(silence(3 * 3600))
    yield "An hour of sound in a chat", asking("Listen.", ("audio", silence(3600)))
    yield "A video of 100 minutes", asking("Look.", video(6000, 1, 16, 16))
    yield "A video of 40,000 frames", asking("Look.", video(40_000, 100, 16, 16))
    yield "A video of 8192 × 4608 pixels", asking("Look.", video(1, 1, 8192, 4608))
    yield "160,000 characters to speak", ("/v1/audio/speech", {"json": {"input": "a " * 80_000}})


def measure(server: Server, sending: Sending) -> tuple[httpx.Response, float, int]:
    """The reply, the processor time, and how far memory rose."""
    root = psutil.Process(server.process.pid)
    members, before = [root, *root.children(recursive=True)], resident_bytes(server.process)
    began = sum(sum(each.cpu_times()[:2]) for each in members)
    with PeakMemory(server.process) as peak:
        reply = httpx.post(server.url + sending[0], timeout=3600, trust_env=False, **sending[1])
    return reply, sum(sum(each.cpu_times()[:2]) for each in members) - began, peak.bytes - before


def main() -> None:
    add_media_argument(parser := argparse.ArgumentParser(description=__doc__))
    flags, growth, refusals, problems = parser.parse_args(), [], [], []
    with serve("--disable-uvicorn-access-log") as server:
        for name, sending in excesses():
            reply, seconds, memory = measure(server, sending)
            refusals.append([name, reply.status_code, f"{seconds:.2f} s", f"{memory / 1e6:.0f} MB"])
            progress(str(refusals[-1]))
            if reply.status_code not in (400, 413) or seconds > _REFUSAL_SECONDS or memory > _MEMORY_CAP:
                problems.append(f"{name}: {reply.text[:200]}")
        for name, usual, make, most in inputs(flags.media):
            replies, seconds, memory = zip(*(measure(server, make(times)) for times in (1, 10)), strict=True)
            ratio = seconds[1] / seconds[0]
            costs = (
                *(f"{each:.1f} s" for each in seconds),
                f"{ratio:.1f}",
                *(f"{each / 1e6:.0f} MB" for each in memory),
            )
            growth.append([name, usual, *costs])
            progress(str(growth[-1]))
            if any(reply.is_error for reply in replies) or ratio > most or memory[1] > _MEMORY_CAP:
                problems.append(f"{name}: {replies[1].text[:200]}")
    print_machine("torch", "av")
    print_table(["input", "usual", "time", "at ten times", "ratio", "memory added", "at ten times"], growth)
    print_table(["past a limit", "status", "time", "memory added"], refusals)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
