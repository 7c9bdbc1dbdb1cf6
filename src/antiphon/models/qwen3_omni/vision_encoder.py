"""A pair of frames to thinker rows, one for each square of merged patches."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from antiphon.kernels.transfer import upload
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.encoder import Encoder
from antiphon.nn.layer import Attention, GeluMlp, Heads, Layer
from antiphon.nn.rotary import Rotary

_EPS = 1e-6


class _Merger:
    def __init__(self, merger: Checkpoint) -> None:
        norm, first, second = merger.norm("ln_q", _EPS), merger.linear("mlp.0"), merger.linear("mlp.2")
        self._widths = len(norm.weight), first.inputs  # Some normalise each patch, and some each square.
        self._norm = merger.backend.compile(lambda ops, x: ops.norm(x, norm))
        self._mlp = merger.backend.compile(
            lambda ops, x: ops.linear(ops.gelu(ops.linear(x, first), tanh=False), second)
        )

    def __call__(self, patches: Tensor) -> Tensor:
        return self._mlp(self._norm(patches.reshape(-1, self._widths[0])).reshape(-1, self._widths[1]))


def _load_layer(block: Checkpoint, config: Any) -> Layer:
    return Layer(
        Heads(config.num_heads, config.num_heads, config.hidden_size // config.num_heads),
        Attention(
            block.norm("norm1", _EPS), block.linear("attn.qkv"), block.linear("attn.proj"), rotary=True
        ),
        block.norm("norm2", _EPS),
        GeluMlp(
            block.linear("mlp.linear_fc1"), block.linear("mlp.linear_fc2"), tanh=config.hidden_act != "gelu"
        ),
    )


class VisionEncoder:
    def __init__(self, visual: Checkpoint, config: Any, max_patches: int) -> None:
        self._patch, self._merged = config.patch_size, config.spatial_merge_size
        self._embed = visual.projection("patch_embed.proj")
        side = math.isqrt(config.num_position_embeddings)
        self._positions = visual.tensor("pos_embed.weight").T.reshape(1, -1, side, side)
        # Half of a head turns with the row, and half with the column.
        half_head = config.hidden_size // config.num_heads // 2
        self._rotary = Rotary(config.rope_parameters, half_head, 0, visual.backend.device)
        layers = [_load_layer(visual / "blocks" / index, config) for index in range(config.depth)]
        taps = [index + 1 for index in config.deepstack_visual_indexes]
        self._encoder = Encoder(layers, None, visual.backend, max_patches, taps)
        self._output = _Merger(visual / "merger")
        self._deepstack = [_Merger(visual / "merger_list" / index) for index in range(len(taps))]

    def _by_square(self, grid: Tensor) -> Tensor:
        """(rows, columns, width) to a list in which each square's patches are together."""
        squares = grid.unflatten(1, (-1, self._merged)).unflatten(0, (-1, self._merged))
        return squares.transpose(1, 2).flatten(0, 3)

    def _prepare(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The patches as rows, and their rotation."""
        patches = frames.unfold(1, self._patch, self._patch).unfold(2, self._patch, self._patch)
        grid = patches.shape[1:3]
        x = self._embed(self._by_square(patches.permute(1, 2, 3, 0, 4, 5).flatten(2)))
        positions = interpolate(self._positions.float(), grid, mode="bilinear", align_corners=True)
        x = x + self._by_square(positions[0].permute(1, 2, 0)).to(x.dtype)
        places = self._by_square(torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"), dim=-1))
        cos, sin = self._rotary.rotation(places).chunk(2, dim=-1)
        return x, upload(torch.cat([cos.flatten(1), sin.flatten(1)], dim=1), x.device)

    def __call__(self, pairs: list[Tensor]) -> list[Tensor]:
        """From normalised (2, height, width, 3) pixels. Each row is followed by its deepstack additions."""
        inputs, rotations = zip(*map(self._prepare, pairs), strict=True)
        lengths = list(map(len, inputs))
        *states, last = self._encoder(torch.cat(inputs), lengths, torch.cat(rotations))
        additions = [merge(state) for merge, state in zip(self._deepstack, states, strict=True)]
        rows = torch.cat([self._output(last), *additions], dim=1)
        return list(rows.split([length // self._merged**2 for length in lengths]))
