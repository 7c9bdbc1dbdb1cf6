"""Chooses the backend for this machine, and says how much memory it has."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from antiphon.engine.batcher import In, Out
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.ops import Backend
from antiphon.kernels.reference import TorchBackend
from antiphon.protocol.config import EngineConfig, Quantization
from antiphon.protocol.errors import LoadError

_RUNTIME_BYTES = 2**30  # For a CUDA context, or for Python and torch
_SYSTEM_BYTES = 4 * 2**30


def _container_limit(name: str) -> list[int]:
    """A cgroup's limit, which the system's own totals do not show. Empty if there is none."""
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else ["max"]
    return [] if "max" in words else [int(word) for word in words]


def compute_threads() -> int:
    """One for each physical core that we may use, or OMP_NUM_THREADS if that is fewer."""
    counts = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    if share := _container_limit("cpu.max"):
        counts.append(max(1, share[0] // share[1]))
    return min(counts)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [limit - psutil.Process().memory_info().rss for limit in _container_limit("memory.max")]
    return min([psutil.virtual_memory().available, *limits])


def total_memory(device: torch.device) -> int:
    """What a model could count on if the device were idle. Unlike what is free, it is the same every day."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1] - _RUNTIME_BYTES
    total = psutil.virtual_memory().total
    limits = [limit - _RUNTIME_BYTES for limit in _container_limit("memory.max")]
    return min([total - min(total // 4, _SYSTEM_BYTES), *limits])


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise LoadError(f"--device must be auto, cpu, cuda or cuda:N, not {name}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise LoadError(f"--device {name} was asked for, but torch finds no such GPU.")
    return torch.device(name)


def on_own_device(config: EngineConfig) -> EngineConfig:
    """With the GPU that its placement names. On a CPU, a device's number only tells workers apart."""
    if config.device == "auto":  # A worker that has lost its GPU must not go on with the CPU.
        config = replace(config, device=config.pins.device)
    if config.placement.devices and _choose_device(config.device).type == "cuda":
        config = replace(config, device=f"cuda:{config.placement.devices[0]}")
    if (device := _choose_device(config.device)).index:
        torch.cuda.set_device(device)  # Or pinning memory would take a context's worth of GPU 0.
    return config


def own_threads(config: EngineConfig) -> int:
    """Workers on a CPU divide its cores. Those on GPUs seldom use them at the same moment."""
    sharers = config.placement.sharers if _choose_device(config.device).type == "cpu" else 1
    return max(1, compute_threads() // sharers)


def precisions(config: EngineConfig, came_as_int4: bool) -> list[Quantization]:
    """What `--quantization` allows, the best first. On a CPU, floats are several times slower than int8."""
    if config.quantization != "auto":
        return [config.quantization]
    on_cpu = _choose_device(config.device).type == "cpu"
    if on_cpu and config.dtype != "auto":
        return ["none"]
    if came_as_int4:  # More bits would hold the same weights.
        return ["int4"]
    return ["int8", "int4"] if on_cpu else ["none", "int8", "int4"]


def choose_backend(config: EngineConfig, threads: int) -> Backend:
    device, precision = _choose_device(config.device), precisions(config, False)[0]
    if precision == "fp8":
        raise LoadError("--quantization fp8 is not supported: int8 takes the same memory, on any device.")
    on_cpu, quantized, bits = device.type == "cpu", precision != "none", 4 if precision == "int4" else 8
    if quantized and on_cpu and config.kernels == "auto":
        if config.dtype == "bfloat16":
            raise LoadError(
                f"{precision} on a CPU computes in float32, so it cannot be joined with --dtype bfloat16."
            )
        logging.getLogger(__name__).info("Compiling kernels for %d threads of this CPU", threads)
        return CpuBackend(threads, bits=bits)
    is_bfloat16 = config.dtype == "bfloat16" or (config.dtype == "auto" and not on_cpu)
    dtype = torch.bfloat16 if is_bfloat16 else torch.float32
    if not on_cpu and not is_bfloat16:
        torch.backends.cudnn.allow_tf32 = False  # Convolutions would otherwise keep only 10 bits.
    if on_cpu or config.kernels == "torch":
        return TorchBackend(device, dtype, quantized, bits)
    if not find_spec("triton"):
        logging.getLogger(__name__).warning("Triton is not installed, so the GPU runs slower, plain torch.")
        return TorchBackend(device, dtype, quantized, bits)
    from antiphon.kernels.gpu.backend import GpuBackend  # Imports Triton, which a CPU has no use for.

    return GpuBackend(device, dtype, not config.enforce_eager, quantized, bits)


def on_all_cores(network: Callable[[In], Out]) -> Callable[[In], Out]:
    """For a network of large torch operations. Beside the kernels, torch otherwise keeps to one thread."""
    threads = torch.get_num_threads()

    def run(inputs: In) -> Out:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return network(inputs)
        finally:
            torch.set_num_threads(before)

    return run
