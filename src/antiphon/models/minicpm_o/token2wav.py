"""Speech codes to sound, in the voice of a recording: all at once, or as a stream."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from antiphon.engine.engine import Engine
from antiphon.engine.span import content_hash
from antiphon.kernels.transfer import upload
from antiphon.models.hardware import on_all_cores
from antiphon.models.hub import explaining
from antiphon.models.minicpm_o.features import FRAME, prompt_mel, read_wave, speaker_bank
from antiphon.models.minicpm_o.flow import LOOK_AHEAD, Flow, Memory, Past, cached_frames
from antiphon.models.minicpm_o.hift import Hift
from antiphon.nn.whisper_encoder import LogMel
from antiphon.runtime.scope import Scope
from antiphon.types.errors import InvalidRequest
from antiphon.types.parts import INPUT_RATE, Audio, Samples
from antiphon.types.voices import VOICE_SECONDS

CODES_A_SECOND = 25
NO_SOUND: Samples = np.zeros(0, np.float32)
_SILENCE = [4218] * LOOK_AHEAD
_FEWEST_CODES = 5  # That a call may advance by
_OVERLAP_FRAMES = 8
_OVERLAP = _OVERLAP_FRAMES * FRAME
_VOICES_KEPT = 3  # At full size, each holds 65 MB for each second of its recording.
_MAX_BATCH = 8


@dataclass(eq=False)
class Voice:
    codes: list[int]
    speaker: Tensor
    mel: Tensor
    primed: Memory = field(default_factory=dict)  # The flow's, once it has read the voice for a stream


@dataclass(frozen=True, eq=False)
class _Call:
    voice: Voice
    codes: Sequence[int]
    is_last: bool
    memory: Memory  # Empty at a stream's start
    count: int  # Of the stream's earlier calls


def _open(path: Path) -> Any:
    import onnxruntime  # Every worker imports this family, and most have no use for it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The kernels need the cores next.
    with explaining(f"{path} could not be loaded"):
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _infer(session: Any, *inputs: Tensor) -> np.ndarray:
    named = zip(session.get_inputs(), inputs, strict=True)
    return session.run(None, {slot.name: value.contiguous().numpy() for slot, value in named})[0].ravel()


class Token2Wav:
    def __init__(self, assets: Path, device: torch.device, engine: Engine) -> None:
        folder, self._device = assets / "token2wav", device
        self.flow, self.hift = Flow(folder, device), Hift(folder, device)
        self._coder = _open(folder / "speech_tokenizer_v2_25hz.onnx")
        self._identifier = _open(folder / "campplus.onnx")
        self._log_mel = LogMel(128)
        self._fades = torch.hamming_window(2 * _OVERLAP, periodic=False, device=device).chunk(2)
        with explaining(f"The default voice, {assets / 'HT_ref_audio.wav'}, could not be read"):
            self.default_sample = read_wave(assets / "HT_ref_audio.wav")
        self._voices: OrderedDict[bytes, Voice] = OrderedDict()
        self._default = self._analyse(self.default_sample.samples)
        self._whole = engine.add_network(on_all_cores(self._run_whole))
        # On a CPU a batch is no faster, and its sums would depend on who else is speaking.
        self.advance = engine.add_network(
            on_all_cores(self._run_calls), 1 if device.type == "cpu" else _MAX_BATCH
        )

    async def voice(self, sample: Audio | None) -> Voice:
        if sample is None:
            return self._default
        if sample.seconds < VOICE_SECONDS[0]:
            raise InvalidRequest(f"A voice to imitate must last at least {VOICE_SECONDS[0]} s.", "messages")
        key = content_hash(np.ascontiguousarray(sample.samples))
        voice = self._voices.pop(key, None) or await asyncio.to_thread(self._analyse, sample.samples)
        self._voices[key] = voice
        if len(self._voices) > _VOICES_KEPT:
            self._voices.popitem(last=False)
        return voice

    def _analyse(self, recording: Samples) -> Voice:
        samples = torch.tensor(recording[: VOICE_SECONDS[1] * INPUT_RATE])
        levels = self._log_mel(samples.numpy())
        codes = _infer(self._coder, levels.T[None], torch.tensor([len(levels)], dtype=torch.int32)).tolist()
        speaker = _infer(self._identifier, speaker_bank(samples)[None])
        return Voice(
            codes, upload(speaker, self._device), upload(prompt_mel(samples, 2 * len(codes)), self._device)
        )

    async def whole(self, scope: Scope, voice: Voice, codes: Sequence[int]) -> Samples:
        return await self._whole(scope, (voice, codes)) if codes else NO_SOUND

    def _read_voice(self, voice: Voice, codes: Sequence[int], past: Past) -> Tensor:
        given = upload([[*voice.codes, *codes]], self._device)
        return self.flow(given, voice.speaker[None], voice.mel, past, 0, is_last=not past.new)

    def _run_whole(self, items: list[tuple[Voice, Sequence[int]]]) -> list[Samples]:
        [(voice, codes)] = items
        mel = self._read_voice(voice, codes, Past([{}], len(voice.mel), goes_on=False))[
            :, len(voice.mel) :
        ].mT
        return [self.hift.filter(mel, self.hift.source(mel, [0]))[0].cpu().numpy()]

    def _primed(self, voice: Voice) -> Memory:
        if not voice.primed:
            past = Past([{}], len(voice.mel), goes_on=True)
            self._read_voice(voice, _SILENCE, past)
            [voice.primed] = past.new
        return voice.primed

    def _run_calls(self, calls: list[_Call]) -> list[tuple[Memory, Samples]]:
        alike: defaultdict[tuple[int, ...], list[_Call]] = defaultdict(list)
        for call in calls:
            alike[len(call.voice.mel), len(call.codes), call.is_last, cached_frames(call.memory)].append(call)
        results = {
            call: result
            for batch in alike.values()
            for call, result in zip(batch, self._run_alike(batch), strict=True)
        }
        return [(results[call][0], results[call][1].cpu().numpy()) for call in calls]

    def _run_alike(self, calls: list[_Call]) -> list[tuple[Memory, Tensor]]:
        first, memories = calls[0], [call.memory or self._primed(call.voice) for call in calls]
        past = Past(memories, len(first.voice.mel), goes_on=not first.is_last)
        codes = upload([call.codes for call in calls], self._device)
        speakers = torch.stack([call.voice.speaker for call in calls])
        mel = self.flow(codes, speakers, first.voice.mel[:0], past, cached_frames(memories[0]), first.is_last)
        mel = torch.cat([*past.get("mel"), mel.mT], dim=2)
        source = self.hift.source(mel, [call.count for call in calls])
        for earlier in past.get("source"):
            source[:, :_OVERLAP] = earlier
        sound = self.hift.filter(mel, source)
        for withheld in past.get("sound"):
            sound[:, :_OVERLAP] = sound[:, :_OVERLAP] * self._fades[0] + withheld * self._fades[1]
        if first.is_last:
            return [({}, each) for each in sound]
        past.put("mel", mel[:, :, -_OVERLAP_FRAMES:].clone)
        past.put("source", source[:, -_OVERLAP:].clone)
        past.put("sound", sound[:, -_OVERLAP:].clone)
        sound = pad(sound[:, :-_OVERLAP], (0 if first.memory else _OVERLAP, 0))
        return list(zip(past.new, sound, strict=True))


class Playout:
    """One turn's stream of codes."""

    def __init__(self, token2wav: Token2Wav, scope: Scope, voice: Voice) -> None:
        self._advance, self._scope, self._voice = token2wav.advance, scope, voice
        self._queue = _SILENCE.copy()
        self._memory: Memory = {}
        self._calls = 0

    async def add(self, codes: Sequence[int], is_eager: bool = False, is_last: bool = False) -> Samples:
        """The sound that is ready: whole seconds, unless it is eager or the last."""
        self._queue += codes
        sounds = [NO_SOUND]
        while len(self._queue) >= LOOK_AHEAD + (_FEWEST_CODES if is_eager else CODES_A_SECOND):
            taken = self._queue[: CODES_A_SECOND + LOOK_AHEAD]
            sounds.append(await self._call(taken, is_last=False))
            del self._queue[: len(taken) - LOOK_AHEAD]
        if is_last:
            sounds.append(await self._call(self._queue, is_last=True))
        return np.concatenate(sounds)

    async def _call(self, codes: list[int], is_last: bool) -> Samples:
        call = _Call(self._voice, codes, is_last, self._memory, self._calls)
        self._memory, sound = await self._advance(self._scope, call)
        self._calls += 1
        return sound
