"""Silero VAD: how likely it is that each 32 ms of sound holds speech."""

from functools import cache
from importlib.metadata import files
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from antiphon.protocol.parts import Samples

FRAME = 512
_CONTEXT = 64  # Samples of the previous frame that the network sees again
_FRAMES_A_CALL = 512


@cache
def load_network() -> Any:
    import onnxruntime  # Only here, since every family imports this module and few use it.

    # The package's loader would bring torch into the API process: 200 MB, and a change of its thread count.
    # So the network is taken from the list of files that the package publishes.
    [network] = (file for file in files("silero-vad") or () if file.match("*_sequence.onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(network.locate()), options, providers=["CPUExecutionProvider"])


class VoiceActivity:
    """Follows one stream of sound. A last part of a frame is filled out with silence."""

    def __init__(self) -> None:
        self._context = np.zeros(_CONTEXT, dtype=np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), dtype=np.float32)

    def __call__(self, samples: Samples) -> Samples:
        padded = np.concatenate([self._context, samples, np.zeros(-len(samples) % FRAME, np.float32)])
        self._context = padded[-_CONTEXT:]
        frames = sliding_window_view(padded, _CONTEXT + FRAME)[::FRAME]
        chances = []
        for start in range(0, len(frames), _FRAMES_A_CALL):
            inputs = {
                "input": frames[start : start + _FRAMES_A_CALL].copy(),
                "h": self._hidden,
                "c": self._cell,
            }
            chance, self._hidden, self._cell = load_network().run(["speech_probs", "hn", "cn"], inputs)
            chances.append(chance.reshape(-1))
        return np.concatenate(chances)
