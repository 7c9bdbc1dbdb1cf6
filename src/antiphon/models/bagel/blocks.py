"""A picture as the decoder reads it: rows between two markers, which see each other and share a position."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon.models.bagel.prompts import LATENT_MARK, PICTURE_MARK, token_of
from antiphon.models.bagel.vae import STRIDE, Vae
from antiphon.models.bagel.weights import DENOISING
from antiphon.plugin import Embeds, Mask, Materials, Span, Tokenizer


def square(table: Tensor) -> Tensor:
    return table.unflatten(0, (math.isqrt(len(table)), -1))


def marker_ids(tokenizer: Tokenizer) -> list[int]:
    return [token_of(tokenizer, name) for name in ("<|vision_start|>", "<|vision_end|>")]


class PictureBlocks:
    def __init__(self, materials: Materials, markers: Tensor) -> None:
        """`markers` holds the embeddings of `marker_ids`."""
        checkpoint, tokenizer = materials.checkpoint, materials.tokenizer
        self.device, self._dtype = checkpoint.backend.device, checkpoint.backend.dtype
        self._marker_ids, self._markers = marker_ids(tokenizer), markers
        self._patch_id, self._latent_id = (token_of(tokenizer, name) for name in (PICTURE_MARK, LATENT_MARK))
        holds = materials.flags.placement.holds
        self.vae = Vae(checkpoint, materials.engine, encodes=holds(0), decodes=holds(DENOISING))
        self._latent_places = square(checkpoint.tensor("latent_pos_embed.pos_embed"))
        self.longest_side = STRIDE * len(self._latent_places)
        # Every denoising step adds their error to the picture, and they are small, so they stay in float32.
        self._layers: dict[str, Any] = {
            name: [checkpoint.tensor(f"{name}.{part}").float() for part in ("weight", "bias")]
            for name in ("vae2llm", "llm2vae", "time_embedder.mlp.0", "time_embedder.mlp.2")
        }
        self.latent_values = len(self._layers["llm2vae"][0])
        half = self._layers["time_embedder.mlp.0"][0].shape[1] // 2
        self._frequencies = torch.exp(-math.log(10_000) * torch.arange(half) / half).to(self.device)

    def noisy(self, latent: Tensor, time: float, positions: Sequence[int]) -> list[Span]:
        """The same rows at each of these positions."""
        embeds, count = Embeds(make=lambda: self.latent_rows(latent, time)), math.prod(latent.shape[:2])
        span = self.span(count, embeds, 0, is_latent=True)
        # A list is slow to read.
        places: list[Any] = [np.full(count + 2, position) for position in positions]
        return [replace(span, positions=each) for each in places]

    def velocity(self, states: Tensor) -> Tensor:
        """From the decoder's states for a noisy block, one row a patch."""
        return self._linear("llm2vae", states[1:-1].float())

    def latent_rows(self, latent: Tensor, time: float) -> Tensor:
        angles, (rows, columns, _) = time * self._frequencies, latent.shape
        hidden = self._linear("time_embedder.mlp.0", torch.cat([angles.cos(), angles.sin()]))
        timed = self._linear("vae2llm", latent) + self._linear("time_embedder.mlp.2", functional.silu(hidden))
        return self.marked(timed + self._latent_places[:rows, :columns])

    def marked(self, grid: Tensor) -> Tensor:
        return torch.cat([self._markers[:1], grid.flatten(0, 1).to(self._dtype), self._markers[1:]])

    def span(self, count: int, embeds: Embeds, position: int, is_latent: bool) -> Span:
        opener, closer = self._marker_ids
        stand_in, drawn = (self._latent_id, range(1, 1 + count)) if is_latent else (self._patch_id, range(0))
        return Span([opener, *[stand_in] * count, closer], embeds, [position] * (count + 2), Mask.FULL, drawn)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self._layers[name])
