"""FLUX's autoencoder: pixels to patches of a latent, and back."""

import asyncio
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.kernels.filters import Filter
from antiphon.kernels.transfer import upload
from antiphon.nn.checkpoint import Checkpoint
from antiphon.plugin import Engine, Pixels, Scope, on_all_cores

STRIDE = 16  # Pixels along a patch: two latents of eight
_SCALE, _SHIFT = 0.3611, 0.1159


def _convolution(checkpoint: Checkpoint, stride: int = 1) -> Filter:
    weight = checkpoint.read("weight")
    padding = weight.shape[-1] // 2 if stride == 1 else 0
    return checkpoint.backend.filters.convolution(weight, checkpoint.read("bias"), stride, padding)


def _doubling(checkpoint: Checkpoint) -> Filter:
    """Repeats each pixel and convolves. Weights that would meet the same pixel are added, so 4 do for 9."""
    weight = functional.pad(checkpoint.read("weight").float(), (1, 1, 1, 1))
    merged = weight.unfold(2, 2, 1).unfold(3, 2, 1).sum(dim=(4, 5)).flip(2, 3).transpose(0, 1)
    return checkpoint.backend.filters.transposed(merged, checkpoint.read("bias"), stride=2, padding=1)


def _norm(checkpoint: Checkpoint, silu: bool) -> Filter:
    weight, bias = checkpoint.read("weight"), checkpoint.read("bias")
    return checkpoint.backend.filters.group_norm(weight, bias, 32, 1e-6, silu)


def _activated(checkpoint: Checkpoint, suffix: str) -> Filter:
    norm = _norm(checkpoint / f"norm{suffix}", silu=True)
    convolve = _convolution(checkpoint / f"conv{suffix}")
    return lambda x: convolve(norm(x))


def _block(block: Checkpoint) -> Filter:
    first, second = _activated(block, "1"), _activated(block, "2")
    shortcut = _convolution(block / "nin_shortcut") if "nin_shortcut.weight" in block else None
    return lambda x: second(first(x)).add_(shortcut(x) if shortcut else x)


def _attention(checkpoint: Checkpoint) -> Filter:
    norm, output = _norm(checkpoint / "norm", silu=False), _convolution(checkpoint / "proj_out")
    projections = [_convolution(checkpoint / name) for name in "qkv"]

    def attend(x: Tensor) -> Tensor:
        normed = norm(x)
        queries, keys, values = (each(normed).flatten(2).mT[None].contiguous() for each in projections)
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        return x + output(attended[0].mT.reshape(x.shape))

    return attend


def _middle(middle: Checkpoint) -> list[Filter]:
    return [_block(middle / "block_1"), _attention(middle / "attn_1"), _block(middle / "block_2")]


def _level(level: Checkpoint) -> Iterator[Filter]:
    yield from map(_block, (level / "block").numbered("conv1.weight"))
    if "downsample.conv.weight" in level:
        halve = _convolution(level / "downsample.conv", stride=2)
        yield lambda x: halve(functional.pad(x, (0, 1, 0, 1)))
    if "upsample.conv.weight" in level:
        yield _doubling(level / "upsample.conv")


def _half(half: Checkpoint, direction: str) -> list[Filter]:
    levels = (half / direction).numbered("block.0.conv1.weight")
    filters = [each for level in levels[:: 1 if direction == "down" else -1] for each in _level(level)]
    body = filters + _middle(half / "mid") if direction == "down" else _middle(half / "mid") + filters
    return [_convolution(half / "conv_in"), *body, _activated(half, "_out")]


class Vae:
    """Runs a block at a time, since the whole can take longer than a denoising step, and text must go on."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, encodes: bool, decodes: bool) -> None:
        self._device, self._dtype = checkpoint.backend.device, checkpoint.backend.dtype
        self._encoder = _half(checkpoint / "encoder", "down") if encodes else []
        self._decoder = _half(checkpoint / "decoder", "up") if decodes else []
        self._advance = engine.add_network(on_all_cores(self._apply), name="VAE")
        self._turn = asyncio.Lock()  # A large picture's activations take gigabytes.

    @staticmethod
    def _apply(work: list[tuple[Filter, Tensor]]) -> list[Tensor]:
        return [apply(x) for apply, x in work]

    async def _run(self, scope: Scope, filters: list[Filter], x: Tensor) -> Tensor:
        """Both sides are shaped (height, width, channels)."""
        assert filters, "This half is on another worker."
        async with self._turn:
            x = x.to(self._dtype).permute(2, 0, 1).contiguous()[None]
            for apply in filters:
                x = await self._advance(scope, (apply, x))
        return x[0].permute(1, 2, 0).float()

    async def encode(self, scope: Scope, pixels: Pixels) -> Tensor:
        """(rows, columns, values). The authors sample the latent; its mean can be repeated, and so cached."""
        moments = await self._run(scope, self._encoder, upload(pixels, self._device) / 127.5 - 1)
        mean, _ = moments.chunk(2, -1)
        latent = _SCALE * (mean - _SHIFT)
        return latent.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).transpose(1, 2).flatten(2)

    async def decode(self, scope: Scope, patches: Tensor) -> Pixels:
        latent = patches.unflatten(2, (2, 2, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        picture = await self._run(scope, self._decoder, latent / _SCALE + _SHIFT)
        return ((picture / 2 + 0.5).clamp(0, 1) * 255).to(torch.uint8).contiguous().cpu().numpy()
