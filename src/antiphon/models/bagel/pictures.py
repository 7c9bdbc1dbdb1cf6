"""Reads a picture that was given: through SigLIP to see it, and through the VAE to edit it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image
from torch import Tensor

from antiphon.kernels.transfer import upload
from antiphon.models.bagel.blocks import PictureBlocks, square
from antiphon.models.bagel.vae import STRIDE
from antiphon.models.bagel.weights import vision_config
from antiphon.nn.layer import GeluMlp
from antiphon.nn.siglip import Siglip
from antiphon.nn.work import Work, mapped, products, singly
from antiphon.plugin import Embeds, Encodings, Materials, Pixels, Scope, Span, content_hash

Size = tuple[int, int]  # Height, width
_MAX_AREA = 14 * 14 * 9 * 1024


@dataclass(frozen=True)
class Resize:
    """The authors' rule."""

    longest: int
    shortest: int
    stride: int

    def size(self, size: Size) -> Size:
        size = self._scaled(size, max(min(self.longest / max(size), 1), self.shortest / min(size)))
        if (area := size[0] * size[1]) > _MAX_AREA:
            size = self._scaled(size, _MAX_AREA / area)  # With no square root, as the authors have it
        return self._scaled(size, self.longest / max(size)) if max(size) > self.longest else size

    def _scaled(self, size: Size, scale: float) -> Size:
        height, width = (max(1, round(round(side * scale) / self.stride)) * self.stride for side in size)
        return height, width

    def __call__(self, pixels: Pixels) -> Pixels:
        height, width = self.size(pixels.shape[:2])
        return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))


class Pictures:
    def __init__(self, materials: Materials, blocks: PictureBlocks) -> None:
        checkpoint, vision, self._blocks = materials.checkpoint, vision_config(materials.config), blocks
        self._siglip = Siglip(checkpoint / "vit_model.vision_model", vision, channels_last=True)
        mlp = GeluMlp(checkpoint.linear("connector.fc1"), checkpoint.linear("connector.fc2"), tanh=True)
        connect = checkpoint.backend.compile(mlp.forward)
        self._connect = partial(mapped, checkpoint.backend, connect, cost=products(mlp.up, mlp.down))
        self._places = square(checkpoint.tensor("vit_pos_embed.pos_embed"))
        self._see = Encodings(materials.engine, "vision encoder", singly(self._rows), self._siglip.count)
        side, patches, patch = blocks.longest_side, len(self._places), vision.patch_size
        self.for_vae = Resize(side, side // 2, STRIDE)
        self.for_vit = Resize(patch * patches, patch * (16 * patches // 70), patch)

    def seen(self, scope: Scope, pixels: Pixels, position: int) -> Span:
        async def compute() -> Tensor:
            return await self._see(scope, await asyncio.to_thread(lambda: self.for_vit(self.for_vae(pixels))))

        count = math.prod(self.for_vit.size(self.for_vae.size(pixels.shape[:2]))) // self.for_vit.stride**2
        return self._blocks.span(count, _lazy(pixels, compute), position, is_latent=False)

    def clean(self, scope: Scope, pixels: Pixels, position: int) -> Span:
        """The latent of a picture to edit."""

        async def compute() -> Tensor:
            latent = await self._blocks.vae.encode(scope, await asyncio.to_thread(self.for_vae, pixels))
            return self._blocks.latent_rows(latent, 0.0)

        count = math.prod(self.for_vae.size(pixels.shape[:2])) // STRIDE**2
        return self._blocks.span(count, _lazy(pixels, compute), position, is_latent=True)

    def _rows(self, pixels: Pixels) -> Work[Tensor]:
        rows, columns = (each // self.for_vit.stride for each in pixels.shape[:2])
        side, device = len(self._places), self._blocks.device
        places = upload(np.add.outer(np.arange(rows) * side, np.arange(columns)).ravel(), device)
        states = yield from self._siglip(upload(pixels, device) / 127.5 - 1, places)
        states = yield from self._connect(states)
        return self._blocks.marked(states.unflatten(0, (rows, columns)) + self._places[:rows, :columns])


def _lazy(pixels: Pixels, compute: Callable[[], Awaitable[Tensor]]) -> Embeds:
    return Embeds(compute=compute, digest=content_hash(np.ascontiguousarray(pixels)))
