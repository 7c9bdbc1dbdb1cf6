"""The server's side of the speed benchmark: whole requests over HTTP, checked to be uncached."""

import base64
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import numpy as np

from benchmarks.harness.playback import first_sound
from benchmarks.harness.report import progress
from benchmarks.harness.server import served_model
from benchmarks.inputs.audio import SPEECH_RATE, from_pcm16, to_wav

IDLE_SECONDS = 60
_NO_REPEATS = 100.0


class TimedRequests:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        self._model = served_model(client)

    def seconds(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> float:
        """To complete all the prompts, sent at once."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            usages = list(pool.map(lambda prompt: self._complete(prompt, new_tokens), prompts))
            elapsed = time.perf_counter() - start
        for prompt, usage in zip(prompts, usages, strict=True):
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            if (usage["prompt_tokens"], usage["completion_tokens"], cached) != (len(prompt), new_tokens, 0):
                raise RuntimeError(f"Expected {len(prompt)} uncached tokens and {new_tokens} new: {usage}")
        return elapsed

    def seconds_after(self, prompt: Sequence[int], new_tokens: int) -> float:
        """To decode after a long prompt, which every call but the first finds in the prefix cache."""
        start = time.perf_counter()
        usage = self._complete(prompt, new_tokens, cache_salt="kept")
        elapsed, cached = time.perf_counter() - start, usage["prompt_tokens_details"]["cached_tokens"]
        if usage["completion_tokens"] != new_tokens or cached not in (0, len(prompt) - 1):
            raise RuntimeError(f"Expected a cached prompt and {new_tokens} new tokens: {usage}")
        return elapsed

    def transcribe(self, samples: np.ndarray) -> str:
        files, fields = {"file": ("long.wav", to_wav(samples), "audio/wav")}, {"language": "en"}
        return self._client.post("/v1/audio/transcriptions", data=fields, files=files).json()["text"]

    def seconds_to_speech(self, system: str, samples: np.ndarray) -> float:
        question = {"data": base64.b64encode(to_wav(samples)).decode(), "format": "wav"}
        body = self._body(
            messages=[
                {"role": "system", "content": system},
                {"role": "user", "content": [{"type": "input_audio", "input_audio": question}]},
            ],
            modalities=["text", "audio"],
            audio={"voice": "alloy", "format": "pcm16"},
            stream=True,
        )
        words = []

        def pieces(response: httpx.Response) -> Iterator[tuple[float, np.ndarray]]:
            for event in _events(response):
                for choice in event["choices"]:
                    audio = choice["delta"].get("audio") or {}
                    words.append(audio.get("transcript") or "")
                    if audio.get("data"):
                        yield time.perf_counter(), from_pcm16(base64.b64decode(audio["data"]))

        start = time.perf_counter()
        with self._client.stream("POST", "/v1/chat/completions", json=body) as response:
            audible = first_sound(pieces(response), SPEECH_RATE)
        self._wait_until_idle()
        progress(f"  ours: {''.join(words)!r} so far ({1000 * (audible - start):.0f} ms)")
        return audible - start

    def _body(self, **fields: object) -> dict[str, object]:
        return {"model": self._model, "temperature": 0, "cache_salt": uuid.uuid4().hex, **fields}

    def _complete(self, prompt: Sequence[int], new_tokens: int, **fields: object) -> dict[str, Any]:
        # With no token written twice, the server gains nothing from guessing that text will repeat.
        body = self._body(
            prompt=prompt, repetition_penalty=_NO_REPEATS, max_tokens=new_tokens, ignore_eos=True, **fields
        )
        if new_tokens == 1:
            return self._client.post("/v1/completions", json=body).json()["usage"]
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with self._client.stream("POST", "/v1/completions", json=body) as response:
            return list(_events(response))[-1]["usage"]

    def _wait_until_idle(self) -> None:
        """The rest of a cancelled answer must not take the cores from the peer."""
        deadline = time.monotonic() + IDLE_SECONDS
        while time.monotonic() < deadline:
            lines = self._client.get("/metrics").text.splitlines()
            running = [line for line in lines if line.startswith("vllm:num_requests_running")]
            if running and all(float(line.split()[-1]) == 0 for line in running):
                return
            time.sleep(0.05)
        raise TimeoutError(f"vllm:num_requests_running was not 0 within {IDLE_SECONDS} s of the hang-up.")


def _events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    for line in response.iter_lines():
        if line.startswith("data: ") and line != "data: [DONE]":
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                raise RuntimeError(f"The stream failed: {event['error']}")
            yield event
