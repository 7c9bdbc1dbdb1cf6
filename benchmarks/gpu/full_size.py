"""What the parts that time a whole model share: its flags, its start, and a watch for NaN."""

import gc
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor

from antiphon.nn.decoder import Decoder
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.parts import INPUT_RATE, Audio, Samples
from antiphon.tasks import Model
from benchmarks.gpu.driver import running
from benchmarks.gpu.machine import memory
from benchmarks.gpu.trial import Trial

QUESTION_SECONDS = 5
_NOISE = np.random.default_rng(0)


def recording(seconds: float = QUESTION_SECONDS) -> Audio:
    """Each is new, so that no cache knows it. Random weights take as long over noise as over speech."""
    return Audio(0.1 * _NOISE.standard_normal(round(seconds * INPUT_RATE), np.float32))


@asynccontextmanager
async def serving(trial: Trial, **flags: Any) -> AsyncIterator[Model]:
    """On random weights. A dry run takes the floats and the reference kernels that are nearest to a GPU's."""
    usual = {"device": trial.device, "dtype": "bfloat16", "quantization": "none", "load_format": "dummy"}
    start = time.perf_counter()
    async with running(EngineConfig(kernels=trial.sized("auto", "torch"), **usual | flags)) as model:
        trial.figure("Loading and warming up", time.perf_counter() - start, "s")
        gc.collect()
        gc.freeze()  # As a worker does, or a full collection walks all of torch.
        yield model
        trial.figure("Memory in use", memory(trial)[0] / 2**30, "GiB")


@contextmanager
def refusing_nan(trial: Trial, name: str) -> Iterator[None]:
    """A sampler makes tokens even of NaN, so this looks at every decoder's states. It slows each step."""
    forward, verdicts = Decoder.forward, []

    def watched(*arguments: Any, **named: Any) -> Tensor:
        states = forward(*arguments, **named)
        verdicts.append(states.isfinite().all())
        return states

    with patch.object(Decoder, "forward", watched):
        yield
    spoiled = sum(not verdict for verdict in verdicts)
    trial.check(
        f"{name} has finite states",
        bool(verdicts) and not spoiled,
        f"{len(verdicts) - spoiled} of {len(verdicts)} steps",
    )


def check_sound(trial: Trial, name: str, samples: Samples) -> None:
    is_sound = len(samples) > 0 and np.isfinite(samples).all() and samples.any()
    trial.check(f"{name} has finite sound", bool(is_sound))
