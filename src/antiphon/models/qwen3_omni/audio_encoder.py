"""Log-mel frames to thinker rows, 13 a second."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, gelu, pad

from antiphon.kernels.paged import PAGE
from antiphon.kernels.transfer import upload
from antiphon.kernels.weights import round_up
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.encoder import Encoder
from antiphon.nn.layer import GeluMlp
from antiphon.nn.whisper_encoder import NORM_EPS, load_encoder_layers
from antiphon.nn.work import Work, mapped, products
from antiphon.plugin import on_all_cores

_MAX_BATCH = 16
_STRIDE = 8  # Three convolutions, each of stride 2


@dataclass(frozen=True, eq=False)
class FrameWindow:
    """Frames that attend only to each other, and so can be encoded apart from the rest of their clip."""

    frames: Tensor
    piece: int  # Frames that are convolved together. The last piece is padded to as many.


class AudioEncoder:
    def __init__(self, tower: Checkpoint, config: Any) -> None:
        backend, width = tower.backend, config.d_model
        self._backend = backend
        self._piece = 2 * config.n_window
        self._window = config.n_window_infer // self._piece * self._piece
        self._convolutions = [
            (tower.tensor(f"conv2d{n}.weight"), tower.tensor(f"conv2d{n}.bias")) for n in (1, 2, 3)
        ]
        self._flatten = tower.projection("conv_out")
        self._convolve = on_all_cores(self._convolved)
        self._frame_cost = sum(  # Each convolution leaves a quarter of the places.
            weight.numel() * config.num_mel_bins // 4**count
            for count, (weight, _) in enumerate(self._convolutions, 1)
        )
        rates = torch.exp(-math.log(10_000) / (width // 2 - 1) * torch.arange(width // 2))
        angles = torch.arange(self.rows_for(self._piece))[:, None] * rates
        self._positions = torch.cat([angles.sin(), angles.cos()], dim=1).to(backend.device, backend.dtype)
        layers = load_encoder_layers(tower, config)
        most_rows = _MAX_BATCH * round_up(self.rows_for(self._window), PAGE)
        self._encoder = Encoder(layers, tower.norm("ln_post", NORM_EPS), backend, most_rows)
        self.batch_rows = self._encoder.batch_rows
        mlp = GeluMlp(tower.linear("proj1"), tower.linear("proj2"), tanh=False)
        self._project, self._row_cost = backend.compile(mlp.forward), products(mlp.up, mlp.down)

    def rows_for(self, frames: int) -> int:
        pieces, rest = divmod(frames, self._piece)
        return pieces * math.ceil(self._piece / _STRIDE) + math.ceil(rest / _STRIDE)

    def count(self, window: FrameWindow) -> int:
        return self.rows_for(len(window.frames))

    def windows(self, frames: Tensor) -> list[FrameWindow]:
        return [FrameWindow(part, min(self._piece, len(frames))) for part in frames.split(self._window)]

    def _convolved(self, pieces: Tensor) -> Tensor:
        x = pieces.transpose(1, 2)[:, None]
        for weight, bias in self._convolutions:
            x = gelu(conv2d(x, weight, bias, stride=2, padding=1))
        return x.permute(0, 3, 1, 2).flatten(2)

    def _embed(self, window: FrameWindow) -> Work[Tensor]:
        padded = pad(window.frames, (0, 0, 0, -len(window.frames) % window.piece))
        pieces = upload(padded, self._positions.device).to(self._positions).unflatten(0, (-1, window.piece))
        x = yield from mapped(self._backend, self._convolve, pieces, window.piece * self._frame_cost)
        rows = self._flatten(x.flatten(0, 1)) + self._positions[: x.shape[1]].repeat(len(x), 1)
        return rows[: self.count(window)]

    def __call__(self, windows: list[FrameWindow]) -> Work[list[Tensor]]:
        inputs = []
        for window in windows:
            inputs.append((yield from self._embed(window)))
        lengths = list(map(len, inputs))
        [states] = yield from self._encoder(torch.cat(inputs), lengths)
        return list((yield from mapped(self._backend, self._project, states, self._row_cost)).split(lengths))
