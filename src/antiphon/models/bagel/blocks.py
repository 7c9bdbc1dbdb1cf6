"""A picture as the decoder reads it: rows between two markers, which see each other and share a position."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon.engine.owner import Owner
from antiphon.engine.span import Embeds, Mask, Span, content_hash
from antiphon.kernels.transfer import upload
from antiphon.models.bagel.prompts import LATENT_MARK, PICTURE_MARK, token_of
from antiphon.models.bagel.sizes import Resize
from antiphon.models.bagel.vae import STRIDE, Vae
from antiphon.models.bagel.weights import vision_config
from antiphon.models.roles import Materials
from antiphon.nn.siglip import Siglip
from antiphon.types.parts import Pixels


def _square(table: Tensor) -> Tensor:
    return table.unflatten(0, (math.isqrt(len(table)), -1))


class Blocks:
    def __init__(self, materials: Materials, embed: Callable[[Sequence[int]], Tensor]) -> None:
        checkpoint, vision = materials.checkpoint, vision_config(materials.config)
        self.device, self._dtype = checkpoint.backend.device, checkpoint.backend.dtype
        names = "<|vision_start|>", "<|vision_end|>", PICTURE_MARK, LATENT_MARK
        *self._marker_ids, self._patch_id, self._latent_id = (
            token_of(materials.tokenizer, name) for name in names
        )
        self._markers = embed(self._marker_ids)

        self._siglip = Siglip(checkpoint / "vit_model.vision_model", vision, channels_last=True)
        up, down = checkpoint.linear("connector.fc1"), checkpoint.linear("connector.fc2")
        self._connect = checkpoint.backend.compile(
            lambda ops, x: ops.linear(ops.gelu(ops.linear(x, up), True), down)
        )
        self._patch_places = _square(checkpoint.tensor("vit_pos_embed.pos_embed"))
        self._see = materials.engine.add_network(self._see_each, name="vision encoder")

        self.vae = Vae(checkpoint, materials.engine)
        self._latent_places = _square(checkpoint.tensor("latent_pos_embed.pos_embed"))
        # Every denoising step adds their error to the picture, and they are small, so they stay in float32.
        self._layers: dict[str, Any] = {
            name: [checkpoint.tensor(f"{name}.{part}").float() for part in ("weight", "bias")]
            for name in ("vae2llm", "llm2vae", "time_embedder.mlp.0", "time_embedder.mlp.2")
        }
        self.latent_values, half = (
            len(self._layers["llm2vae"][0]),
            self._layers["time_embedder.mlp.0"][0].shape[1] // 2,
        )
        self._frequencies = torch.exp(-math.log(10_000) * torch.arange(half) / half).to(self.device)

        side, patches, patch = STRIDE * len(self._latent_places), len(self._patch_places), vision.patch_size
        self.for_vae = Resize(side, side // 2, STRIDE)
        self.for_vit = Resize(patch * patches, patch * (16 * patches // 70), patch)

    def seen(self, owner: Owner, pixels: Pixels, position: int) -> Span:
        async def compute() -> Tensor:
            return await self._see(owner, await asyncio.to_thread(lambda: self.for_vit(self.for_vae(pixels))))

        count = math.prod(self.for_vit.size(self.for_vae.size(pixels.shape[:2]))) // self.for_vit.stride**2
        return self._block(self._patch_id, count, _lazy(pixels, compute), position)

    def clean(self, owner: Owner, pixels: Pixels, position: int) -> Span:
        """The latent of a picture to edit."""

        async def compute() -> Tensor:
            return self.latent_rows(
                await self.vae.encode(owner, await asyncio.to_thread(self.for_vae, pixels)), 0.0
            )

        count = math.prod(self.for_vae.size(pixels.shape[:2])) // STRIDE**2
        return self._block(self._latent_id, count, _lazy(pixels, compute), position)

    def noisy(self, latent: Tensor, time: float, positions: Sequence[int]) -> list[Span]:
        """The same rows at each of these positions."""
        embeds, count = Embeds(make=lambda: self.latent_rows(latent, time)), math.prod(latent.shape[:2])
        return [self._block(self._latent_id, count, embeds, position) for position in positions]

    def velocity(self, states: Tensor) -> Tensor:
        """From the decoder's states for a noisy block, one row a patch."""
        return self._linear("llm2vae", states[1:-1].float())

    def latent_rows(self, latent: Tensor, time: float) -> Tensor:
        angles, (rows, columns, _) = time * self._frequencies, latent.shape
        hidden = self._linear("time_embedder.mlp.0", torch.cat([angles.cos(), angles.sin()]))
        timed = self._linear("vae2llm", latent) + self._linear("time_embedder.mlp.2", functional.silu(hidden))
        return self._marked(timed + self._latent_places[:rows, :columns])

    def _see_each(self, pictures: list[Pixels]) -> list[Tensor]:
        return [self._patch_rows(each) for each in pictures]

    def _patch_rows(self, pixels: Pixels) -> Tensor:
        (rows, columns), side = (
            (each // self.for_vit.stride for each in pixels.shape[:2]),
            len(self._patch_places),
        )
        places = upload(np.add.outer(np.arange(rows) * side, np.arange(columns)).ravel(), self.device)
        states = self._connect(self._siglip(upload(pixels, self.device) / 127.5 - 1, places))
        return self._marked(states.unflatten(0, (rows, columns)) + self._patch_places[:rows, :columns])

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self._layers[name])

    def _marked(self, grid: Tensor) -> Tensor:
        return torch.cat([self._markers[:1], grid.flatten(0, 1).to(self._dtype), self._markers[1:]])

    def _block(self, stand_in: int, count: int, embeds: Embeds, position: int) -> Span:
        opener, closer = self._marker_ids
        drawn = range(1, 1 + count) if stand_in == self._latent_id else range(0)
        return Span([opener, *[stand_in] * count, closer], embeds, [position] * (count + 2), Mask.FULL, drawn)


def _lazy(pixels: Pixels, compute: Callable[[], Awaitable[Tensor]]) -> Embeds:
    return Embeds(compute=compute, digest=content_hash(np.ascontiguousarray(pixels)))
