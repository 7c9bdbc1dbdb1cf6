"""Turns a recording, picture or video into the rows that stand for it in a prompt."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from antiphon.kernels.transfer import upload
from antiphon.models.qwen3_omni.audio_encoder import AudioEncoder
from antiphon.nn.qwen_vision import Patches, QwenVision
from antiphon.nn.settings import PIXEL_SETTINGS, require
from antiphon.nn.whisper_encoder import HOP, LOG_MEL_SETTINGS, LogMel
from antiphon.plugin import (
    Audio,
    Encodings,
    Materials,
    Picture,
    Pixels,
    Scope,
    Sight,
    Video,
    content_hash,
    read_json,
)

SIGHT = Sight(image_side=4096, video_side=1280, video_fps=2.0, video_frames=64)
_VIDEO_AREAS = (131_072, 786_432)  # The processor's defaults, which the checkpoint's files leave out
LARGEST_PICTURE = 12_845_056  # Pixels
_FEWEST_SAMPLES = 3 * HOP

Place = tuple[int, int, int]  # Time, height and width


@dataclass(frozen=True)
class Block:
    """Media rows, placed as if they began at position 0."""

    tokens: list[int]
    places: list[Place]
    extent: int  # What follows begins this many positions on.
    digest: bytes
    compute: Callable[[], Awaitable[Tensor]]


def _extent(places: Sequence[Place]) -> int:
    return max(map(max, places)) + 1


def _fit(height: int, width: int, step: int, least: int, most: int) -> tuple[int, int]:
    """Sides in whole steps, with the area in range and the shape nearly kept."""
    rows, columns = round(height / step), round(width / step)
    if rows * columns * step**2 > most:
        shrink = math.sqrt(height * width / most)
        rows, columns = math.floor(height / shrink / step), math.floor(width / shrink / step)
    elif rows * columns * step**2 < least:
        growth = math.sqrt(least / (height * width))
        rows, columns = math.ceil(height * growth / step), math.ceil(width * growth / step)
    longest = most // step**2  # A sliver keeps one row, so its length alone must fit.
    return min(max(rows, 1), longest) * step, min(max(columns, 1), longest) * step


def _interleave(sight: Block, sound: Block) -> Block:
    """Both in order of time. Frames come first where they tie."""
    places, tokens, count = sight.places + sound.places, sight.tokens + sound.tokens, len(sight.tokens)
    order = sorted(range(len(places)), key=lambda index: places[index][0])
    # The reference goes on from the rows that are left over when the other kind has run out.
    last_other = max(at for at, index in enumerate(order) if (index < count) != (order[-1] < count))

    async def compute() -> Tensor:
        seen, heard = await sight.compute(), await sound.compute()
        return torch.cat([seen, pad(heard, (0, seen.shape[1] - heard.shape[1]))])[upload(order, seen.device)]

    places, digest = [places[index] for index in order], content_hash(sight.digest, sound.digest)
    return Block(
        [tokens[index] for index in order], places, _extent(places[last_other + 1 :]), digest, compute
    )


class Encoders:
    def __init__(self, materials: Materials) -> None:
        self._config = config = materials.config.thinker_config
        thinker, vision = materials.checkpoint / "thinker", config.vision_config
        settings = read_json(materials.folder / "preprocessor_config.json")
        require(settings, {**LOG_MEL_SETTINGS, **PIXEL_SETTINGS, "resample": (Image.Resampling.BICUBIC,)})
        self._step = vision.patch_size * vision.spatial_merge_size
        most = min(settings.get("max_pixels", LARGEST_PICTURE), materials.context * self._step**2)
        self._picture_areas = settings.get("min_pixels", 3136), most
        self._log_mel = LogMel(config.audio_config.num_mel_bins)
        self._audio = audio = AudioEncoder(thinker / "audio_tower", config.audio_config)
        largest = 2 * max(most, _VIDEO_AREAS[1]) // vision.patch_size**2
        levels = (settings.get(name, 0.5) for name in ("image_mean", "image_std"))
        self._vision = QwenVision(thinker / "visual", vision, largest, *levels)
        engine = materials.engine
        self._encode_audio = Encodings(engine, "audio encoder", audio, audio.count, audio.batch_rows)
        self._encode_vision = Encodings(engine, "vision encoder", self._vision, len, self._vision.batch_rows)

    def block(self, scope: Scope, part: Audio | Picture | Video) -> Block:
        if isinstance(part, Audio):
            return self._sound(scope, part)
        if isinstance(part, Picture):
            return self._sight(scope, [part.pixels], self._config.image_token_id, self._picture_areas, 0)
        pair_seconds = 2 * part.seconds / len(part.frames)
        sight = self._sight(scope, part.frames, self._config.video_token_id, _VIDEO_AREAS, pair_seconds)
        return _interleave(sight, self._sound(scope, part.sound)) if part.sound else sight

    def _sound(self, scope: Scope, audio: Audio) -> Block:
        samples = np.pad(audio.samples, (0, max(0, _FEWEST_SAMPLES - len(audio.samples))))
        count = self._audio.rows_for(len(samples) // HOP)

        async def compute() -> Tensor:
            windows = self._audio.windows(await asyncio.to_thread(self._log_mel, samples))
            return torch.cat(await asyncio.gather(*(self._encode_audio(scope, each) for each in windows)))

        places = [(index, index, index) for index in range(count)]
        return Block([self._config.audio_token_id] * count, places, count, content_hash(samples), compute)

    def _sight(
        self, scope: Scope, frames: Sequence[Pixels], token: int, areas: tuple[int, int], pair_seconds: float
    ) -> Block:
        height, width = _fit(frames[0].shape[0], frames[0].shape[1], self._step, *areas)
        pairs = [frames[start : start + 2] for start in range(0, len(frames), 2)]
        ticks = pair_seconds * self._config.position_id_per_seconds
        places = [
            (int(pair * ticks + 1e-3), row, column)
            for pair in range(len(pairs))
            for row in range(height // self._step)
            for column in range(width // self._step)
        ]

        def resize(pair: Sequence[Pixels]) -> Patches:
            sized = [
                np.array(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))
                for frame in pair
            ]
            return self._vision.patches(np.stack([sized[0], sized[-1]]))

        async def encode(pair: Sequence[Pixels]) -> Tensor:
            return await self._encode_vision(scope, await asyncio.to_thread(resize, pair))

        async def compute() -> Tensor:
            return torch.cat(await asyncio.gather(*map(encode, pairs)))

        digest = content_hash(repr((token, height, width)).encode(), *map(np.ascontiguousarray, frames))
        return Block([token] * len(places), places, _extent(places), digest, compute)
