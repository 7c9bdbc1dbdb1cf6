"""Our kernels against torch's own, where the backend can use either."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from antiphon.kernels.gpu.backend import Choices, GpuBackend
from antiphon.kernels.ops import MAX_REPLAYED_ROWS
from benchmarks.gpu.errors import check_kernel, row_errors
from benchmarks.gpu.kernels import mixture, random, routed_rows, unmasked
from benchmarks.gpu.machine import seconds_of
from benchmarks.gpu.networks import Network, bfloat16_backend, networks
from benchmarks.gpu.trial import Trial

_LAYERS = 8  # Calls that are timed together. Each reads other experts, so the card's cache is little help.


def _compare(
    trial: Trial,
    backend: GpuBackend,
    name: str,
    choice: str,
    make: Callable[[], Callable[[], Tensor]],
    calls: int,
) -> None:
    """`make` is called anew for each side, since a graph keeps the kernels that it recorded."""
    with trial.step(name):
        outputs, seconds = [], []
        for whose in ("triton", "torch"):
            backend.choices = Choices(**{choice: whose})
            outputs.append((work := make())().float())
            seconds.append(seconds_of(trial, work) / calls)
            trial.figure(f"{name}, in {whose}", 1e6 * seconds[-1], "µs")
        check_kernel(trial, name, {f"torch {seconds[0] / seconds[1]:.2f}× as fast": row_errors(*outputs)})


def _attention(trial: Trial, backend: GpuBackend, network: Network) -> None:
    for rows in network.rows, 4 * network.rows:
        x = random(backend, rows, 3 * network.width)
        work = partial(unmasked(backend, network, [rows]), x)
        _compare(trial, backend, f"{network}, {rows} rows", "encoder_attention", lambda work=work: work, 1)


def _experts(trial: Trial, backend: GpuBackend, network: Network) -> None:
    experts, calls = mixture(backend, network), trial.sized(_LAYERS, 1)
    mix = backend.compile(lambda ops, x: ops.experts(x, experts, x))

    def layers(*inputs: Tensor) -> tuple[Tensor]:
        return ([mix(x) for x in inputs][-1],)

    def make(inputs: list[Tensor]) -> Callable[[], Tensor]:
        run = backend.replaying(layers, min(len(inputs[0]), MAX_REPLAYED_ROWS))  # A taller step has no graph.
        return lambda: run(*inputs)[0]

    for rows in trial.sized([network.rows, 512, 64, 8, 1], [3]):
        inputs = [routed_rows(backend, network, rows) for _ in range(calls)]
        _compare(trial, backend, f"{network}, {rows} rows", "experts", partial(make, inputs), calls)


def time_both(trial: Trial) -> None:
    with bfloat16_backend(trial) as backend:
        for network in networks(trial):
            if network.is_encoder:
                _attention(trial, backend, network)
        for network in networks(trial):  # Last, since a recording that fails can spoil the process.
            if network.experts:
                _experts(trial, backend, network)
