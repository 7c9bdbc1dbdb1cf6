"""From a mel to sound: harmonics of the predicted pitch, then a learned filter."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv1d, conv_transpose1d, elu, interpolate, leaky_relu, pad

from antiphon.kernels.filters import Filter
from antiphon.models.minicpm_o.features import FRAME
from antiphon.nn.checkpoint import Checkpoint
from antiphon.plugin import OUTPUT_RATE

HARMONICS = 9
FFT, _HOP = 16, 4
STRIDES = (8, 5, 3)
DILATIONS = (1, 3, 5)


def _convolution(weights: Checkpoint, dilation: int = 1) -> Filter:
    weight = weights.read("weight")
    padding = weight.shape[2] // 2 * dilation
    return weights.backend.filters.convolution(weight, weights.read("bias"), 1, padding, dilation)


class _Residual:
    def __init__(self, block: Checkpoint) -> None:
        def layer(half: int, index: int, dilation: int) -> Filter:
            alpha = block.tensor(f"activations{half}.{index}.alpha")
            snake = block.backend.filters.snake(alpha, 1 / (alpha + 1e-9))
            convolve = _convolution(block / f"convs{half}.{index}", dilation)
            return lambda x: convolve(snake(x))

        self._pairs = [(layer(1, index, each), layer(2, index, 1)) for index, each in enumerate(DILATIONS)]

    def __call__(self, x: Tensor) -> Tensor:
        for first, second in self._pairs:
            x = second(first(x)).add_(x)
        return x


class _Stage:
    def __init__(self, root: Checkpoint, index: int) -> None:
        stride, self._rest = STRIDES[index], math.prod(STRIDES[index + 1 :])
        filters, up, down = root.backend.filters, root / "ups" / index, root / "source_downs" / index
        weight = up.read("weight")
        self._up = filters.transposed(weight, up.read("bias"), stride, (weight.shape[2] - stride) // 2)
        self._down = filters.convolution(down.read("weight"), down.read("bias"), self._rest, self._rest // 2)
        self._excite = _Residual(root / "source_resblocks" / index)
        self._blocks = [_Residual(root / "resblocks" / (3 * index + each)) for each in range(3)]

    def __call__(self, x: Tensor, excitation: Tensor) -> Tensor:
        x = self._up(leaky_relu(x, 0.1))
        x = pad(x, (1, 0), "reflect") if self._rest == 1 else x
        x = self._excite(self._down(excitation)).add_(x)
        first, second, third = (block(x) for block in self._blocks)
        return (first + second + third) / 3


class Hift:
    """Mels are (streams, bands, frames), and sounds are (streams, samples)."""

    def __init__(self, root: Checkpoint) -> None:
        device, predictor = root.backend.device, root / "f0_predictor"
        self._predictor = [_convolution(predictor / "condnet" / index) for index in range(0, 10, 2)]
        self._pitch, self._mix = predictor.projection("classifier"), root.projection("m_source.l_linear")
        self._first, self._last = _convolution(root / "conv_pre"), _convolution(root / "conv_post")
        self._stages = [_Stage(root, index) for index in range(len(STRIDES))]
        self._random = torch.Generator(device)
        # The Fourier transforms are convolutions, since torch's inverse makes the host wait for a check.
        window, waves = torch.hann_window(FFT), torch.fft.rfft(torch.eye(FFT), dim=0)
        shares = torch.tensor([1, *[2] * (FFT // 2 - 1), 1] * 2)[:, None, None] / FFT
        basis = (torch.cat([waves.real, waves.imag]) * window)[:, None]
        self._analysis, self._synthesis = basis.to(device), (basis * shares).to(device)
        self._overlap = window.square()[None, None].to(device)

    def noise(self, samples: int, seed: int) -> Tensor:
        random = self._random.manual_seed(seed)
        return torch.randn(samples, HARMONICS, generator=random, device=random.device)

    def source(self, mel: Tensor, seeds: list[int]) -> Tensor:
        x = mel
        for convolve in self._predictor:
            x = elu(convolve(x))
        pitch = self._pitch(x.mT).abs().mT
        turns = pitch * torch.arange(1, HARMONICS + 1, device=mel.device)[:, None] / OUTPUT_RATE % 1
        phases = interpolate(turns.cumsum(dim=2) * 2 * math.pi * FRAME, scale_factor=FRAME, mode="linear")
        is_voiced = (pitch > 10).repeat_interleave(FRAME, dim=2).mT
        noise = torch.stack([self.noise(phases.shape[2], seed) for seed in seeds])
        waves = torch.where(is_voiced, 0.1 * phases.sin().mT + 0.003 * noise, 0.1 / 3 * noise)
        return self._mix(waves).tanh()[:, :, 0]

    def filter(self, mel: Tensor, source: Tensor) -> tuple[Tensor]:
        excitation = conv1d(pad(source[:, None], (FFT // 2,) * 2, "reflect"), self._analysis, stride=_HOP)
        x = self._first(mel)
        for stage in self._stages:
            x = stage(x, excitation)
        levels, phases = self._last(leaky_relu(x)).chunk(2, dim=1)
        levels, phases = levels.exp().clamp_max(100), phases.sin()
        spectrum = torch.cat([levels * phases.cos(), levels * phases.sin()], dim=1)
        join = partial(conv_transpose1d, stride=_HOP, padding=FFT // 2)
        sound = join(spectrum, self._synthesis) / join(torch.ones_like(levels[:1, :1]), self._overlap)
        return (sound[:, 0].clamp(-0.99, 0.99),)
