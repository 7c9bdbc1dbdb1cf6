"""What Token2wav reads from a recording of a voice."""

import math
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from antiphon.nn.whisper_encoder import mel_filters
from antiphon.plugin import INPUT_RATE, OUTPUT_RATE, Audio

BANDS = 80
CODES_A_SECOND = 25
FRAME = 480  # Output samples for each frame of the mel
_ZERO_CROSSINGS, _ROLLOFF = 6, 0.99
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE  # Kinds of WAV file


def resample(samples: Tensor, rate: int, new_rate: int) -> Tensor:
    """With the windowed sinc that the model's makers use."""
    if rate == new_rate:
        return samples
    down, up = rate // math.gcd(rate, new_rate), new_rate // math.gcd(rate, new_rate)
    cutoff = min(down, up) * _ROLLOFF
    reach = math.ceil(_ZERO_CROSSINGS * down / cutoff)
    times = torch.arange(-reach, reach + down).double() / down - torch.arange(up).double()[:, None] / up
    times = (times * cutoff).clamp(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    taps = times.sinc() * (times * math.pi / (2 * _ZERO_CROSSINGS)).cos() ** 2 * cutoff / down
    phases = conv1d(pad(samples, (reach, reach + down))[None], taps[:, None].float(), stride=down)
    return phases.T.flatten()[: math.ceil(len(samples) * up / down)]


def read_wave(path: Path) -> Audio:
    """The checkpoint's own voice. A worker has no media library."""
    data, chunks, start = path.read_bytes(), dict[bytes, bytes](), 12
    while start + 8 <= len(data):  # Python's own reader takes no floats.
        name, size = struct.unpack_from("<4sI", data, start)
        chunks[name], start = data[start + 8 : start + 8 + size], start + 8 + size + size % 2
    if not {b"fmt ", b"data"} <= chunks.keys():
        raise ValueError("it is not a WAV file")
    kind, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
    kind = chunks[b"fmt "][24] if kind == _EXTENSIBLE else kind
    if (kind, bits) not in ((_PCM, 16), (_PCM, 24), (_PCM, 32), (_FLOAT, 32)):
        raise ValueError("its samples are not integers of 16 to 32 bits, or floats")
    words = np.pad(
        np.frombuffer(chunks[b"data"], np.uint8).reshape(-1, bits // 8), ((0, 0), (4 - bits // 8, 0))
    )
    samples = words.view("<f4") if kind == _FLOAT else words.view("<i4") / 2**31
    mono = torch.from_numpy(samples.reshape(-1, channels).mean(axis=1, dtype=np.float32))
    return Audio(resample(mono, rate, INPUT_RATE).numpy())


def speaker_bank(samples: Tensor) -> Tensor:
    """Kaldi's log filter bank, less its mean over time."""
    frames = samples.unfold(0, 400, 160)
    frames = frames - frames.mean(dim=1, keepdim=True)
    frames = frames - 0.97 * torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
    power = torch.fft.rfft(frames * torch.hann_window(400, periodic=False) ** 0.85, 512).abs() ** 2
    mels = torch.log1p(torch.fft.rfftfreq(512, 1 / INPUT_RATE) / 700)
    edges = torch.linspace(math.log1p(20 / 700), float(mels[-1]), BANDS + 2)
    filters = (1 - (mels[:, None] - edges[1:-1]).abs() / (edges[1] - edges[0])).clamp_min(0)
    levels = (power @ filters).clamp_min(torch.finfo(torch.float32).eps).log()
    return levels - levels.mean(dim=0)


def prompt_mel(samples: Tensor, frames: int) -> Tensor:
    """(frames, bands), as the flow would have written them."""
    fft = 4 * FRAME
    padded = pad(resample(samples, INPUT_RATE, OUTPUT_RATE)[None], ((fft - FRAME) // 2,) * 2, "reflect")[0]
    spectrum = torch.stft(
        padded, fft, FRAME, window=torch.hann_window(fft), center=False, return_complex=True
    )
    mel = (mel_filters(BANDS, fft, OUTPUT_RATE) @ (spectrum.abs() ** 2 + 1e-9).sqrt()).clamp_min(1e-5).log()
    return mel.T[torch.arange(frames).clamp_max(mel.shape[1] - 1)]
