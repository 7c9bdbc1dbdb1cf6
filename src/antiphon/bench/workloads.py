"""Each kind of work, as one timed request. Whatever takes the client time is done before the clock starts."""

import asyncio
import base64
import io
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import httpx
from PIL import Image

from antiphon.bench.questions import Question
from antiphon.check.replies import Reply, read_chat, refuse_failure, speech_fields
from antiphon.protocol.errors import AntiphonError


@dataclass
class TimedReply(Reply):
    sent: float = 0.0
    ended: float = 0.0
    pictures: list[int] = field(default_factory=list)  # Their pixels


@dataclass(frozen=True)
class Target:
    """The server, and what every request to it holds."""

    client: httpx.AsyncClient
    model: str
    voice: str | None
    output_tokens: int
    image_size: tuple[int, int]
    extra_body: dict[str, Any]

    def body(self, **fields: Any) -> dict[str, Any]:
        return {"model": self.model, **fields, **self.extra_body}

    async def post(self, route: str, reply: TimedReply, **content: Any) -> Any:
        reply.sent = time.monotonic()
        response = await self.client.post(route, **content)
        reply.ended = time.monotonic()
        await refuse_failure(response, reply)
        return response.json()


Workload = Callable[[Target, Question, TimedReply], Awaitable[None]]


async def _chat(target: Target, question: Question, reply: TimedReply, *shown: Any, **fields: Any) -> None:
    asked: dict[str, Any] = {"type": "text", "text": question.text}
    if question.sound is not None:
        data = base64.b64encode(await asyncio.to_thread(question.wav)).decode()
        asked = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    body = target.body(
        messages=[{"role": "user", "content": [*shown, asked]}],
        max_tokens=target.output_tokens,
        stream=True,
        stream_options={"include_usage": True},
        **{"modalities": ["text"]} | fields,
    )
    reply.sent = time.monotonic()
    await read_chat(target.client, body, reply)


async def text(target: Target, question: Question, reply: TimedReply) -> None:
    await _chat(target, question, reply)


async def audio(target: Target, question: Question, reply: TimedReply) -> None:
    await _chat(target, question, reply, **speech_fields(target.voice))
    if not reply.pieces:
        raise AntiphonError("the reply held no audio")


async def vision(target: Target, question: Question, reply: TimedReply) -> None:
    url = await asyncio.to_thread(question.picture_url, target.image_size)
    await _chat(target, question, reply, {"type": "image_url", "image_url": {"url": url}})


async def speech(target: Target, question: Question, reply: TimedReply) -> None:
    body = target.body(
        input=question.words, voice=target.voice or "alloy", response_format="pcm", stream_format="audio"
    )
    reply.sent = time.monotonic()
    async with target.client.stream("POST", "audio/speech", json=body) as response:
        await refuse_failure(response, reply)
        async for block in response.aiter_bytes():
            reply.add_sound(block, reply.rate, time.monotonic())
    if not reply.pieces:
        raise AntiphonError("the reply held no audio")


async def transcription(target: Target, question: Question, reply: TimedReply) -> None:
    files = {"file": ("question.wav", await asyncio.to_thread(question.wav), "audio/wav")}
    reply.text = (await target.post("audio/transcriptions", reply, data=target.body(), files=files))["text"]


async def image(target: Target, question: Question, reply: TimedReply) -> None:
    size = "x".join(map(str, target.image_size))
    body = target.body(prompt=question.words, size=size, response_format="b64_json")
    for drawn in (await target.post("images/generations", reply, json=body))["data"]:
        width, height = Image.open(io.BytesIO(base64.b64decode(drawn["b64_json"]))).size
        reply.pictures.append(width * height)
    if not reply.pictures:
        raise AntiphonError("the reply held no picture")
