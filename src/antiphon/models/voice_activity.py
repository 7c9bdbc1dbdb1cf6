"""Silero VAD: how likely it is that each 32 ms of a recording holds speech."""

from importlib.metadata import distribution

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view

from antiphon.types.parts import Samples

FRAME = 512
_CONTEXT = 64  # Samples of the previous frame that the network sees again
_FRAMES_A_CALL = 512


class VoiceActivity:
    def __init__(self) -> None:
        # Found without importing the package, which would change torch's thread count.
        path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def __call__(self, samples: Samples) -> Samples:
        padded = np.pad(samples, (_CONTEXT, -len(samples) % FRAME))
        frames = sliding_window_view(padded, _CONTEXT + FRAME)[::FRAME]
        hidden = cell = np.zeros((1, 1, 128), dtype=np.float32)
        chances = []
        for start in range(0, len(frames), _FRAMES_A_CALL):
            inputs = {"input": frames[start : start + _FRAMES_A_CALL].copy(), "h": hidden, "c": cell}
            chance, hidden, cell = self._session.run(["speech_probs", "hn", "cn"], inputs)
            chances.append(chance.reshape(-1))
        return np.concatenate(chances)
