"""Smart Turn v3: how likely it is, by its sound, that a turn has ended."""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from antiphon.protocol.parts import INPUT_RATE, Samples

FILE = "smart-turn-v3.2-cpu.onnx"  # In its makers' repository
_WINDOW, _FFT, _HOP, _BANDS = 8 * INPUT_RATE, 400, 160, 80


@cache
def _mel_filters() -> Samples:
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(INPUT_RATE / 2 / 1000) / log_step, _BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
    bins = np.fft.rfftfreq(_FFT, 1 / INPUT_RATE)
    return np.array(
        [np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in sliding_window_view(edges, 3)]
    )


def features(samples: Samples) -> Samples:
    """Whisper's log-mel spectrogram of the last 8 s. That of `nn` would bring torch with it."""
    samples = np.pad(samples[-_WINDOW:], (max(0, _WINDOW - len(samples)), 0))
    samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    frames = sliding_window_view(np.pad(samples, _FFT // 2, "reflect"), _FFT)[::_HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(_FFT + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters() @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)


class SmartTurn:
    def __init__(self, path: Path) -> None:
        import onnxruntime  # Only here, since few servers use it.

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._network = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self(np.zeros(1, np.float32))  # Another kind of network fails now, and not in a conversation.

    def __call__(self, samples: Samples) -> float:
        return float(self._network.run(None, {"input_features": features(samples)[None]})[0].item())
