"""Streams spoken answers from a server, in OpenAI's shape or vLLM-Omni's."""

import asyncio
import base64
import io
import json
import time
import wave
from dataclasses import dataclass, field
from typing import Any

import httpx

from antiphon.check.cases import Case, Content
from antiphon.types.errors import AntiphonError
from antiphon.types.parts import OUTPUT_RATE

MAX_SECONDS = 600  # Of waiting for one reply, and of its audio
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, EOFError, RuntimeError, wave.Error)


@dataclass
class Reply:
    text: str = ""
    pcm: bytearray = field(default_factory=bytearray)  # 16-bit mono
    rate: int = OUTPUT_RATE
    pieces: list[tuple[float, float]] = field(default_factory=list)  # Arrival time and length, in seconds
    finish_reason: str | None = None
    status: int = 0
    error: str = ""

    @property
    def seconds(self) -> float:
        return len(self.pcm) / 2 / self.rate

    def add(self, chunk: dict[str, Any], arrival: float) -> None:
        if chunk.get("error"):
            raise AntiphonError(f"the server reported {chunk['error']}")
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            audio, content = delta.get("audio") or {}, delta.get("content") or ""
            is_sound = chunk.get("modality") == "audio"
            self.text += audio.get("transcript") or ("" if is_sound else content)
            if data := audio.get("data") or (is_sound and content):
                facts = choice.get("audio_metadata") or chunk.get("audio_metadata") or {}
                self._add_sound(base64.b64decode(data), int(facts.get("sample_rate_hz", self.rate)), arrival)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason

    def _add_sound(self, data: bytes, rate: int, arrival: float) -> None:
        if data.startswith(b"RIFF"):
            with wave.open(io.BytesIO(data)) as file:
                if (file.getnchannels(), file.getsampwidth()) != (1, 2):
                    raise AntiphonError("the audio is not 16-bit mono")
                data, rate = file.readframes(file.getnframes()), file.getframerate()
        if not 8000 <= rate <= 48_000 or (self.pcm and rate != self.rate):
            raise AntiphonError(f"the sample rate changed to {rate} Hz")
        if self.seconds + len(data) / 2 / rate > MAX_SECONDS:
            raise AntiphonError(f"the audio ran past {MAX_SECONDS} s")
        if data:
            self.pcm += data
            self.rate = rate
            self.pieces.append((arrival, len(data) / 2 / rate))


async def first_model(client: httpx.AsyncClient) -> str:
    try:
        response = await client.get("models", timeout=30)
        if not response.is_success:
            raise AntiphonError(f"{response.url} answered {response.status_code}: {response.text[:300]}")
        return str(response.json()["data"][0]["id"])
    except (httpx.HTTPError, *_MALFORMED) as error:
        raise AntiphonError(f"{client.base_url}models gave no model ({error!r}).") from error


async def _read(response: httpx.Response, reply: Reply) -> None:
    reply.status, held = response.status_code, b""
    if not response.is_success:
        await response.aread()
        raise AntiphonError(f"HTTP {reply.status}: {response.text[:300]}")
    async for block in response.aiter_bytes():  # aiter_lines would also split at a U+2028 in the text.
        arrival = time.monotonic()
        *lines, held = (held + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                reply.add(json.loads(data), arrival)
    if not reply.finish_reason:
        raise AntiphonError("the stream ended with no finish_reason")


async def ask(client: httpx.AsyncClient, model: str, voice: str | None, case: Case) -> list[Reply]:
    async def one(question: Content) -> Reply:
        reply = Reply()
        body = {
            "model": model,
            "messages": [{"role": "user", "content": question}],
            "modalities": ["text", "audio"],
            "audio": {"voice": voice or "alloy", "format": "pcm16"},
            "max_tokens": case.max_tokens,
            "temperature": 0,
            "stream": True,
        } | ({"voice": voice} if voice else {})  # vLLM-Omni reads only this one.
        try:
            async with (
                asyncio.timeout(MAX_SECONDS),
                client.stream("POST", "chat/completions", json=body) as r,
            ):
                await _read(r, reply)
        except AntiphonError as error:
            reply.error = error.message
        except TimeoutError:
            reply.error = f"the reply had not ended after {MAX_SECONDS} s"
        except (httpx.HTTPError, *_MALFORMED) as error:
            reply.error = f"the reply could not be read ({type(error).__name__}: {error})"
        return reply

    if case.at_once:
        return list(await asyncio.gather(*map(one, case.questions)))
    replies = []
    for question in case.questions:
        replies.append(await one(question))
        if replies[-1].error:  # A server that hangs would otherwise be waited for 30 times.
            break
    return replies
