"""A WebRTC client that checks every event it receives against the SDK's types."""

import asyncio
import contextlib
import json
from fractions import Fraction

import numpy as np
from aiortc import AudioStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError
from av import AudioFrame

from tests.realtime.line import GA, RATE, pcm, signed

CALLS = "/v1/realtime/calls"
_FRAME = RATE // 50


class Microphone(AudioStreamTrack):
    """Silence, except for what it is given to say."""

    def __init__(self):
        super().__init__()
        self.unsaid, self._sent = b"", 0

    async def recv(self):
        await super().recv()  # It keeps the pace.
        data, self.unsaid = self.unsaid[: 2 * _FRAME].ljust(2 * _FRAME, b"\0"), self.unsaid[2 * _FRAME :]
        frame = AudioFrame.from_ndarray(np.frombuffer(data, "<i2")[None], layout="mono")
        frame.sample_rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), self._sent
        self._sent += _FRAME
        return frame


class Caller:
    def __init__(self, direction):
        self.peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self.microphone, self.frames, self.ended = Microphone(), [], asyncio.Event()
        self.peer.addTransceiver(self.microphone, direction)
        self.peer.on("track", self._record)
        self.channel, self._events = self.peer.createDataChannel("oai-events"), asyncio.Queue()
        self.channel.on("message", self._events.put_nowait)
        self.channel.on("close", self.ended.set)

    async def _record(self, track):
        with contextlib.suppress(MediaStreamError):
            while frame := await track.recv():
                self.frames.append(frame.to_ndarray()[0, ::2] / 32768)

    async def offer(self):
        await self.peer.setLocalDescription(await self.peer.createOffer())
        return self.peer.localDescription.sdp

    async def accept(self, reply):
        """Returns the session."""
        assert (reply.status_code, reply.headers["content-type"]) == (201, "application/sdp"), reply.text
        self.id = reply.headers["location"].removeprefix(f"{CALLS}/")
        await self.peer.setRemoteDescription(RTCSessionDescription(reply.text, "answer"))
        [created] = await self.until("session.created")
        return created["session"]

    async def dial(self, served, key=None, **session):
        form = {"sdp": (None, await self.offer()), "session": (None, json.dumps(session))}
        return await self.accept(served.http.post(CALLS, files=form, headers=signed(key)))

    def say(self, samples):
        self.microphone.unsaid += pcm(samples)

    def send(self, kind, /, **fields):
        self.channel.send(json.dumps({"type": kind, **fields}))

    def ask(self, text):
        content = [{"type": "input_text", "text": text}]
        self.send("conversation.item.create", item={"type": "message", "role": "user", "content": content})
        self.send("response.create")

    async def until(self, kind):
        """The events up to one whose type ends so. An error that was not asked for fails the test."""
        events = []
        while not events or not events[-1]["type"].endswith(kind):
            assert not events or events[-1]["type"] != "error", events[-1]
            events.append(json.loads(await self._events.get()))
            GA.validate_python(events[-1], strict=True)
            print(events[-1])  # Shown if the test fails
        return events

    async def record(self, seconds):
        """The next sound to arrive, at 48 kHz."""
        start = len(self.frames)
        while len(self.frames) < start + 50 * seconds:
            await asyncio.sleep(0.02)
        return np.concatenate(self.frames[start:])


def call(script, direction="sendrecv"):
    async def run():
        caller = Caller(direction)
        try:
            return await asyncio.wait_for(script(caller), 120)  # The limit is only so that a failure ends.
        finally:
            await caller.peer.close()

    return asyncio.run(run())
