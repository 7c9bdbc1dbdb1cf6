"""Speech codes to sound, in the voice of a recording: all at once, or as a stream."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import yaml
from torch import Tensor
from torch.nn.functional import pad

from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.transfer import upload
from antiphon.models.minicpm_o.conformer import CONFORMER_SETTINGS, LOOK_AHEAD
from antiphon.models.minicpm_o.features import CODES_A_SECOND, FRAME
from antiphon.models.minicpm_o.flow import MAX_STREAMS, MelFlow, cached_frames
from antiphon.models.minicpm_o.hift import Hift
from antiphon.models.minicpm_o.shapes import token2wav_shapes
from antiphon.models.minicpm_o.speakers import Speakers
from antiphon.models.minicpm_o.streams import Memory, Past
from antiphon.models.minicpm_o.voices import VoiceEncoder, VoicePrompt
from antiphon.models.minicpm_o.weights import Pickled
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.settings import require
from antiphon.plugin import (
    VOICE_SECONDS,
    Materials,
    RandomTensors,
    Samples,
    Scope,
    choose_backend,
    explaining,
    on_all_cores,
)

NO_SOUND: Samples = np.zeros(0, np.float32)
_SILENCE = [4218] * LOOK_AHEAD
_FEWEST_CODES = 5  # That a call may advance by
_OVERLAP_FRAMES = 8
_OVERLAP = _OVERLAP_FRAMES * FRAME
_USUAL_FRAMES = _OVERLAP_FRAMES + 2 * CODES_A_SECOND  # Of a call in the middle of a stream
_SEAM = "mel", "source", "sound"  # What joins one call's sound to the next


@dataclass(frozen=True, eq=False)
class _Chunk:
    voice: VoicePrompt
    codes: Sequence[int]
    is_last: bool
    memory: Memory  # Empty at a stream's start, and only `_SEAM` after it gave way
    count: int  # Of the stream's earlier calls


class Token2Wav:
    def __init__(self, materials: Materials) -> None:
        flags, folder, engine = materials.flags, materials.folder / "assets/token2wav", materials.engine
        # In float32, as its makers run it, whatever the other networks' precision
        if isinstance(backend := materials.checkpoint.backend, CpuBackend):
            backend = backend.unquantised()
        else:
            backend = choose_backend(replace(flags, dtype="float32", quantization="none"), 1)
        self._device = device = backend.device
        path, is_dummy = folder / "flow.yaml", flags.load_format == "dummy"
        with explaining(f"{path} could not be read"):
            settings = yaml.load(path.read_bytes(), yaml.BaseLoader)["flow"]  # No tag is obeyed.
            require(settings["encoder"], CONFORMER_SETTINGS)
            guidance = float(settings["decoder"]["inference_cfg_rate"])
            random = RandomTensors(settings, backend, token2wav_shapes) if is_dummy else None
        self.flow = MelFlow(Checkpoint(random or Pickled(folder / "flow.pt"), backend), guidance)
        self.hift = Hift(Checkpoint(random or Pickled(folder / "hift.pt"), backend))
        self.voices = VoiceEncoder(folder.parent, device, is_dummy)
        # On a GPU, the footprint has already counted one speaker in the longest voice.
        counted = [] if device.type == "cpu" else [2 * CODES_A_SECOND * VOICE_SECONDS[1]]
        budget = materials.speakers_bytes + self.flow.held_bytes(counted, counted)
        self.speakers = Speakers(budget, self._held_bytes)
        self._filter_usual = backend.replaying(self.hift.filter, MAX_STREAMS)
        self._fades = torch.hamming_window(2 * _OVERLAP, periodic=False, device=device).chunk(2)
        self._whole = engine.add_network(on_all_cores(self._run_whole), name="vocoder")
        # On a CPU a batch is no faster, and its sums would depend on who else is speaking.
        most_streams = 1 if device.type == "cpu" else MAX_STREAMS
        self.advance = engine.add_network(
            on_all_cores(self._run_calls), most_streams, name="streaming vocoder"
        )

    async def whole(self, scope: Scope, voice: VoicePrompt, codes: Sequence[int]) -> Samples:
        return await self._whole(scope, (voice, codes)) if codes else NO_SOUND

    def _held_bytes(self, streams: list[VoicePrompt], primed: set[VoicePrompt]) -> int:
        return self.flow.held_bytes([len(each.mel) for each in streams], [len(each.mel) for each in primed])

    def _read_voice(self, voice: VoicePrompt, codes: Sequence[int], past: Past) -> Tensor:
        given = upload([[*voice.codes, *codes]], self._device)
        return self.flow(given, voice.speaker[None], voice.mel, past, 0, is_last=not past.new)

    def _run_whole(self, items: list[tuple[VoicePrompt, Sequence[int]]]) -> list[Samples]:
        [(voice, codes)] = items
        known = len(voice.mel)
        mel = self._read_voice(voice, codes, Past([{}], known, goes_on=False))[:, known:].mT
        [[sound]] = self.hift.filter(mel, self.hift.source(mel, [0]))
        return [sound.cpu().numpy()]

    def _primed(self, voice: VoicePrompt) -> Memory:
        if not voice.primed:
            past = Past([{}], len(voice.mel), goes_on=True)
            self._read_voice(voice, _SILENCE, past)
            [voice.primed] = past.new
        return voice.primed

    def _run_calls(self, calls: list[_Chunk]) -> list[tuple[Memory, Samples]]:
        alike: defaultdict[tuple[int, ...], list[_Chunk]] = defaultdict(list)
        for call in calls:
            past = cached_frames(call.memory), bool(call.memory)
            alike[len(call.voice.mel), len(call.codes), call.is_last, *past].append(call)
        results = {
            call: result
            for batch in alike.values()
            for call, result in zip(batch, self._run_alike(batch), strict=True)
        }
        return [(results[call][0], results[call][1].cpu().numpy()) for call in calls]

    def _run_alike(self, calls: list[_Chunk]) -> list[tuple[Memory, Tensor]]:
        first, has_cache = calls[0], cached_frames(calls[0].memory)
        memories = [call.memory if has_cache else self._primed(call.voice) | call.memory for call in calls]
        past = Past(memories, len(first.voice.mel), goes_on=not first.is_last)
        codes = upload([call.codes for call in calls], self._device)
        speakers = torch.stack([call.voice.speaker for call in calls])
        mel = self.flow(codes, speakers, first.voice.mel[:0], past, cached_frames(memories[0]), first.is_last)
        mel = torch.cat([*past.get("mel"), mel.mT], dim=2)
        source = self.hift.source(mel, [call.count for call in calls])
        for earlier in past.get("source"):
            source[:, :_OVERLAP] = earlier
        [sound] = (self._filter_usual if mel.shape[2] == _USUAL_FRAMES else self.hift.filter)(mel, source)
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

    def __init__(self, token2wav: Token2Wav, scope: Scope, voice: VoicePrompt) -> None:
        self._advance, self._speakers = token2wav.advance, token2wav.speakers
        self._scope, self.voice = scope, voice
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
            self.close()
        return np.concatenate(sounds)

    def forget(self) -> None:
        self._memory = {key: self._memory[key] for key in _SEAM if key in self._memory}

    def close(self) -> None:
        self._speakers.leave(self)

    async def _call(self, codes: list[int], is_last: bool) -> Samples:
        async with self._speakers.calling(self):
            call = _Chunk(self.voice, codes, is_last, self._memory, self._calls)
            self._memory, sound = await self._advance(self._scope, call)
        self._calls += 1
        return sound
