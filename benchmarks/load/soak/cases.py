"""Seeded requests of every kind that a model takes, and ways to spoil them."""

import base64
import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.inputs.audio import RATE, decode, from_pcm16, to_pcm16, to_wav

Json = dict[str, Any]
CHAT, REALTIME = "/v1/chat/completions", "/v1/realtime"
SENTENCES = ("Why is the sky blue?", "Name three rivers.", "What is two plus three?", "Describe a cat. " * 8)
# None of these asks for a large job, as leaving out a limit would.
JUNK = (-1, 1e30, 2**70, True, [[]], {"a": {"b": []}}, "\0", "\ud800", "data:,", "data:a/b;base64,AAAA")


@dataclass(frozen=True)
class Case:
    path: str
    body: Json  # For a socket: the session's settings, and `text`
    files: dict[str, bytes] = field(default_factory=dict)
    weight: float = 1.0
    raw: bytes | None = None  # Sent in the place of the body


@cache
def recording(media: Path, seconds: float) -> bytes:
    """Real speech, as 16-bit samples at 16 kHz."""
    return to_pcm16(decode((media / "jfk.flac").read_bytes())[: int(seconds * RATE)])


def data_url(data: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def chat(text: str, seed: int, media: tuple[str, bytes] | None = None, **fields: Any) -> Json:
    parts = [{"type": f"{media[0]}_url", f"{media[0]}_url": {"url": data_url(media[1])}}] if media else []
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    return {"messages": messages, "seed": seed, "temperature": 0.8, "max_tokens": 8} | fields


def cases_for(model: Json, media: Path, variants: int, floods: bool = True) -> Iterator[Case]:
    """`model` is what the server tells its page."""
    picture, video = ((media / name).read_bytes() for name in ("rocket.jpg", "big-buck-bunny.mp4"))
    for seed, text in enumerate(SENTENCES[:variants]):
        stream, sound = {"stream": seed % 2 == 0}, to_wav(from_pcm16(recording(media, 2 + seed)))
        schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
        yield Case(CHAT, chat(text, seed, **stream), weight=3)
        yield Case(CHAT, chat(text, seed, n=3, logprobs=True, max_tokens=24, **stream))
        yield Case(CHAT, chat(text, seed, response_format=schema, **stream))
        yield Case("/v1/completions", {"prompt": text, "seed": seed, "max_tokens": 8} | stream)
        yield Case(
            "/v1/responses", {"input": text, "seed": seed, "max_output_tokens": 8, "store": False} | stream
        )
        if model["sight"]:
            yield Case(CHAT, chat(text, seed, ("image", picture), **stream), weight=0.5)
        if model["hears"]:
            yield Case(CHAT, chat(text, seed, ("audio", sound), **stream), weight=0.5)
        if model["hears"] and model["hears_by_transcript"]:
            yield Case("/v1/audio/transcriptions", {"language": "en"}, {"file": sound}, weight=0.5)
        if model["reads_aloud"]:
            speech = {"input": text[:40], "seed": seed, "response_format": "pcm"}
            yield Case("/v1/audio/speech", speech | stream, weight=0.5)
        if model["voices"]:
            talker = {} if model["reads_aloud"] else {"sampling_params_list": [{}, {"max_tokens": 12}]}
            voices = model["voices"][: 1 if model["reads_aloud"] else None]  # The others would be downloaded.
            audio = {"voice": voices[seed % len(voices)], "format": "pcm16"}
            yield Case(CHAT, chat(text, seed, audio=audio, **talker, **stream))
        if model["drawing_side"]:
            drawing = {"prompt": text, "seed": seed, "size": "64x64", "num_inference_steps": 3}
            yield Case("/v1/images/generations", drawing | stream)
            yield Case("/v1/images/edits", drawing, {"image": picture}, weight=0.3)
        session = {"seed": seed, "max_output_tokens": 4, "auto_response": False, "text": text}
        yield Case(REALTIME, session | {"output_modalities": ["text"]})
        if model["voices"]:
            yield Case(REALTIME, session | {"output_modalities": ["audio"]}, weight=0.3)
    if model["sight"] and not model["drawing_side"] and variants > 1:
        yield Case(CHAT, chat(SENTENCES[0], 0, ("video", video)), weight=0.1)
    # More than the sockets can hold, so that a slow reader's answer has to pause.
    flood = {"n": 16, "max_tokens": 160, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    if floods and variants > 1:
        yield Case(CHAT, chat(SENTENCES[0], 0, stream=True, **flood), weight=0.1)


def with_junk(body: Json, chance: random.Random) -> Json:
    """One value, at any depth, is replaced."""
    place = body = copy.deepcopy(body)
    while True:
        key: Any = chance.choice(list(place) if isinstance(place, dict) else range(len(place)))
        if not (isinstance(place[key], dict | list) and place[key] and chance.random() < 0.7):
            place[key] = chance.choice(JUNK)
            return body
        place = place[key]


def spoiled(case: Case, chance: random.Random) -> Case:
    if case.files:
        name, data = next(iter(case.files.items()))
        damaged = data[: chance.randrange(200)] + chance.randbytes(chance.randrange(2000))
        return replace(case, files={name: damaged})
    if case.path != REALTIME and chance.random() < 0.2:
        return replace(case, raw=chance.choice([b"", b"[" * 5000, b'{"model": ', chance.randbytes(99)]))
    return replace(case, body=with_junk(case.body, chance))
