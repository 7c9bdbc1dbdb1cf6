"""What Token2wav knows of a voice, and the two ONNX networks that find it in a recording."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.transfer import upload
from antiphon.models.minicpm_o.features import prompt_mel, read_wave, speaker_bank
from antiphon.models.minicpm_o.streams import Memory
from antiphon.nn.whisper_encoder import LogMel
from antiphon.plugin import (
    INPUT_RATE,
    VOICE_SECONDS,
    Audio,
    InvalidRequest,
    Samples,
    content_hash,
    explaining,
)

_VOICES_KEPT = 3  # At full size, each holds 65 MB for each second of its recording.
_FRAMES_A_CODE, _SPEAKER_WIDTH = 4, 192


@dataclass(eq=False)
class VoicePrompt:
    codes: list[int]
    speaker: Tensor
    mel: Tensor
    primed: Memory = field(default_factory=dict)  # The flow's, once it has read the voice for a stream


def default_sample(assets: Path) -> Audio:
    with explaining(f"The default voice, {assets / 'HT_ref_audio.wav'}, could not be read"):
        return read_wave(assets / "HT_ref_audio.wav")


def imitable(sample: Audio | None) -> Audio | None:
    """As much of the recording as is used."""
    if sample and sample.seconds < VOICE_SECONDS[0]:
        raise InvalidRequest(f"A voice to imitate must last at least {VOICE_SECONDS[0]} s.", "messages")
    return sample and Audio(sample.samples[: VOICE_SECONDS[1] * INPUT_RATE])


class _Onnx:
    def __init__(self, path: Path) -> None:
        import onnxruntime  # Every worker imports this family, and most have no use for it.

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # The kernels need the cores.
        with explaining(f"{path} could not be loaded"):
            self._session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])

    def __call__(self, *inputs: Tensor) -> Any:
        named = zip(self._session.get_inputs(), inputs, strict=True)
        outputs = self._session.run(None, {slot.name: each.contiguous().numpy() for slot, each in named})
        return outputs[0].ravel()


class VoiceEncoder:
    def __init__(self, assets: Path, device: torch.device, is_dummy: bool) -> None:
        files = assets / "token2wav/speech_tokenizer_v2_25hz.onnx", assets / "token2wav/campplus.onnx"
        self._networks = [] if is_dummy else list(map(_Onnx, files))
        self._device, self._log_mel = device, LogMel(128)
        self.default_sample = default_sample(assets)
        self._kept: OrderedDict[tuple[str, bytes], VoicePrompt] = OrderedDict()
        self.default = self._analyse(self.default_sample.samples)

    async def of(self, sample: Audio | None, salt: str) -> VoicePrompt:
        """Only those with the same salt share a voice, or its speed would tell what others had sent."""
        if sample is None:
            return self.default
        key = salt, content_hash(np.ascontiguousarray(sample.samples))
        voice = self._kept.get(key) or await asyncio.to_thread(self._analyse, sample.samples)
        voice = self._kept.setdefault(key, voice)  # Those who asked for it together share one.
        self._kept.move_to_end(key)
        if len(self._kept) > _VOICES_KEPT:
            self._kept.popitem(last=False)
        return voice

    def _analyse(self, recording: Samples) -> VoicePrompt:
        samples = torch.tensor(recording[: VOICE_SECONDS[1] * INPUT_RATE])
        levels = self._log_mel(samples.numpy())
        if self._networks:
            code, identify = self._networks
            codes = code(levels.T[None], torch.tensor([len(levels)], dtype=torch.int32)).tolist()
            speaker = identify(speaker_bank(samples)[None])
        else:  # Random weights need only the sizes.
            codes, speaker = [0] * (len(levels) // _FRAMES_A_CODE), torch.ones(_SPEAKER_WIDTH)
        mel = prompt_mel(samples, 2 * len(codes))
        return VoicePrompt(codes, upload(speaker, self._device), upload(mel, self._device))
