"""Each runs one example, with the caller in place of its sound card, its room or its phone."""

import asyncio
import base64
import json
import sys
import threading
import time
from contextlib import AsyncExitStack, nullcontext
from types import SimpleNamespace

from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from tests.frameworks.caller import RATE

PIECE = 2 * RATE // 50  # Bytes in 20 ms


async def pipecat(caller):
    def stream(rate, stream_callback=None, **_):
        assert rate == RATE
        stopped = threading.Event()

        def record():
            while stream_callback and (sound := caller.read(PIECE)) and not stopped.is_set():
                stream_callback(sound, PIECE // 2, None, 0)

        start = threading.Thread(target=record, daemon=True).start
        return SimpleNamespace(
            start_stream=start, stop_stream=stopped.set, close=stopped.set, write=caller.write
        )

    card = SimpleNamespace(open=stream, get_format_from_width=int)
    sys.modules["pyaudio"] = SimpleNamespace(PyAudio=lambda: card, paContinue=0)
    from examples.agents import with_pipecat

    await with_pipecat.main()


async def agents_sdk(caller):
    def stream(rate, **_):
        assert rate == RATE
        return nullcontext(
            SimpleNamespace(read=lambda count: (caller.read(2 * count), False), write=caller.write)
        )

    sys.modules["sounddevice"] = SimpleNamespace(RawInputStream=stream, RawOutputStream=stream)
    from examples.agents import with_agents_sdk

    await with_agents_sdk.main()


async def livekit(caller):
    from livekit import rtc
    from livekit.agents.utils import http_context
    from livekit.agents.voice import io

    from examples.agents import with_livekit

    class Microphone(io.AudioInput):
        async def __anext__(self):
            return rtc.AudioFrame(await asyncio.to_thread(caller.read, PIECE), RATE, 1, PIECE // 2)

    class Speaker(io.AudioOutput):
        unplayed, played, is_open, is_flushed = b"", 0, False, False

        async def capture_frame(self, frame):
            await super().capture_frame(frame)
            if not self.is_open:
                self.played, self.is_open, self.is_flushed = 0, True, False
                self.on_playback_started(created_at=time.time())
            self.unplayed += bytes(frame.data)

        def flush(self):
            super().flush()
            self.is_flushed = True

        def clear_buffer(self, interrupted=True):
            if self.is_open:
                self.unplayed, self.is_open = b"", False
                self.on_playback_finished(playback_position=self.played / 2 / RATE, interrupted=interrupted)

        async def play(self):
            while True:
                sound, self.unplayed = self.unplayed[:PIECE], self.unplayed[PIECE:]
                self.played += len(sound)
                if not sound and self.is_flushed:
                    self.clear_buffer(interrupted=False)
                await (asyncio.to_thread(caller.write, sound) if sound else asyncio.sleep(0.02))

    async with http_context.open(), with_livekit.new_session() as session:
        speaker = Speaker(
            label="caller", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE
        )
        session.input.audio, session.output.audio = Microphone(label="caller"), speaker
        await session.start(with_livekit.Assistant(), record=False)
        await speaker.play()


async def phone_line(caller):
    """Sends and takes the messages of Twilio's Media Streams."""
    import av

    from examples.agents import phone_line

    encoder, decoder = av.CodecContext.create("pcm_mulaw", "w"), av.CodecContext.create("pcm_mulaw", "r")
    for codec in encoder, decoder:
        codec.sample_rate, codec.layout, codec.format = 8000, "mono", "s16"
    widener, unplayed = av.AudioResampler("s16", "mono", RATE), asyncio.Queue()

    async def send(event, **fields):
        await phone.send(json.dumps({"event": event, "streamSid": "MZ1", **fields}))

    async def speak():
        await send("start")
        while True:
            frame = av.AudioFrame("s16", "mono", PIECE // 2)
            frame.sample_rate = RATE
            frame.planes[0].update(await asyncio.to_thread(caller.read, PIECE))
            for packet in encoder.encode(frame):
                await send("media", media={"payload": base64.b64encode(bytes(packet)).decode()})

    async def play():
        while message := await unplayed.get():
            if "mark" in message:
                await send("mark", mark=message["mark"])
            elif "media" in message:
                [narrow] = decoder.decode(av.Packet(base64.b64decode(message["media"]["payload"])))
                for frame in widener.resample(narrow):
                    await asyncio.to_thread(caller.write, frame.to_ndarray().tobytes())

    async with (
        serve(phone_line.pick_up, "127.0.0.1", 0) as bridge,
        AsyncExitStack() as stack,
        asyncio.TaskGroup() as tasks,
    ):
        phone = await connect(f"ws://127.0.0.1:{bridge.sockets[0].getsockname()[1]}", proxy=None)
        stack.push_async_callback(phone.close)  # It hangs up normally, however the check ends.
        tasks.create_task(speak())
        tasks.create_task(play())
        async for text in phone:
            message = json.loads(text)
            assert message["streamSid"] == "MZ1"
            waiting = [unplayed.get_nowait() for _ in range(unplayed.qsize() * (message["event"] == "clear"))]
            for each in [
                *(each for each in waiting if "mark" in each),
                message,
            ]:  # Cleared marks come back too.
                unplayed.put_nowait(each)
