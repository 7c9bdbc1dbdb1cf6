"""Streams spoken answers from a server, in OpenAI's shape or vLLM-Omni's."""

import asyncio
import base64
import contextlib
import io
import json
import time
import wave
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import httpx

from antiphon.check.cases import Case, Content
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.parts import OUTPUT_RATE

MAX_SECONDS = 600  # Of waiting for one reply, and of its audio
_MOST_BUNDLED = 4096
_UNLIMITED = httpx.Limits(max_connections=None, keepalive_expiry=1)  # Well within a server's own expiry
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
    text_arrivals: list[float] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def seconds(self) -> float:
        return len(self.pcm) / 2 / self.rate

    def add(self, chunk: dict[str, Any], arrival: float) -> None:
        if chunk.get("error"):
            raise AntiphonError(f"the server reported {chunk['error']}")
        usage, before = chunk.get("usage") or {}, self.output_tokens
        self.input_tokens = self.input_tokens or int(usage.get("prompt_tokens") or 0)
        if chunk.get("modality") != "audio" and (written := usage.get("completion_tokens")):
            self.output_tokens = written - (
                (usage.get("completion_tokens_details") or {}).get("audio_tokens") or 0
            )
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            audio, content = delta.get("audio") or {}, delta.get("content") or ""
            is_sound = chunk.get("modality") == "audio"
            self.text += (text := audio.get("transcript") or ("" if is_sound else content))
            if text or delta.get("reasoning") or delta.get("reasoning_content"):
                self._note_text(arrival, self.output_tokens - before)
            if data := audio.get("data") or (is_sound and content):
                facts = choice.get("audio_metadata") or chunk.get("audio_metadata") or {}
                self.add_sound(base64.b64decode(data), int(facts.get("sample_rate_hz", self.rate)), arrival)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason

    def _note_text(self, arrival: float, tokens: int) -> None:
        """Tokens that came together share the wait for them."""
        if self.text_arrivals and 1 < tokens <= _MOST_BUNDLED:
            last = self.text_arrivals[-1]
            self.text_arrivals += [last + (arrival - last) * step / tokens for step in range(1, tokens)]
        self.text_arrivals.append(arrival)

    def add_sound(self, data: bytes, rate: int, arrival: float) -> None:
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


def connect(base_url: str, api_key: str) -> httpx.AsyncClient:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    if not base_url.startswith(("http://", "https://")):
        raise InvalidRequest("--base-url must start with http:// or https://.")
    if not (api_key.isascii() and api_key.isprintable()) or " " in api_key:
        raise InvalidRequest("--api-key must be printable ASCII, with no spaces.")
    try:
        trust = httpx.create_ssl_context(trust_env=base_url.startswith("https://"))
    except OSError as error:
        raise InvalidRequest(f"SSL_CERT_FILE names no readable certificates ({error}).") from error
    try:  # A proxy from the environment would add gaps of its own.
        return httpx.AsyncClient(
            base_url=base_url, headers=headers, timeout=None, trust_env=False, limits=_UNLIMITED, verify=trust
        )
    except httpx.InvalidURL as error:
        raise InvalidRequest(f"--base-url is not valid ({error}).") from error


async def first_model(client: httpx.AsyncClient) -> str:
    try:
        response = await client.get("models", timeout=30)
        if not response.is_success:
            raise AntiphonError(f"{response.url} answered {response.status_code}: {response.text[:300]}")
        return str(response.json()["data"][0]["id"])
    except (httpx.HTTPError, *_MALFORMED) as error:
        raise AntiphonError(f"{client.base_url}models gave no model ({error!r}).") from error


@contextlib.asynccontextmanager
async def noting_failure(reply: Reply, seconds: float = MAX_SECONDS) -> AsyncIterator[None]:
    """Whatever the server does wrong ends up in `reply.error`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except AntiphonError as error:
        reply.error = error.message
    except TimeoutError:
        reply.error = f"the reply had not ended after {seconds:g} s"
    except (httpx.HTTPError, OSError, *_MALFORMED) as error:
        reply.error = f"the reply could not be read ({type(error).__name__}: {error})"


async def refuse_failure(response: httpx.Response, reply: Reply) -> None:
    reply.status = response.status_code
    if not response.is_success:
        await response.aread()
        raise AntiphonError(f"HTTP {reply.status}: {response.text[:300]}")


async def read_chat(client: httpx.AsyncClient, body: dict[str, Any], reply: Reply) -> None:
    async with client.stream("POST", "chat/completions", json=body) as response:
        await refuse_failure(response, reply)
        held = b""
        async for block in response.aiter_bytes():  # aiter_lines would also split at a U+2028 in the text.
            arrival = time.monotonic()
            *lines, held = (held + block).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                    reply.add(json.loads(data), arrival)
    if not reply.finish_reason:
        raise AntiphonError("the stream ended with no finish_reason")


def speech_fields(voice: str | None) -> dict[str, Any]:
    fields = {"modalities": ["text", "audio"], "audio": {"voice": voice or "alloy", "format": "pcm16"}}
    return fields | ({"voice": voice} if voice else {})  # vLLM-Omni reads only this one.


async def ask(client: httpx.AsyncClient, model: str, voice: str | None, case: Case) -> list[Reply]:
    async def one(question: Content) -> Reply:
        reply = Reply()
        body = {
            "model": model,
            "messages": [{"role": "user", "content": question}],
            "max_tokens": case.max_tokens,
            "temperature": 0,
            "stream": True,
        }
        async with noting_failure(reply):
            await read_chat(client, body | speech_fields(voice), reply)
        return reply

    if case.at_once:
        return list(await asyncio.gather(*map(one, case.questions)))
    replies = []
    for question in case.questions:
        replies.append(await one(question))
        if replies[-1].error:  # A server that hangs would otherwise be waited for 30 times.
            break
    return replies
