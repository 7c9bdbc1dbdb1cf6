"""From a mel to sound: harmonics of the predicted pitch, then a learned filter."""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import conv_transpose1d, elu, interpolate, leaky_relu, pad

from antiphon.models.minicpm_o.features import FRAME
from antiphon.models.minicpm_o.weights import Weights
from antiphon.types.parts import OUTPUT_RATE

_HARMONICS = 9
_FFT, _HOP = 16, 4
_STRIDES = (8, 5, 3)
_DILATIONS = (1, 3, 5)


def _snake(weights: Weights, x: Tensor) -> Tensor:
    alpha = weights["alpha"][:, None]
    return x + (alpha * x).sin() ** 2 / (alpha + 1e-9)


def _residual(block: Weights, x: Tensor) -> Tensor:
    for index, dilation in enumerate(_DILATIONS):
        y = x
        for half, spread in ((1, dilation), (2, 1)):
            y = _snake(block / f"activations{half}.{index}", y)
            y = (block / f"convs{half}.{index}").convolve(y, padding="same", dilation=spread)
        x = x + y
    return x


class Hift:
    """Mels are (streams, bands, frames), and sounds are (streams, samples)."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._weights = Weights.load(folder / "hift.pt", device)
        self._window = torch.hann_window(_FFT, device=device)
        self._random = torch.Generator(device)

    def noise(self, samples: int, seed: int) -> Tensor:
        random = self._random.manual_seed(seed)
        return torch.randn(samples, _HARMONICS, generator=random, device=random.device)

    def source(self, mel: Tensor, seeds: list[int]) -> Tensor:
        predictor, x = self._weights / "f0_predictor", mel
        for index in range(0, 10, 2):
            x = elu((predictor / f"condnet.{index}").convolve(x, padding=1))
        pitch = (predictor / "classifier").linear(x.mT).abs().mT
        turns = pitch * torch.arange(1, _HARMONICS + 1, device=mel.device)[:, None] / OUTPUT_RATE % 1
        phases = interpolate(turns.cumsum(dim=2) * 2 * math.pi * FRAME, scale_factor=FRAME, mode="linear")
        is_voiced = (pitch > 10).repeat_interleave(FRAME, dim=2).mT
        noise = torch.stack([self.noise(phases.shape[2], seed) for seed in seeds])
        waves = torch.where(is_voiced, 0.1 * phases.sin().mT + 0.003 * noise, 0.1 / 3 * noise)
        return (self._weights / "m_source.l_linear").linear(waves).tanh()[:, :, 0]

    def filter(self, mel: Tensor, source: Tensor) -> Tensor:
        weights, spectrum = (
            self._weights,
            torch.stft(source, _FFT, _HOP, window=self._window, return_complex=True),
        )
        excitation = torch.cat([spectrum.real, spectrum.imag], dim=1)
        x, blocks = (weights / "conv_pre").convolve(mel, padding="same"), (weights / "resblocks").each()
        for stage, stride in enumerate(_STRIDES):
            up, rest = weights / f"ups.{stage}", math.prod(_STRIDES[stage + 1 :])
            x = up.convolve(
                leaky_relu(x, 0.1), conv_transpose1d, stride=stride, padding=(up.kernel - stride) // 2
            )
            x = pad(x, (1, 0), "reflect") if rest == 1 else x
            heard = (weights / f"source_downs.{stage}").convolve(excitation, stride=rest, padding=rest // 2)
            x = x + _residual(weights / f"source_resblocks.{stage}", heard)
            first, second, third = (_residual(block, x) for block in blocks[3 * stage : 3 * stage + 3])
            x = (first + second + third) / 3
        levels, phases = (weights / "conv_post").convolve(leaky_relu(x), padding="same").chunk(2, dim=1)
        spectrum = torch.polar(levels.exp().clamp_max(100), phases.sin())
        return torch.istft(spectrum, _FFT, _HOP, window=self._window).clamp(-0.99, 0.99)
