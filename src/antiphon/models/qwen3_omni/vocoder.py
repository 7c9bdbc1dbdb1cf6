"""Code2wav: frames of codes to samples. It carries its state, so pieces join with no seam."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon.kernels.paged import KvStore, Layout, Run, pages_for
from antiphon.kernels.twins import TorchOps
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.layer import Attention, GatedMlp, Layer
from antiphon.nn.llama import heads_of
from antiphon.nn.rotary import Rotary
from antiphon.types.parts import Samples

MAX_CHUNK = 25  # Frames in one call

Tails = dict[object, Tensor]  # For each convolution, the inputs that its next call needs again
Step = Callable[[Tensor, Tails], Tensor]  # On (1, channels, time)


@dataclass(eq=False)
class VocoderState:
    cache: KvStore
    frames: int = 0
    tails: Tails = field(default_factory=dict)


def _chain(*steps: Step) -> Step:
    def run(x: Tensor, tails: Tails) -> Tensor:
        for step in steps:
            x = step(x, tails)
        return x

    return run


def _causal(weights: Checkpoint, dilation: int = 1) -> Step:
    weight, bias = weights.tensor("conv.weight"), weights.tensor("conv.bias")
    reach = (weight.shape[2] - 1) * dilation

    def run(x: Tensor, tails: Tails) -> Tensor:
        x = torch.cat([tails[run], x], dim=2) if run in tails else functional.pad(x, (reach, 0))
        tails[run] = x[:, :, x.shape[2] - reach :].clone()
        return functional.conv1d(x, weight, bias, dilation=dilation, groups=x.shape[1] // weight.shape[1])

    return run


def _upsample(weights: Checkpoint, stride: int) -> Step:
    """Outputs that lack one of their inputs are trimmed, at both ends."""
    weight, bias = weights.tensor("conv.weight"), weights.tensor("conv.bias")
    overlap = weight.shape[2] - stride

    def run(x: Tensor, tails: Tails) -> Tensor:
        x = torch.cat([tails[run], x], dim=2) if run in tails else x
        tails[run] = x[:, :, x.shape[2] - overlap // stride :].clone()
        return functional.conv_transpose1d(x, weight, bias, stride, padding=overlap)

    return run


def _snake(weights: Checkpoint) -> Step:
    rate, gain = weights.tensor("alpha").exp()[:, None], 1 / (weights.tensor("beta").exp()[:, None] + 1e-9)
    return lambda x, _: torch.addcmul(x, (x * rate).sin_().square_(), gain)


def _residual(unit: Checkpoint, dilation: int) -> Step:
    inner = _chain(
        _snake(unit / "act1"),
        _causal(unit / "conv1", dilation),
        _snake(unit / "act2"),
        _causal(unit / "conv2"),
    )
    return lambda x, tails: x + inner(x, tails)


def _conv_next(block: Checkpoint) -> Step:
    mix, norm, gain = _causal(block / "dwconv"), block.norm("norm", 1e-6), block.tensor("gamma")
    up, down, ops = block.linear("pwconv1"), block.linear("pwconv2"), TorchOps(block.backend.device, None)

    def run(x: Tensor, tails: Tails) -> Tensor:
        rows = ops.norm(mix(x, tails)[0].T, norm)
        return x + (gain * ops.linear(ops.gelu(ops.linear(rows, up), tanh=False), down)).T

    return run


def _load_layer(layer: Checkpoint, config: Any) -> Layer:
    def scaled(name: str, scale: str) -> Any:
        return layer.backend.linear(
            layer.read(f"{name}.weight").float() * layer.read(f"{scale}.scale").float()[:, None]
        )

    qkv, output = (
        (layer / "self_attn").linear("q_proj", "k_proj", "v_proj"),
        scaled("self_attn.o_proj", "self_attn_layer_scale"),
    )
    return Layer(
        heads_of(config),
        Attention(
            layer.norm("input_layernorm", config.rms_norm_eps),
            qkv,
            output,
            rotary=True,
            window=config.sliding_window,
        ),
        layer.norm("post_attention_layernorm", config.rms_norm_eps),
        GatedMlp((layer / "mlp").linear("gate_proj", "up_proj"), scaled("mlp.down_proj", "mlp_layer_scale")),
    )


class Vocoder:
    def __init__(self, root: Checkpoint, config: Any) -> None:
        """`root` must have a torch backend that does not quantise."""
        self._backend, self._heads, body = root.backend, heads_of(config), root / "pre_transformer"
        self._table = root.table("code_embedding")
        self._offsets = torch.arange(config.num_quantizers) * config.codebook_size
        self._layers = [
            _load_layer(body / "layers" / index, config) for index in range(config.num_hidden_layers)
        ]
        self._norm = body.norm("norm", config.rms_norm_eps)
        self._rotary = Rotary(config.rope_parameters, self._heads.size, 0, root.backend.device)
        self._ring = (
            pages_for(config.sliding_window + MAX_CHUNK) + 1
        )  # Pages outside the window are used again.
        steps: list[Step] = []
        for index, ratio in enumerate(config.upsampling_ratios):
            steps += [
                _upsample(root / "upsample" / index / 0, ratio),
                _conv_next(root / "upsample" / index / 1),
            ]
        decoder, last = root / "decoder", len(config.upsample_rates)
        steps.append(_causal(decoder / 0))
        for index, rate in enumerate(config.upsample_rates, 1):
            block = decoder / index / "block"
            steps += [_snake(block / 0), _upsample(block / 1, rate)]
            steps += [_residual(block / place, dilation) for place, dilation in enumerate((1, 3, 9), 2)]
        self._to_samples = _chain(*steps, _snake(decoder / (last + 1)), _causal(decoder / (last + 2)))

    def begin(self) -> VocoderState:
        return VocoderState(
            self._backend.kv_store(len(self._layers), self._ring, self._heads.keys, self._heads.size)
        )

    def decode(self, state: VocoderState, frames: list[list[int]]) -> Samples:
        assert 0 < len(frames) <= MAX_CHUNK
        device, start, state.frames = self._backend.device, state.frames, state.frames + len(frames)
        x = self._table[torch.tensor(frames) + self._offsets].to(self._backend.dtype).mean(dim=1)
        run = Run([page % self._ring for page in range(pages_for(state.frames))], start, len(frames))
        index = np.arange(start, state.frames)
        rotation = self._rotary.rotation(torch.from_numpy(index)).to(device)
        ops = TorchOps(device, Layout([run], np.zeros_like(index), index + 1, rotation))
        for number, layer in enumerate(self._layers):
            x = layer.forward(ops, x, state.cache, number)
        samples = self._to_samples(ops.norm(x, self._norm).T[None], state.tails)
        return samples.flatten().float().clamp(-1, 1).cpu().numpy()
