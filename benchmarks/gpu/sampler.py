"""The sampler on the device against the sampler on the host, at a text model's vocabulary."""

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.sampler import Sampler, choose_on_device, choose_on_host
from antiphon.kernels.transfer import upload
from antiphon.types.sampling import SamplingParams
from benchmarks.gpu.machine import seconds_of
from benchmarks.gpu.trial import Trial

_SETTINGS = {
    "greedy": {"temperature": 0},
    "unfiltered": {"temperature": 1.0},
    "top-k and top-p": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "top-p": {"temperature": 1.0, "top_p": 0.95},
}


def _inputs(trial: Trial, rows: int, settings: dict[str, float]) -> tuple[Tensor, Tensor]:
    vocabulary = trial.sized(152_064, 1000)
    logits = 3 * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))
    samplers = (Sampler(SamplingParams(seed=seed, **settings)) for seed in range(rows))
    return logits, torch.from_numpy(np.concatenate([each.plan(vocabulary) for each in samplers]))


def check(trial: Trial) -> None:
    for name, settings in _SETTINGS.items():
        inputs = _inputs(trial, 64, settings)
        tokens = choose_on_device(*(upload(each, torch.device(trial.device)) for each in inputs))
        trial.check(name, torch.equal(tokens.cpu(), choose_on_host(*inputs)))


def time_steps(trial: Trial) -> None:
    for name, settings in _SETTINGS.items():
        for rows in (1, 32):
            inputs = [each.to(trial.device) for each in _inputs(trial, rows, settings)]
            seconds = seconds_of(trial, lambda inputs=inputs: choose_on_device(*inputs).tolist())
            trial.figure(f"{name}, {rows} rows", 1000 * seconds, "ms")
