"""From speech codes to a mel: a conformer, then flow matching. Tensors are (streams, time, width)."""

import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
import yaml
from torch import Tensor
from torch.nn import functional

from antiphon.models.hub import explaining
from antiphon.models.minicpm_o.features import BANDS
from antiphon.models.minicpm_o.weights import Weights

LOOK_AHEAD = 3  # Codes
_STEPS = 10
_RECENT_FRAMES = 100  # A stream attends to this many more than its voice has.
_NOISE_FRAMES = 10_000  # More than the longest voice and the longest speech together

Memory = dict[Hashable, Tensor]


class Past:
    """Reads what a batch of streams remembered, and gathers what they will remember next, if anything."""

    def __init__(self, memories: Sequence[Memory], voice_frames: int, goes_on: bool) -> None:
        self._old, self._voice_frames = memories, voice_frames
        self.new: list[Memory] = [{} for _ in memories] if goes_on else []

    def get(self, key: Hashable) -> list[Tensor]:
        parts = [memory[key] for memory in self._old if key in memory]
        return [torch.cat(parts)] if len(parts) > 1 else parts

    def put(self, key: Hashable, make: Callable[[], Tensor]) -> None:
        if self.new:
            for memory, part in zip(self.new, make().chunk(len(self.new)), strict=True):
                memory[key] = part

    def trimmed(self, cache: Tensor) -> Tensor:
        """The ends of the cache as it is stored, which are not always the voice and the newest frames."""
        if cache.shape[2] <= self._voice_frames + _RECENT_FRAMES:
            return cache
        return torch.cat([cache[:, :, : self._voice_frames], cache[:, :, -_RECENT_FRAMES:]], dim=2)

    def convolve(self, key: Hashable, layer: Weights, x: Tensor) -> Tensor:
        """Causally."""
        reach = layer.kernel - 1
        x = torch.cat([*(self.get(key) or [x.new_zeros(len(x), reach, x.shape[2])]), x], dim=1)
        self.put(key, x[:, -reach:].clone)
        return layer.convolve(x.mT).mT


def cached_frames(memory: Memory) -> int:
    return memory[0, 0].shape[2] if memory else 0


def _angles(values: Tensor, count: int) -> Tensor:
    return values[:, None] * torch.exp(
        torch.arange(count, device=values.device) * (-math.log(10_000) / count)
    )


def _heads(layer: Weights, x: Tensor, size: int) -> Tensor:
    return layer.linear(x).unflatten(-1, (-1, size)).transpose(-2, -3)


def _relative_attention(weights: Weights, x: Tensor, cache: Tensor) -> Tensor:
    size, rows, total = weights["pos_bias_u"].shape[1], x.shape[1], cache.shape[2]
    queries = _heads(weights / "linear_q", x, size)
    angles = _angles(torch.arange(total - 1, -rows, -1, device=x.device), x.shape[2] // 2)
    distances = _heads(weights / "linear_pos", torch.stack([angles.sin(), angles.cos()], 2).flatten(1), size)
    scores = (queries + weights["pos_bias_v"][:, None]) / math.sqrt(size) @ distances.mT
    index = torch.arange(total, device=x.device) + torch.arange(rows - 1, -1, -1, device=x.device)[:, None]
    y = functional.scaled_dot_product_attention(
        queries + weights["pos_bias_u"][:, None],
        cache[..., :size],
        cache[..., size:],
        attn_mask=scores.gather(3, index.expand(*scores.shape[:2], -1, -1)),
    )
    return (weights / "linear_out").linear(y.transpose(1, 2).flatten(2))


def _conformer(key: tuple[str, int], block: Weights, x: Tensor, past: Past) -> Tensor:
    attention, normed = block / "self_attn", (block / "norm_mha").norm(x, 1e-12)
    size = attention["pos_bias_u"].shape[1]
    new = torch.cat([_heads(attention / name, normed, size) for name in ("linear_k", "linear_v")], dim=3)
    cache = torch.cat([*past.get(key), new], dim=2)
    if key[0] == "encoders":  # At half the frame rate, so the makers store it twice over.
        past.put(key, lambda: past.trimmed(cache.repeat(1, 1, 2, 1)).chunk(2, dim=2)[0])
    else:
        past.put(key, lambda: past.trimmed(cache))
    x = x + _relative_attention(attention, normed, cache)
    hidden = functional.silu((block / "feed_forward.w_1").linear((block / "norm_ff").norm(x, 1e-12)))
    return x + (block / "feed_forward.w_2").linear(hidden)


def _embed(weights: Weights, x: Tensor) -> Tensor:
    x = (weights / "out.1").norm((weights / "out.0").linear(x))
    return x * math.sqrt(x.shape[2])


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], scale, shift, 1e-6)


def _modulation(block: Weights, time: Tensor) -> tuple[Tensor, ...]:
    """Shift, scale and gate, for each branch in turn."""
    rows = (block / "adaLN_modulation.1").linear(functional.silu(time)).view(-1, len(time))
    rows[1::3] += 1
    return rows.unbind()


def _diffusion_block(key: Hashable, block: Weights, by: Sequence[Tensor], x: Tensor, past: Past) -> Tensor:
    attention, layers, normed = block / "attn", block / "conv.block", _modulated(x, *by[:2])
    size = len((attention / "q_norm")["weight"])
    queries, keys, values = (_heads(attention / f"to_{name}", normed, size) for name in "qkv")
    cache = torch.cat([torch.cat([(attention / "k_norm").norm(keys), values], dim=3), *past.get(key)], dim=2)
    past.put(key, lambda: past.trimmed(cache))
    keys, values = cache.chunk(2, dim=3)
    y = functional.scaled_dot_product_attention((attention / "q_norm").norm(queries), keys, values)
    x = x.addcmul(by[2], (attention / "proj").linear(y.transpose(1, 2).flatten(2)))
    y = functional.mish(layers["3"].norm(past.convolve((key, "in"), layers["1"], _modulated(x, *by[6:8]))))
    x = x.addcmul(by[8], past.convolve((key, "out"), layers["6"], y))
    y = functional.gelu((block / "mlp.fc1").linear(_modulated(x, *by[3:5])), approximate="tanh")
    return x.addcmul(by[5], (block / "mlp.fc2").linear(y))


class Flow:
    def __init__(self, folder: Path, device: torch.device) -> None:
        with explaining(f"{folder / 'flow.yaml'} could not be read"):
            settings = yaml.load((folder / "flow.yaml").read_bytes(), yaml.BaseLoader)  # It obeys no tags.
            self._guidance = float(settings["flow"]["decoder"]["inference_cfg_rate"])
        self._weights = Weights.load(folder / "flow.pt", device)
        self._estimator = estimator = self._weights / "decoder.estimator"
        self._blocks = (estimator / "blocks").each()
        self.noise = torch.randn(_NOISE_FRAMES, BANDS, generator=torch.Generator().manual_seed(0)).to(device)
        times = 1 - torch.cos(torch.linspace(0, 1, _STEPS + 1) * math.pi / 2)
        self._strides: list[float] = times.diff().tolist()
        first, second = estimator / "t_embedder.mlp.0", estimator / "t_embedder.mlp.2"
        angles = _angles(1000 * times[:-1].to(device), first.kernel // 2)
        embedded = second.linear(functional.silu(first.linear(torch.cat([angles.cos(), angles.sin()], 1))))
        self._modulations = [
            [_modulation(block, time) for block in (*self._blocks, estimator / "final_layer")]
            for time in embedded
        ]

    def __call__(
        self, codes: Tensor, speakers: Tensor, known: Tensor, past: Past, start: int, is_last: bool
    ) -> Tensor:
        """Two frames for each code but the look-ahead. `known` are the first of them: a voice's own."""
        means = self._encode(codes, past, is_last)
        streams, frames, _ = means.shape
        speakers = (self._weights / "spk_embed_affine_layer").linear(functional.normalize(speakers, dim=1))
        known = functional.pad(known, (0, 0, 0, frames - len(known))).expand_as(means)
        given = torch.cat([means, speakers[:, None].expand_as(means), known], dim=2)
        given = torch.stack([given, torch.zeros_like(given)], dim=1).flatten(
            0, 1
        )  # With and without guidance
        x = self.noise[start : start + frames].expand(streams, -1, -1)
        for step, (stride, modulations) in enumerate(zip(self._strides, self._modulations, strict=True)):
            y = (self._estimator / "in_proj").linear(torch.cat([x.repeat_interleave(2, dim=0), given], dim=2))
            for index, block in enumerate(self._blocks):
                y = _diffusion_block((step, index), block, modulations[index], y, past)
            y = (self._estimator / "final_layer.linear").linear(_modulated(y, *modulations[-1]))
            x = x + stride * ((1 + self._guidance) * y[::2] - self._guidance * y[1::2])
        return x

    def _encode(self, codes: Tensor, past: Past, is_last: bool) -> Tensor:
        encoder = self._weights / "encoder"
        x = _embed(encoder / "embed", (self._weights / "input_embedding")["weight"][codes])
        x = functional.pad(x, (0, 0, 0, LOOK_AHEAD * is_last))
        ahead = functional.leaky_relu((encoder / "pre_lookahead_layer.conv1").convolve(x.mT).mT)
        x = x[:, :-LOOK_AHEAD] + past.convolve("ahead", encoder / "pre_lookahead_layer.conv2", ahead)
        for index, block in enumerate((encoder / "encoders").each()):
            x = _conformer(("encoders", index), block, x, past)
        x = past.convolve("up", encoder / "up_layer.conv", x.repeat_interleave(2, dim=1))
        x = _embed(encoder / "up_embed", x)
        for index, block in enumerate((encoder / "up_encoders").each()):
            x = _conformer(("up_encoders", index), block, x, past)
        return (self._weights / "encoder_proj").linear((encoder / "after_norm").norm(x))
