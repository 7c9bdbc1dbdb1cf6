"""A person on a Realtime line: the microphone runs at its natural pace, and answers are timed as played."""

import asyncio
import base64
import contextlib
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from websockets.asyncio.client import ClientConnection, connect

from benchmarks.harness.playback import first_sound
from benchmarks.inputs.audio import RATE, SPEECH_RATE, from_pcm16, to_pcm16

PACKET = RATE // 50
ROOM_NOISE = 3e-4  # So that no two recordings are alike, and no cache knows one.
PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Turn:
    wait: float  # From `speech_stopped` to the first audible sample
    closing_silence: float  # From the end of speech to `speech_stopped`
    longest_gap: float
    played_at: float  # When the answer will have been played
    input_tokens: int
    timings: dict[str, float]  # The server's own, in milliseconds from the end of speech


class Caller:
    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._unsent: deque[np.ndarray] = deque()

    async def send(self, kind: str, **fields: Any) -> None:
        await self._socket.send(json.dumps({"type": kind, **fields}))

    async def keep_sending(self) -> None:
        random, due = np.random.default_rng(), time.perf_counter()
        while True:
            due += PACKET / RATE
            await asyncio.sleep(due - time.perf_counter())
            packet = random.normal(0, ROOM_NOISE, PACKET) + (self._unsent.popleft() if self._unsent else 0)
            await self.send("input_audio_buffer.append", audio=base64.b64encode(to_pcm16(packet)).decode())

    async def ask(self, question: np.ndarray) -> Turn:
        self._unsent.extend(np.pad(question, (0, -len(question) % PACKET)).reshape(-1, PACKET))
        stopped, pieces = 0.0, []
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for message in self._socket:
                now, event = time.perf_counter(), json.loads(message)
                match event["type"]:
                    case "input_audio_buffer.speech_stopped":
                        stopped, pieces = now, []
                    case "response.output_audio.delta":
                        pieces.append((now, from_pcm16(base64.b64decode(event["delta"]))))
                    case "response.done" if event["response"]["status"] in ("completed", "incomplete"):
                        return _measured(stopped, pieces, event["response"])
                    case "error":
                        raise RuntimeError(f"The conversation failed: {event['error']}")
        raise RuntimeError("The server hung up.")


def _measured(stopped: float, pieces: list[tuple[float, np.ndarray]], response: dict[str, Any]) -> Turn:
    wait, clock, gap = first_sound(pieces, SPEECH_RATE) - stopped, pieces[0][0], 0.0
    for arrival, samples in pieces:
        gap = max(gap, arrival - clock)
        clock = max(clock, arrival) + len(samples) / SPEECH_RATE
    return Turn(
        wait,
        response["timings"]["turn_ended"] / 1000,
        gap,
        clock,
        response["usage"]["input_tokens"],
        response["timings"],
    )


@contextlib.asynccontextmanager
async def call(url: str, instructions: str, max_tokens: int) -> AsyncIterator[Caller]:
    async with connect(url.replace("http", "ws", 1) + "/v1/realtime", proxy=None) as socket:
        caller = Caller(socket)
        audio = {"input": {"format": {"type": "audio/pcm", "rate": RATE}}}
        settings = {"instructions": instructions, "temperature": 0, "max_output_tokens": max_tokens}
        await caller.send("session.update", session={"type": "realtime", "audio": audio, **settings})
        microphone = asyncio.create_task(caller.keep_sending())
        try:
            yield caller
        finally:
            microphone.cancel()
