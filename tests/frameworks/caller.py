"""A person who asks for the weather, interrupts a story, and asks one more thing."""

import asyncio
import io
import json
import logging
import re
import threading
import time
import wave
from difflib import SequenceMatcher

import openai
from websockets.asyncio.client import connect

_logger = logging.getLogger(__name__)
RATE = 24_000
LINES = (
    "Tell me the weather in Paris?",
    "Tell me a long story about a cat.",
    "Stop. What is the capital of Italy?",
)


class Clock:
    """Makes a device take as long as its sound lasts."""

    def __init__(self):
        self._due = 0

    def wait(self, size):
        self._due = max(self._due, time.monotonic() - 0.1) + size / 2 / RATE
        time.sleep(max(0, self._due - time.monotonic()))


def words(text):
    return re.findall(r"\w+", text.lower())


def _trace(direction, event):
    if not event["type"].endswith(("append", "delta")):
        _logger.debug("%s %s %s", direction, event["type"], json.dumps(event)[:600])


class Caller:
    """Has a microphone and a speaker for 16-bit PCM, and sees the events that pass through its `relay`."""

    def __init__(self, url):
        self._url, self._client = url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        voice = {"model": "tts-1", "voice": "alloy", "response_format": "pcm", "extra_body": {"seed": 0}}
        self._recordings = [self._client.audio.speech.create(input=line, **voice).content for line in LINES]
        self._unsaid, self._lock, self._clocks = bytearray(), threading.Lock(), (Clock(), Clock())
        self._played, self._played_at, self._events = bytearray(), 0, []
        self._is_checking = False  # Items that are retrieved now are for the check, not for the framework.

    def read(self, size):
        self._clocks[0].wait(size)
        with self._lock:
            sound = bytes(self._unsaid[:size])
            del self._unsaid[:size]
        return sound.ljust(size, b"\0")

    def write(self, sound):
        self._played += sound
        self._played_at = time.monotonic()
        self._clocks[1].wait(len(sound))

    async def relay(self, framework):
        async with connect(self._url.replace("http", "ws", 1) + framework.request.path, proxy=None) as server:
            self._server = server

            async def upward():
                async for message in framework:
                    _trace(">", json.loads(message))
                    await server.send(message)

            async def downward():
                async for message in server:
                    self._events.append(event := json.loads(message))
                    _trace("<", event)
                    if event["type"] != "conversation.item.retrieved" or not self._is_checking:
                        await framework.send(message)

            directions = [asyncio.create_task(each()) for each in (upward, downward)]
            await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            for each in directions:
                each.cancel()
            await asyncio.gather(*directions, return_exceptions=True)

    def _of(self, kind):
        return [event for event in self._events if event["type"].endswith(kind)]

    def _check_for_errors(self):
        """LiveKit cancels an answer that has ended, and expects this error, which OpenAI also sends."""
        errors = [each for each in self._of("error") if each["error"]["code"] != "response_cancel_not_active"]
        errors += [each for each in self._of("response.done") if each["response"]["status"] == "failed"]
        assert not errors, errors

    async def _until(self, condition):
        while not (result := condition()):
            self._check_for_errors()
            await asyncio.sleep(0.02)
        return result

    def _say(self, line):
        with self._lock:
            self._unsaid += self._recordings[line]

    async def _answer(self):
        """The sound of the next answer that is finished and has no tool call."""
        before = len(self._of("response.done"))

        def is_over():
            ended = [each["response"] for each in self._of("response.done")[before:]]
            kinds = (
                ended
                and ended[-1]["status"] == "completed"
                and {each["type"] for each in ended[-1]["output"]}
            )
            return kinds == {"message"} and self._played and time.monotonic() > self._played_at + 1.5

        await self._until(is_over)
        sound, self._played = self._played, bytearray()
        return sound

    async def _hear(self, sound):
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, RATE, 0, "NONE", ""))
            writer.writeframes(sound)
        create = self._client.audio.transcriptions.create
        return (await asyncio.to_thread(create, model="whisper-1", file=file.getvalue(), language="en")).text

    async def converse(self, is_greeted):
        await self._until(lambda: self._of("session.updated"))
        if is_greeted:
            await self._answer()
        self._say(0)
        weather = await self._answer()

        self._say(1)
        await self._until(lambda: len(self._played) > 2 * 2 * RATE)
        story = self._of("output_audio.delta")[-1]["item_id"]
        before = len(self._of("speech_stopped"))
        self._say(2)
        await self._until(lambda: not self._unsaid and len(self._of("speech_stopped")) > before)
        beginning, self._played = self._played, bytearray()
        capital = await self._answer()

        self._is_checking, start = True, len(self._of("item.retrieved"))
        await self._server.send(json.dumps({"type": "conversation.item.retrieve", "item_id": story}))
        retrieved = await self._until(
            lambda: [each for each in self._of("item.retrieved")[start:] if each["item"]["id"] == story]
        )
        kept = retrieved[-1]["item"]["content"][0]["transcript"]
        written = "".join(each["delta"] for each in self._of("transcript.delta") if each["item_id"] == story)
        calls = [(each["name"], json.loads(each["arguments"])) for each in self._of("arguments.done")]
        weather, beginning, capital = [await self._hear(each) for each in (weather, beginning, capital)]
        print(f"Called: {calls}\nHeard: {weather}\nWritten: {written}\nHeard: {beginning}\nKept: {kept}")
        print(f"Heard: {capital}")

        assert ("get_weather", {"city": "Paris"}) in calls
        assert {"12", "twelve"} & {*words(weather)}
        assert story in [each["item_id"] for each in self._of("item.truncated")]
        assert written.startswith(kept) and len(words(kept)) < len(words(written))
        assert SequenceMatcher(None, words(kept), words(beginning)).ratio() > 0.7
        assert "rome" in words(capital) and "cat" not in words(capital)
        self._check_for_errors()
