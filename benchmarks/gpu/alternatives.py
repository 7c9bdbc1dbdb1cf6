"""Our kernels against torch's own, where the backend can use either."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.kernels.gpu.backend import Choices, GpuBackend
from antiphon.kernels.gpu.rowwise import gated_silu
from antiphon.kernels.ops import MAX_REPLAYED_ROWS
from antiphon.kernels.weights import Experts, FloatLinear
from benchmarks.gpu.errors import check_kernel, row_errors
from benchmarks.gpu.kernels import mixture, random, routed_rows, unmasked
from benchmarks.gpu.machine import seconds_of
from benchmarks.gpu.networks import Network, bfloat16_backend, networks
from benchmarks.gpu.trial import Trial

_LAYERS = 8  # Calls that are timed together. Each reads other experts, so the card's cache is little help.


def by_grouped_mm(x: Tensor, experts: Experts, order: Tensor, counts: Tensor) -> Tensor:
    """With torch's `grouped_mm`, which takes only float weights whose rows are multiples of 16 bytes.

    Except in bfloat16 on sm_90 and sm_100, it waits for the device, and so cannot be in a graph.
    """
    assert isinstance(experts.gate_up, FloatLinear) and isinstance(experts.down, FloatLinear)
    rows, ends = x.index_select(0, order // experts.top_k), counts.cumsum(0, dtype=torch.int32)
    hidden = gated_silu(functional.grouped_mm(rows, experts.gate_up.weight.mT, offs=ends))
    results = functional.grouped_mm(hidden, experts.down.weight.mT, offs=ends)
    return rows.index_copy_(0, order.long(), results)


_CHOICES = {"triton": Choices("triton"), "torch": Choices("torch", by_grouped_mm)}


def _attention(network: Network, rows: int, backend: GpuBackend, _: int) -> Callable[[], Tensor]:
    return partial(unmasked(backend, network, [rows]), random(backend, rows, 3 * network.width))


def _experts(network: Network, rows: int, backend: GpuBackend, calls: int) -> Callable[[], Tensor]:
    experts, inputs = mixture(backend, network), [routed_rows(backend, network, rows) for _ in range(calls)]
    mix = backend.compile(lambda ops, x: ops.experts(x, experts, x))
    # As in a server, a step of more rows than this has no graph.
    run = backend.replaying(lambda *inputs: ([mix(x) for x in inputs][-1],), min(rows, MAX_REPLAYED_ROWS))
    return lambda: run(*inputs)[0]


def _compare(trial: Trial, network: Network, rows: int) -> None:
    make = _experts if network.experts else _attention
    calls = trial.sized(_LAYERS, 1) if network.experts else 1
    name, outputs, seconds = (
        f"{network}, {'experts' if network.experts else 'attention'} of {rows} rows",
        [],
        [],
    )
    with trial.step(name):
        for whose, choices in _CHOICES.items():
            backend = bfloat16_backend(trial)  # It draws the same numbers again.
            backend.choices = choices
            work = make(network, rows, backend, calls)
            outputs.append(work().float())
            seconds.append(seconds_of(trial, work) / calls)
            trial.figure(f"{name}, in {whose}", 1e6 * seconds[-1], "µs")
        check_kernel(trial, name, {f"torch {seconds[0] / seconds[1]:.2f}× as fast": row_errors(*outputs)})


def time_both(trial: Trial) -> None:
    for network in (each for each in networks(trial) if each.is_encoder):
        for rows in network.rows, 4 * network.rows:
            _compare(trial, network, rows)
    # Last, since a recording that fails can spoil the process.
    for network in (each for each in networks(trial) if each.experts):
        for rows in trial.sized([network.rows, 512, 64, 8, 1], [2]):
            _compare(trial, network, rows)
