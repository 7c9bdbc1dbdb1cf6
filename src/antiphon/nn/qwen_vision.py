"""Qwen's vision tower: a pair of frames to one row for each square of merged patches."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.transfer import upload
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.encoder import Encoder
from antiphon.nn.layer import Attention, GeluMlp, Heads, Layer
from antiphon.nn.rotary import Rotary
from antiphon.nn.settings import EXACT_GELU, TANH_GELU, Supported, require
from antiphon.nn.work import Work, by_rows, products, step_products
from antiphon.protocol.parts import Pixels

_SUPPORTED: Supported = {
    "hidden_act": EXACT_GELU + TANH_GELU,
    "in_channels": (3,),
    "temporal_patch_size": (2,),
}
_EPS = 1e-6
_UPLOADED_PATCHES = 8192  # In a step, since the host must copy them, however fast the device


@dataclass(frozen=True, eq=False)
class Patches:
    """Those of each square are together."""

    pixels: Tensor  # (patches, 3, values), in bytes
    places: Tensor  # (patches, 2): the row and the column
    ends: Tensor  # The last row and column, for each patch

    def __len__(self) -> int:
        return len(self.pixels)


class _Merger:
    def __init__(self, merger: Checkpoint) -> None:
        norm = merger.norm("ln_q", _EPS)
        mlp = GeluMlp(merger.linear("mlp.0"), merger.linear("mlp.2"), tanh=False)
        self._widths = len(norm.weight), mlp.up.inputs  # Some normalise each patch, and some each square.
        self.products = products(mlp.up, mlp.down)
        self._norm = merger.backend.compile(lambda ops, x: ops.norm(x, norm))
        self._mlp = merger.backend.compile(mlp.forward)

    def __call__(self, patches: Tensor) -> Tensor:
        return self._mlp(self._norm(patches.reshape(-1, self._widths[0])).reshape(-1, self._widths[1]))


def _load_layer(block: Checkpoint, config: Any) -> Layer:
    up, down = block.linear("mlp.linear_fc1"), block.linear("mlp.linear_fc2")
    qkv, output = block.linear("attn.qkv"), block.linear("attn.proj")
    return Layer(
        Heads(config.num_heads, config.num_heads, config.hidden_size // config.num_heads),
        Attention(block.norm("norm1", _EPS), qkv, output, rotary=True),
        block.norm("norm2", _EPS),
        GeluMlp(up, down, tanh=config.hidden_act in TANH_GELU),
    )


class QwenVision:
    def __init__(self, visual: Checkpoint, config: Any, max_patches: int, mean: Any, deviation: Any) -> None:
        require(config, _SUPPORTED)
        require(config.rope_parameters, {"rope_type": ("axial", "default")})
        self._backend = backend = visual.backend
        self._mean, self._deviation = (
            torch.tensor(each).reshape(-1, 1).to(backend.device) for each in (mean, deviation)
        )
        self._patch, self._merged = config.patch_size, config.spatial_merge_size
        self._embed = visual.projection("patch_embed.proj")
        self._side = math.isqrt(config.num_position_embeddings)
        self._positions = visual.tensor("pos_embed.weight")
        # Half of a head turns with the row, and half with the column.
        half_head = config.hidden_size // config.num_heads // 2
        self._rotary = Rotary(config.rope_parameters | {"rope_type": "default"}, half_head, 0, backend.device)
        layers = [_load_layer(visual / "blocks" / index, config) for index in range(config.depth)]
        taps = [index + 1 for index in config.deepstack_visual_indexes]
        self._encoder = Encoder(layers, None, backend, max_patches, taps)
        self.batch_rows = self._encoder.batch_rows
        deepstack = (_Merger(visual / "merger_list" / index) for index in range(len(taps)))
        self._mergers = [_Merger(visual / "merger"), *deepstack]

    def _by_square(self, grid: Tensor) -> Tensor:
        """(rows, columns, ...) to a list in which each square's patches are together."""
        squares = grid.unflatten(1, (-1, self._merged)).unflatten(0, (-1, self._merged))
        return squares.transpose(1, 2).flatten(0, 3)

    def patches(self, pair: Pixels) -> Patches:
        """Of (2, height, width, 3) pixels. This is for a thread."""
        cut = torch.from_numpy(pair).unfold(1, self._patch, self._patch).unfold(2, self._patch, self._patch)
        grid = cut.shape[1:3]
        places = self._by_square(torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"), dim=-1))
        pixels = self._by_square(cut.permute(1, 2, 3, 0, 4, 5)).flatten(2)
        return Patches(pixels, places, places[-1].expand_as(places))

    def _position(self, places: Tensor, ends: Tensor) -> Tensor:
        """The table is stretched over the picture, corner to corner, and read bilinearly."""
        device, last = self._backend.device, self._side - 1
        exact = last / ends.clamp_min(1) * places
        before = exact.long().clamp_max(last)
        rows, columns = torch.stack([before, (before + 1).clamp_max(last)]).unbind(2)
        corners = self._positions[upload(rows[:, None] * self._side + columns, device)].float()
        down, across = upload(exact - before, device).split(1, dim=1)
        above, below = corners[:, 0].lerp(corners[:, 1], across)
        return above.lerp(below, down)

    def __call__(self, pairs: list[Patches]) -> Work[list[Tensor]]:
        """Each row is followed by its deepstack additions."""
        backend, lengths, square = self._backend, list(map(len, pairs)), self._merged**2
        pixels = torch.cat([each.pixels for each in pairs]) if pairs[1:] else pairs[0].pixels
        places, ends = torch.cat([each.places for each in pairs]), torch.cat([each.ends for each in pairs])

        def embed(rows: slice) -> Tensor:
            normalised = (upload(pixels[rows], backend.device) / 255 - self._mean) / self._deviation
            x = self._embed(normalised.flatten(1))
            return x + self._position(places[rows], ends[rows]).to(x.dtype)

        def rotate(rows: slice) -> Tensor:
            cos, sin = self._rotary.rotation(places[rows]).chunk(2, dim=-1)
            return upload(torch.cat([cos.flatten(1), sin.flatten(1)], dim=1), backend.device)

        def merge(squares: slice) -> Tensor:
            rows = slice(squares.start * square, squares.stop * square)
            inputs = zip(self._mergers, [last, *tapped], strict=True)
            return torch.cat([merger(states[rows]) for merger, states in inputs], dim=1)

        copying = step_products(backend) // _UPLOADED_PATCHES + 1
        embedding = pixels[0].numel() * self._positions.shape[1]
        rotation = yield from by_rows(backend, rotate, len(pixels), copying)
        x = yield from by_rows(backend, embed, len(pixels), copying + embedding)
        *tapped, last = yield from self._encoder(x, lengths, rotation)
        cost = sum(merger.products for merger in self._mergers)
        merged = yield from by_rows(backend, merge, len(pixels) // square, cost)
        return list(merged.split([length // square for length in lengths]))
