"""Whisper's log-mel features and audio encoder."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.audio_utils import mel_filter_bank

from antiphon.kernels.transfer import upload
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.encoder import Encoder
from antiphon.nn.layer import Attention, CrossAttention, GeluMlp, Heads, Layer
from antiphon.nn.settings import EXACT_GELU, Supported, require
from antiphon.nn.work import Work, mapped, products
from antiphon.protocol.parts import INPUT_RATE, Samples

HOP = 160
NORM_EPS = 1e-5
_FFT = 400
# `scale_embedding` is not here, since transformers computes that scale and never applies it.
_LAYER_SETTINGS: Supported = {"activation_function": EXACT_GELU}
# Of preprocessor_config.json
LOG_MEL_SETTINGS: Supported = {"sampling_rate": (INPUT_RATE,), "n_fft": (_FFT,), "hop_length": (HOP,)}


def mel_filters(bands: int, fft: int = _FFT, rate: int = INPUT_RATE) -> Tensor:
    """Triangles of equal area on Slaney's scale: linear to 1 kHz, logarithmic from there to 8 kHz."""
    filters = mel_filter_bank(fft // 2 + 1, bands, 0, INPUT_RATE / 2, rate, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(filters.T).float().contiguous()


class LogMel:
    def __init__(self, bands: int) -> None:
        self._filters = mel_filters(bands)
        self._window = torch.hann_window(_FFT)

    def __call__(self, samples: Samples, decades: float = 8) -> Tensor:
        """(frames, bands), one frame for each `HOP` samples, and none over `decades` below the loudest."""
        spectrum = torch.stft(torch.tensor(samples), _FFT, HOP, window=self._window, return_complex=True)
        power = spectrum.real[:, :-1] ** 2 + spectrum.imag[:, :-1] ** 2
        levels = (self._filters @ power).clamp_min(1e-10).log10()
        return (levels.clamp_min(levels.max() - decades).T + 4) / 4


def load_layer(layer: Checkpoint, width: int, heads: int) -> Layer:
    """An encoder layer or, if it has cross-attention, a decoder layer."""
    own, other = layer / "self_attn", layer / "encoder_attn"
    cross = None
    if "q_proj.weight" in other:
        norm = layer.norm("encoder_attn_layer_norm", NORM_EPS)
        cross = CrossAttention(
            norm, other.linear("q_proj"), other.linear("k_proj", "v_proj"), other.linear("out_proj")
        )
    return Layer(
        Heads(heads, heads, width // heads),
        Attention(
            layer.norm("self_attn_layer_norm", NORM_EPS),
            own.linear("q_proj", "k_proj", "v_proj"),
            own.linear("out_proj"),
        ),
        layer.norm("final_layer_norm", NORM_EPS),
        GeluMlp(layer.linear("fc1"), layer.linear("fc2"), tanh=False),
        cross,
    )


class Convolutions:
    def __init__(self, checkpoint: Checkpoint) -> None:
        backend, first, second = checkpoint.backend, checkpoint.linear("conv1"), checkpoint.linear("conv2")
        self._backend = backend
        self._convolutions = (
            (1, first, backend.compile(lambda ops, x: ops.gelu(ops.linear(x, first), tanh=False))),
            (2, second, backend.compile(lambda ops, x: ops.gelu(ops.linear(x, second), tanh=False))),
        )

    def __call__(self, x: Tensor) -> Work[Tensor]:
        """Log-mel frames to one row for every two."""
        for stride, linear, convolve in self._convolutions:
            windows = pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)
            x = yield from mapped(self._backend, convolve, windows, products(linear))
        return x


def load_encoder_layers(checkpoint: Checkpoint, config: Any) -> list[Layer]:
    require(config, _LAYER_SETTINGS)
    return [
        load_layer(checkpoint / "layers" / index, config.d_model, config.encoder_attention_heads)
        for index in range(config.encoder_layers)
    ]


class WhisperEncoder:
    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self._convolve = Convolutions(checkpoint)
        self._positions = checkpoint.tensor("embed_positions.weight")
        layers, norm = load_encoder_layers(checkpoint, config), checkpoint.norm("layer_norm", NORM_EPS)
        self._encoder = Encoder(layers, norm, checkpoint.backend, len(self._positions))

    def __call__(self, frames: Tensor) -> Work[Tensor]:
        x = yield from self._convolve(upload(frames.contiguous(), self._positions.device))
        return (yield from self._encoder(x + self._positions[: len(x)]))[-1]
