"""MiniCPM-o's reference cases, as requests. Needs no PyAV."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from antiphon.engine.scope import Scope
from antiphon.models.minicpm_o.features import read_wave
from antiphon.models.minicpm_o.token2wav import Playout, Token2Wav
from antiphon.protocol.duplex import UNIT_SAMPLES, DuplexRequest, Unit, Window
from antiphon.protocol.parts import Message, Part, Picture, Pixels, Video
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams

SOUND_TOLERANCE = 5e-3
Case = dict[str, Any]
_WINDOW_FIELDS = {
    "sliding_window_mode": "mode",
    "basic_window_high_tokens": "high_tokens",
    "basic_window_low_tokens": "low_tokens",
    "context_max_units": "units",
    "context_previous_max_tokens": "memory_tokens",
}


class Cases:
    def __init__(self, source: Path) -> None:
        self.tiny, self.folder = source / "tiny", source / "golden"
        listed = json.loads((self.folder / "cases.json").read_bytes())
        self.chat, self.duplex, self.token2wav = (
            {case["name"]: case for case in listed[kind] if case.get("window_rebuild") != "recompute"}
            for kind in ("chat", "duplex", "token2wav")
        )
        self.stream = read_wave(self.folder / "media/stream.wav").samples.reshape(-1, UNIT_SAMPLES)

    def pixels(self, name: str) -> Pixels:
        with Image.open(self.folder / name) as image:
            return np.array(image.convert("RGB"))

    def chat_request(self, case: Case) -> ChatRequest:
        def part(given: dict[str, Any]) -> Part:
            match given["type"]:
                case "image_url":
                    return Picture(self.pixels(given["image_url"]["url"]))
                case "audio_url":
                    return read_wave(self.folder / given["audio_url"]["url"])
                case "video_url":
                    return Video(tuple(map(self.pixels, case["video_frames"])), len(case["video_frames"]))
            return given["text"]

        return ChatRequest(
            messages=tuple(
                Message(role, (content,) if isinstance(content, str) else tuple(map(part, content)))
                for role, content in ((each["role"], each["content"]) for each in case["messages"])
            ),
            sampling=SamplingParams(max_tokens=case["max_new_tokens"]),
            later_stages=(SamplingParams(temperature=0),),
            voice="default" if "speech_tokens" in case else None,
            template_arguments={"use_tts_template": case["use_tts_template"]},
            options={
                name: case[name] for name in ("max_slice_nums", "use_image_id") if case[name] is not None
            },
        )

    def duplex_request(self, case: Case) -> DuplexRequest:
        settings = case["settings"]
        return DuplexRequest(
            instructions=case["instructions"],
            opening=case["initial_user_text"] or "",
            speaks=bool(case["ref_audio"]),
            voice_sample=case["ref_audio"] and read_wave(self.folder / case["ref_audio"]),
            temperature=0,
            max_unit_tokens=case["max_tokens_per_unit"],
            listening_units=settings["force_listen_count"],
            window=Window(
                **{ours: settings[name] for name, ours in _WINDOW_FIELDS.items() if name in settings}
            ),
        )

    async def token2wav_error(self, token2wav: Token2Wav, name: str) -> float:
        """The largest difference from the authors' waveform, given their noise."""
        case, voice = self.token2wav[name], replace(token2wav.voices.default, primed={})
        given = load_file(self.folder / "token2wav_inputs.safetensors", str(voice.mel.device))
        hiss = given["source_noise"]
        with (
            patch.object(token2wav.flow, "noise", given["flow_noise"].T),
            patch.object(token2wav.hift, "noise", lambda count, _: hiss[torch.arange(count) % len(hiss)]),
        ):
            async with Scope() as scope:
                if name == "whole":
                    sound = await token2wav.whole(scope, voice, case["tokens"])
                else:
                    sound = await Playout(token2wav, scope, voice).add(case["tokens"], is_last=True)
        return float(np.abs(sound - load_file(self.folder / case["tensors"])["waveform"].numpy()).max())

    def units(self, case: Case) -> list[Unit]:
        return [
            Unit(
                0 * self.stream[0] if unit["second"] is None else self.stream[unit["second"]],
                tuple(map(self.pixels, unit["frames"])),
                is_speech=unit["second"] is not None,
            )
            for unit in case["units"]
        ]
