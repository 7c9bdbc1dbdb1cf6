"""Loads SmolVLM, and expands each `<image>` of a prompt into the rows of its tiles."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from antiphon.kernels.transfer import upload
from antiphon.models.smolvlm.tiling import Tiling
from antiphon.nn.encoder import encoder_parameters
from antiphon.nn.llama import load_decoder
from antiphon.nn.settings import PIXEL_SETTINGS, require
from antiphon.nn.siglip import Siglip
from antiphon.nn.work import Work, mapped, singly
from antiphon.plugin import (
    Embeds,
    Encodings,
    Footprint,
    InvalidRequest,
    LanguageModel,
    Materials,
    Media,
    Part,
    Picture,
    Pixels,
    Scope,
    Sight,
    Span,
    Video,
    content_hash,
    decoder_footprint,
    read_json,
)

_FENCE = "<fake_token_around_image>"
_VIDEO_FPS, _VIDEO_FRAMES = 1.0, 8  # Each frame costs as much as a picture.


def footprint(config: Any) -> Footprint:
    vision = config.vision_config
    encoder = encoder_parameters(vision.num_hidden_layers, vision.hidden_size, vision.intermediate_size)
    connector = config.scale_factor**2 * vision.hidden_size * config.text_config.hidden_size
    return decoder_footprint(config.text_config, encoder + connector)


class SmolVlm(LanguageModel):
    def __init__(self, materials: Materials) -> None:
        config, checkpoint = materials.config, materials.checkpoint
        super().__init__(
            materials, load_decoder(checkpoint, "model.text_model", config.text_config, materials.context)
        )
        self._vision = Siglip(checkpoint / "model.vision_model", config.vision_config)
        self._project = checkpoint.projection("model.connector.modality_projection.proj")
        self._encode = Encodings(materials.engine, "vision encoder", singly(self._rows), self._vision.count)
        self._backend, self._width = checkpoint.backend, config.text_config.hidden_size

        settings = read_json(materials.folder / "preprocessor_config.json")
        require(settings, PIXEL_SETTINGS)
        side = config.vision_config.image_size
        longest = settings.get("size", {}).get("longest_edge", 4 * side)
        resample = Image.Resampling(settings.get("resample", Image.Resampling.LANCZOS))
        self._tiling = Tiling(side, longest, resample)
        self._mean, self._deviation = (
            torch.tensor(settings.get(name, 0.5), device=self._backend.device)
            for name in ("image_mean", "image_std")
        )
        self._merged = config.scale_factor  # Squares of this many patches a side become one row.
        self._rows_a_side = side // config.vision_config.patch_size // self._merged
        self._image_token: int = config.image_token_id
        self.sight = Sight(longest, side, _VIDEO_FPS, _VIDEO_FRAMES)

    def content(self, parts: Sequence[Part]) -> Any:
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
        ]

    def spans(self, scope: Scope, tokens: Sequence[int], media: Sequence[Media]) -> list[Span]:
        visuals = [part for part in media if isinstance(part, Picture | Video)]
        if not visuals:
            return [Span(tokens)]
        marks = [index for index, token in enumerate(tokens) if token == self._image_token]
        if len(marks) != len(visuals):
            message = f"The prompt has {len(marks)} <image> marks for {len(visuals)} pictures and videos."
            raise InvalidRequest(message, "prompt")
        spans, start = [], 0
        for mark, visual in zip(marks, visuals, strict=True):
            spans.append(Span(tokens[start:mark]))
            for picture in [visual] if isinstance(visual, Picture) else map(Picture, visual.frames):
                spans += self._picture_spans(scope, picture)
            start = mark + 1
        return [*spans, Span(tokens[start:])]

    def _picture_spans(self, scope: Scope, picture: Picture) -> list[Span]:
        columns, rows = self._tiling.grid(picture.pixels) if picture.high_detail else (0, 0)
        pads = "<image>" * self._rows_a_side**2
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{pads}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + "\n" * bool(rows) + f"{_FENCE}<global-img>{pads}{_FENCE}"
        digest = content_hash(np.ascontiguousarray(picture.pixels), bytes([picture.high_detail]))
        tiles: list[Pixels] = []
        cutting = asyncio.Lock()

        async def embed(index: int) -> Tensor:
            async with cutting:
                if not tiles:
                    tiles.extend(
                        await asyncio.to_thread(self._tiling.cut, picture.pixels, picture.high_detail)
                    )
            return await self._encode(scope, tiles[index])

        spans = []
        runs = groupby(self.tokenizer.encode(text), lambda token: token == self._image_token)
        for index, (is_tile, run) in enumerate(runs):  # Text and tiles take turns.
            embeds = Embeds(compute=partial(embed, index // 2), digest=digest + bytes([index]))
            spans.append(Span(list(run), embeds if is_tile else None))
        return spans

    def _rows(self, tile: Pixels) -> Work[Tensor]:
        side, merged = self._rows_a_side, self._merged
        pixels = (upload(tile, self._backend.device) / 255 - self._mean) / self._deviation
        patches = yield from self._vision(pixels)
        squares = patches.view(side, merged, side, merged, -1).transpose(1, 2).reshape(side * side, -1)
        return (yield from mapped(self._backend, self._project, squares, squares.shape[1] * self._width))


load = SmolVlm
