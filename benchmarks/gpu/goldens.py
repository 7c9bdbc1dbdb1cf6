"""Qwen3-Omni's tiny reference outputs: alone, from the prefix cache, and in one batch."""

import asyncio
import gzip
import json
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from antiphon.models.qwen3_omni.encoders import SIGHT
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.limits import Limits
from antiphon.protocol.parts import Message, Part, Picture
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from benchmarks.gpu.driver import Reply, ask, running
from benchmarks.gpu.trial import Trial

Case = dict[str, Any]
_DECODED = "decoded.pickle.gz"


def cases_of(source: Path) -> list[Case]:
    return json.loads((source / "golden/cases.json").read_bytes())["cases"]


def _decode(source: Path, case: Case) -> tuple[Message, ...]:
    from antiphon.media import (
        audio,
        image,
        video,  # These need PyAV.
    )

    def part(given: dict[str, Any]) -> Part:
        kind, limits = given["type"], Limits()
        if kind == "text":
            return given["text"]
        data = (source / "golden" / given[kind].get("url", given[kind].get("data"))).read_bytes()
        if kind == "input_audio":
            return audio.decode_audio(data, limits.max_audio_seconds)
        if kind == "image_url":
            return Picture(image.decode_image(data, limits.max_image_pixels, SIGHT.image_side))
        return video.decode_video(
            data,
            limits,
            fps=SIGHT.video_fps,
            max_frames=SIGHT.video_frames,
            max_side=SIGHT.video_side,
            with_sound=case["use_audio_in_video"],
        )

    return tuple(
        Message(role, (content,) if isinstance(content, str) else tuple(map(part, content)))
        for role, content in ((message["role"], message["content"]) for message in case["messages"])
    )


def save_decoded(source: Path) -> None:
    """For a machine that cannot decode the media."""
    conversations = [_decode(source, case) for case in cases_of(source)]
    (source / _DECODED).write_bytes(gzip.compress(pickle.dumps(conversations), 1))


def fault(case: Case, waveform: np.ndarray, reply: Reply) -> str | None:
    if reply.prompt != case["prompt_ids"]:
        return "prompt"
    if reply.tokens != case["thinker_ids"][: -1 if case["finish_reason"] == "length" else None]:
        return "tokens"
    is_close = len(reply.samples) == waveform.size and np.abs(reply.samples - waveform.ravel()).max() <= 1e-4
    return None if is_close else "sound"


def requests_of(source: Path) -> list[ChatRequest]:
    cases, decoded = cases_of(source), source / _DECODED
    if decoded.exists():
        conversations = pickle.loads(gzip.decompress(decoded.read_bytes()))
    else:
        conversations = [_decode(source, case) for case in cases]
    return [
        ChatRequest(
            messages=messages,
            voice=case["voice"].lower(),
            # The reference leaves its last token unspoken at a length limit, so its N is our N - 1.
            sampling=SamplingParams(max_tokens=case["max_tokens"] - (case["finish_reason"] == "length")),
            later_stages=(SamplingParams(temperature=0),),
        )
        for case, messages in zip(cases, conversations, strict=True)
    ]


async def check(trial: Trial) -> None:
    pairs = zip(cases_of(trial.data), requests_of(trial.data), strict=True)
    pairs = [pair for pair in pairs if not trial.is_dry or pair[0]["name"] in ("truncated", "mixed")]
    tensors = load_file(trial.data / "golden/tensors.safetensors")

    def judge(manner: str, replies: list[Reply]) -> None:
        faults = [
            f"{case['name']} has wrong {wrong}"
            for (case, _), reply in zip(pairs, replies, strict=True)
            if (wrong := fault(case, tensors[f"{case['name']}.waveform"], reply))
        ]
        trial.check(f"{len(pairs)} cases, {manner}", not faults, "; ".join(faults))

    async with running(EngineConfig(str(trial.data / "tiny"), dtype="float32", device=trial.device)) as model:
        for manner in ("alone", "cached"):
            judge(manner, [await ask(model, request) for _, request in pairs])
        fresh = (replace(request, cache_salt="new") for _, request in pairs)
        judge("batched", await asyncio.gather(*(ask(model, request) for request in fresh)))
