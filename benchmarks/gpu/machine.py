"""What the card is, what it can do at best, and how to time work on it."""

import platform
import time
from collections.abc import Callable

import torch
import transformers
import triton

from benchmarks.gpu.trial import Lacking, Trial

BANDWIDTH, MATMUL_RATE = "Reading memory", "A bfloat16 matmul"


def seconds_of(trial: Trial, work: Callable[[], object], least: float = 0.2) -> float:
    """The mean over at least `least` seconds. The first call, which may compile, is left out."""
    wait, count = torch.get_device_module(trial.device).synchronize, 1
    work()
    while True:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            work()
        wait()
        if (taken := time.perf_counter() - start) >= trial.sized(least, 0):
            return taken / count
        count *= 2


def memory(trial: Trial) -> tuple[int, int]:
    """Bytes in use and in all. The driver counts CUDA's context and the graphs too."""
    free, total = (2**36, 2**36) if trial.is_dry else torch.cuda.mem_get_info()
    return total - free, total


def describe(trial: Trial) -> None:
    if not (trial.is_dry or torch.cuda.is_available()):
        raise Lacking("a GPU, and torch finds none (--dry-run uses the CPU)")
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
    name = "The CPU" if trial.is_dry else torch.cuda.get_device_name()
    trial.check(name, True, f"Python {platform.python_version()}, {versions}")
    values = torch.ones(trial.sized(2**28, 2**16), device=trial.device)
    trial.figure(BANDWIDTH, values.nbytes / seconds_of(trial, values.sum) / 1e9, "GB/s")
    side = trial.sized(8192, 64)
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=trial.device)
    seconds = seconds_of(trial, lambda: matrix @ matrix, least=1)  # Long enough for the clock to settle
    trial.figure(MATMUL_RATE, 2 * side**3 / seconds / 1e12, "TFLOP/s")
