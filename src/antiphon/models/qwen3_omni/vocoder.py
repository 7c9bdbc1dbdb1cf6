"""Code2wav: frames of codes to samples. It carries its state, so pieces join with no seam."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon.kernels.filters import Filter
from antiphon.kernels.ops import Ops
from antiphon.kernels.reference import rotate_halves
from antiphon.kernels.transfer import upload
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.layer import Attention, GatedMlp, GeluMlp, Layer
from antiphon.nn.llama import heads_of
from antiphon.nn.rotary import Rotary
from antiphon.nn.settings import SILU, require
from antiphon.plugin import Samples

MAX_CHUNK = 25  # Frames in one call
MAX_BATCH = 4  # Its graphs keep a batch's memory, which a small card needs for the cache.
_PIECE = 5  # Frames that a CPU takes through the fastest rates at once. They then stay in its cache.

Tails = dict[object, Tensor]  # For each layer and convolution, the inputs that its next call needs again
Step = Callable[[Tensor, Tails], Tensor]  # On (batch, channels, time)


@dataclass(frozen=True, eq=False)
class VocoderState:
    frames: int = 0
    tails: Tensor | None = None  # End to end


Chunk = tuple[VocoderState, list[list[int]]]  # What came before, and the next frames


def _chain(*steps: Step) -> Step:
    def run(x: Tensor, tails: Tails) -> Tensor:
        for step in steps:
            x = step(x, tails)
        return x

    return run


def _in_pieces(step: Step, length: int) -> Step:
    return lambda x, tails: torch.cat([step(piece, tails) for piece in x.split(length, dim=2)], dim=2)


def _causal(weights: Checkpoint, dilation: int = 1, is_depthwise: bool = False) -> Step:
    filters, weight = weights.backend.filters, weights.read("conv.weight")
    reach = (weight.shape[2] - 1) * dilation
    if is_depthwise:
        own = {name: weights.tensor(f"conv.{name}") for name in ("weight", "bias")}
        convolve: Filter = partial(
            functional.conv1d, weight=own["weight"], bias=own["bias"], groups=len(weight)
        )
    else:
        convolve = filters.convolution(weight, weights.read("conv.bias"), dilation=dilation)

    def run(x: Tensor, tails: Tails) -> Tensor:
        x = filters.joined(tails[run] if run in tails else x.new_zeros(*x.shape[:2], reach), x)
        tails[run] = x[:, :, -reach:].clone()
        return convolve(x)

    return run if reach else lambda x, _: convolve(x)


def _upsample(weights: Checkpoint, stride: int) -> Step:
    """Outputs that lack one of their inputs are trimmed, at both ends."""
    filters, weight = weights.backend.filters, weights.read("conv.weight")
    overlap = weight.shape[2] - stride
    convolve = filters.transposed(weight, weights.read("conv.bias"), stride, padding=overlap)

    def run(x: Tensor, tails: Tails) -> Tensor:
        x = filters.joined(tails[run], x) if run in tails else x
        tails[run] = x[:, :, x.shape[2] - overlap // stride :].clone()
        return convolve(x)

    return run


def _snake(weights: Checkpoint) -> Step:
    rate, gain = weights.tensor("alpha").exp(), 1 / (weights.tensor("beta").exp() + 1e-9)
    snake = weights.backend.filters.snake(rate, gain)
    return lambda x, _: snake(x)


def _residual(unit: Checkpoint, dilation: int) -> Step:
    inner = _chain(
        _snake(unit / "act1"),
        _causal(unit / "conv1", dilation),
        _snake(unit / "act2"),
        _causal(unit / "conv2"),
    )
    return lambda x, tails: inner(x, tails).add_(x)


def _block(block: Checkpoint, rate: int) -> Step:
    units = (_residual(block / place, dilation) for place, dilation in enumerate((1, 3, 9), 2))
    return _chain(_snake(block / 0), _upsample(block / 1, rate), *units)


def _conv_next(block: Checkpoint) -> Step:
    mix, norm = _causal(block / "dwconv", is_depthwise=True), block.norm("norm", 1e-6)
    inner, gain = GeluMlp(block.linear("pwconv1"), block.linear("pwconv2"), tanh=False), block.tensor("gamma")
    mlp = block.backend.compile(lambda ops, x: inner.forward(ops, ops.norm(x, norm)))
    return lambda x, tails: x + (gain * mlp(mix(x, tails).mT.flatten(0, 1))).view_as(x.mT).mT


def _load_layer(layer: Checkpoint, config: Any) -> Layer:
    def scaled(name: str, scale: str) -> Any:
        return layer.backend.linear(
            layer.read(f"{name}.weight").float() * layer.read(f"{scale}.scale").float()[:, None]
        )

    qkv = (layer / "self_attn").linear("q_proj", "k_proj", "v_proj")
    output = scaled("self_attn.o_proj", "self_attn_layer_scale")
    return Layer(
        heads_of(config),
        Attention(layer.norm("input_layernorm", config.rms_norm_eps), qkv, output),
        layer.norm("post_attention_layernorm", config.rms_norm_eps),
        GatedMlp((layer / "mlp").linear("gate_proj", "up_proj"), scaled("mlp.down_proj", "mlp_layer_scale")),
    )


def _attend(layer: Layer, qkv: Tensor, rotation: Tensor, mask: Tensor, tails: Tails) -> Tensor:
    """The window's keys and values are a tail and need no pages, so a chunk's launches never vary."""
    heads, (batch, _, length, reach) = layer.heads, mask.shape
    x = qkv.view(batch, length, -1, heads.size)
    turned = rotate_halves(x[:, :, : -heads.keys], rotation[:, :, None])
    new = torch.cat([turned[:, :, heads.queries :], x[:, :, -heads.keys :]], dim=2).flatten(2)
    old = tails[layer].mT if layer in tails else new.new_zeros(batch, reach - length, new.shape[2])
    both = torch.cat([old, new], dim=1)
    tails[layer] = both[:, length:].mT
    queries, is_grouped = turned[:, :, : heads.queries].transpose(1, 2), heads.queries != heads.keys
    keys, values = both.unflatten(2, (2, heads.keys, heads.size)).permute(2, 0, 3, 1, 4)
    y = functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=is_grouped)
    return y.transpose(1, 2).reshape(len(qkv), -1)


class Vocoder:
    def __init__(self, root: Checkpoint, config: Any) -> None:
        """`root` must have a backend that does not quantise."""
        require(config, {"hidden_act": SILU, "attention_bias": (False,)})
        self._backend, heads, body = root.backend, heads_of(config), root / "pre_transformer"
        self._table = root.table("code_embedding")
        self._offsets = np.arange(config.num_quantizers) * config.codebook_size
        self._layers = [
            _load_layer(body / "layers" / index, config) for index in range(config.num_hidden_layers)
        ]
        self._norm = body.norm("norm", config.rms_norm_eps)
        self._rotary = Rotary(config.rope_parameters, heads.size, 0, root.backend.device)
        self._window: int = config.sliding_window
        self.samples_a_frame: int = math.prod([*config.upsampling_ratios, *config.upsample_rates])
        self._tail_shapes: dict[object, torch.Size] = {}  # Known from the first chunk on
        self._recorded = cache(lambda length, is_first: self._backend.replaying(self._run, MAX_BATCH))
        steps: list[Step] = []
        for index, ratio in enumerate(config.upsampling_ratios):
            block = root / "upsample" / index
            steps += _upsample(block / 0, ratio), _conv_next(block / 1)
        decoder, last = root / "decoder", len(config.upsample_rates)
        steps.append(_causal(decoder / 0))
        first, *others = (
            _block(decoder / index / "block", rate) for index, rate in enumerate(config.upsample_rates, 1)
        )
        rest = _chain(*others, _snake(decoder / (last + 1)), _causal(decoder / (last + 2)))
        piece = _PIECE * math.prod(config.upsampling_ratios) * config.upsample_rates[0]
        self._to_samples = _chain(
            *steps, first, rest if root.backend.runs_behind else _in_pieces(rest, piece)
        )

    def begin(self) -> VocoderState:
        return VocoderState()

    def __call__(self, chunks: list[Chunk]) -> list[tuple[VocoderState, Samples]]:
        """Chunks of one length run together. First chunks are trimmed, and so run apart from the others.

        On a GPU, each such kind of chunk has its graphs recorded when it first comes.
        """
        groups: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        for index, (state, frames) in enumerate(chunks):
            assert 0 < len(frames) <= MAX_CHUNK
            groups[len(frames), not state.frames].append(index)
        launched = [self._launch([chunks[index] for index in group]) for group in groups.values()]
        results: dict[int, tuple[VocoderState, Samples]] = {}
        for ((length, _), group), (sounds, tails) in zip(groups.items(), launched, strict=True):
            for index, sound, tail in zip(group, sounds.cpu().numpy(), tails, strict=True):
                results[index] = VocoderState(chunks[index][0].frames + length, tail), sound
        return [results[index] for index in range(len(chunks))]

    def _launch(self, chunks: list[Chunk]) -> tuple[Tensor, ...]:
        codes = np.array([frames for _, frames in chunks]) + self._offsets
        before, length = torch.tensor([[state.frames] for state, _ in chunks]), codes.shape[1]
        queries, keys = before + torch.arange(length), before + torch.arange(1 - self._window, length)
        distances = queries[:, :, None] - keys[:, None]
        mask = (keys[:, None] >= 0) & (distances >= 0) & (distances < self._window)
        given = codes, self._rotary.rotation(queries), mask[:, None]
        inputs = [upload(each, self._backend.device) for each in given]
        if tails := [state.tails for state, _ in chunks if state.tails is not None]:
            inputs.append(torch.stack(tails))
        return self._recorded(length, not tails)(*inputs)

    def _run(
        self, codes: Tensor, rotation: Tensor, mask: Tensor, before: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The samples and the new tails. Each tensor has a row for each chunk."""
        tails: Tails = {}
        if before is not None:
            parts = before.split([shape.numel() for shape in self._tail_shapes.values()], dim=1)
            for (key, shape), part in zip(self._tail_shapes.items(), parts, strict=True):
                tails[key] = part.unflatten(1, shape).mT

        def transform(ops: Ops[Tensor], x: Tensor) -> Tensor:
            for layer in self._layers:
                qkv = ops.linear(ops.norm(x, layer.attention.norm), layer.attention.qkv)
                x = ops.linear(_attend(layer, qkv, rotation, mask, tails), layer.attention.output, x)
                x = layer.mix(ops, x, x)
            return ops.norm(x, self._norm)

        x = self._table[codes].to(self._backend.dtype).mean(dim=2)
        rows = self._backend.compile(transform)(x.flatten(0, 1))
        samples = self._to_samples(rows.view_as(x).mT, tails)[:, 0].float().clamp(-1, 1)
        self._tail_shapes = {key: tail.mT.shape[1:] for key, tail in tails.items()}
        return samples, torch.cat([tail.mT.flatten(1) for tail in tails.values()], dim=1)
