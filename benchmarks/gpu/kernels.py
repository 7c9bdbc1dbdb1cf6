"""Each kernel in bfloat16 against its reference in float32, at every family's sizes and in every variant."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from antiphon.kernels.ops import Backend, private_store
from antiphon.kernels.packing import pack
from antiphon.kernels.paged import Layout, Run, pages_for
from antiphon.kernels.reference import TorchBackend
from antiphon.kernels.weights import BLOCK, EXPERT_GROUP, Experts, Linear, Norm
from antiphon.protocol.config import Quantization
from benchmarks.gpu.errors import check_kernel, row_errors
from benchmarks.gpu.layouts import bidirectional
from benchmarks.gpu.networks import Network, bfloat16_backend, networks
from benchmarks.gpu.trial import Trial

Work = Callable[[Backend], Tensor]  # The same inputs, through either backend
Variants = Iterator[tuple[str, Work]]
Sequences = Sequence[tuple[int, int]]  # Of each: the rows that are cached, and the new ones


def random(backend: Backend, *shape: int, scale: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=backend.device).normal_(std=scale)


def _linear(backend: Backend, *shape: int, has_bias: bool = False) -> Linear:
    weight = random(backend, *shape, scale=shape[-1] ** -0.5)
    bias = random(backend, shape[0]) if has_bias else None
    if not backend.quantized:
        return backend.linear(weight, bias)
    stack, group = weight.view(-1, *shape[-2:]), BLOCK if len(shape) == 2 else EXPERT_GROUP
    return pack(stack, len(stack), bias, backend.allocate, backend.bits, group)


def _run(network: Callable[..., Tensor], x: Tensor, layout: Layout | None, backend: Backend) -> Tensor:
    """`network` also gets a function that gives a weight the backend's type."""
    compiled = backend.compile(lambda ops, x: network(ops, x, lambda weight: weight.to(backend.dtype)))
    return compiled(x.clone(), layout)


def _by_height(
    backend: Backend, heights: Sequence[int], width: int, network: Callable[..., Tensor], label: str = ""
) -> Variants:
    for rows in heights:
        yield f"{rows} rows{label}", partial(_run, network, random(backend, rows, width), None)


def _norms(backend: Backend, network: Network, heights: Sequence[int]) -> Variants:
    weight, bias = random(backend, 2, network.width)

    def norm(ops, x, own):
        return ops.norm(x, Norm(own(weight), None if network.is_gated else own(bias), 1e-6))

    return _by_height(backend, heights, network.width, norm)


def _gates(backend: Backend, network: Network, heights: Sequence[int]) -> Variants:
    return _by_height(backend, heights, 2 * network.inner, lambda ops, x, _: ops.gated_silu(x))


def _linears(backend: Backend, network: Network, heights: Sequence[int]) -> Variants:
    heads, width, inner, is_plain = network.heads, network.width, network.inner, not network.is_gated
    shapes = {  # Outputs, inputs, and whether it has a bias and a residual
        "qkv": ((heads.queries + 2 * heads.keys) * heads.size, width, is_plain or network.has_bias, False),
        "output": (width, heads.queries * heads.size, is_plain, True),
        "up": ((1 + network.is_gated) * inner, width, is_plain, False),
        "down": (width, inner, is_plain, True),
    }
    for name, (outputs, inputs, has_bias, adds) in [*shapes.items()][: 2 if network.experts else 4]:
        linear = _linear(backend, outputs, inputs, has_bias=has_bias)

        def multiply(ops, x, _, linear=linear, adds=adds):
            return ops.linear(x[:, : linear.inputs], linear, x[:, linear.inputs :] if adds else None)

        yield from _by_height(backend, heights, inputs + outputs * adds, multiply, f" of {name}")


def _rotations(backend: Backend, network: Network, heights: Sequence[int]) -> Variants:
    heads, (first, second) = network.heads, random(backend, 2, network.heads.size)

    def rotate(ops, x, own):
        is_normed = network.kind not in ("llama", "siglip")
        norms = [Norm(own(weight), None, 1e-6) if is_normed else None for weight in (first, second)]
        x = ops.rotate(x, 0, heads.queries, heads.size, norms[0])
        return ops.rotate(x, heads.queries * heads.size, heads.keys, heads.size, norms[1])

    for rows in heights:
        layout = bidirectional([rows], random(backend, rows, heads.size).float())
        x = random(backend, rows, (heads.queries + 2 * heads.keys) * heads.size)
        yield f"{rows} rows", partial(_run, rotate, x, layout)


def mixture(backend: Backend, network: Network) -> Experts:
    """Its router's logits are the first inputs."""
    count, width, inner = network.experts, network.width, network.inner
    router = torch.eye(count, width, device=backend.device, dtype=backend.dtype)
    linears = _linear(backend, count, 2 * inner, width), _linear(backend, count, width, inner)
    return Experts(router, *linears, network.top_k, True)


def routed_rows(backend: Backend, network: Network, rows: int) -> Tensor:
    """With no ties among their logits, which torch breaks in no stated order."""
    x, count = random(backend, rows, network.width), network.experts
    x[:, :count] = (torch.rand(rows, count, device=x.device).argsort() - count // 2) / 16
    return x


def _mixtures(backend: Backend, network: Network, heights: Sequence[int]) -> Variants:
    given = mixture(backend, network)

    def mix(ops, x, own):
        return ops.experts(x, Experts(own(given.router), given.gate_up, given.down, given.top_k, True), x / 8)

    for rows in heights:
        yield f"{rows} rows", partial(_run, mix, routed_rows(backend, network, rows), None)


def _paged(backend: Backend, network: Network, sequences: Sequences, mode: str) -> Work:
    """Pages are scattered, and what their last holder left in them is NaN."""
    heads, counts = network.heads, [pages_for(cached + rows) for cached, rows in sequences]
    tables = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    pairs = [(table.tolist(), *each) for table, each in zip(tables, sequences, strict=True)]
    old = [Run(table, 0, cached) for table, cached, _ in pairs if cached]
    new = [Run(table, cached, rows) for table, cached, rows in pairs]
    stop = np.concatenate([np.arange(run.start, run.start + run.rows) + 1 for run in new])
    cached, rows = np.array(sequences).T
    first = np.repeat(cached, rows) * (mode == "memory")
    stop = np.repeat(cached + rows, rows) if mode == "full" else stop
    x = random(backend, len(stop), (heads.queries + 2 * heads.keys) * heads.size, scale=1.5)
    earlier = random(backend, cached.sum(), 2 * heads.keys * heads.size, scale=1.5)

    def work(backend: Backend) -> Tensor:
        store = private_store(backend, 2, sum(counts), heads.keys, heads.size)
        store.keys.fill_(torch.nan)
        store.values.fill_(torch.nan)
        if old:
            unused = np.zeros(len(earlier), np.int64)
            backend.compile(lambda ops, x: ops.store(x, 0, store, 1))(earlier, Layout(old, unused, unused))

        def attend(ops, x):
            ops.store(x, heads.queries * heads.size, store, 1)
            return ops.attend(x, heads.queries, store, 1, network.window, mode == "memory")

        return backend.compile(attend)(x, Layout(new, first, stop)).view(-1, heads.size)

    return work


def unmasked(backend: Backend, network: Network, lengths: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """An encoder's attention, from its queries, keys and values."""
    heads, layout = network.heads, bidirectional(lengths)
    store = private_store(backend, 1, sum(map(pages_for, lengths)), heads.keys, heads.size)

    def attend(ops, x):
        ops.store(x, heads.queries * heads.size, store, 0)
        return ops.attend(x, heads.queries, store, 0)

    return lambda x: backend.compile(attend)(x, layout).view(-1, heads.size)


def _attentions(backend: Backend, network: Network, heights: Sequence[int]) -> Variants:
    """Long and short caches are split or not, and few or many queries take other tiles."""
    long, crowd = network.rows, heights[1]
    if network.is_encoder:
        for lengths in [long], [long // 3, 3, long // 2]:
            x = random(backend, sum(lengths), 3 * network.width, scale=1.5)
            yield f"{lengths} rows", lambda each, x=x, lengths=lengths: unmasked(each, network, lengths)(x)
        return
    context = max(long, 2 * network.window)
    steps = {
        "one decode": ([(2 * context + 1, 1)], "causal"),
        "short decodes": ([(5, 1), (14, 2)], "causal"),
        f"{crowd} decodes": ([(1 + index * context // crowd, 1) for index in range(crowd)], "causal"),
        "a prompt beside a decode": ([(context // 8, long - 1), (context, 1)], "causal"),
    }
    if network.family == "bagel":
        steps["a picture"] = [(50, long + 2), (0, long + 2)], "full"
    if network.kind == "whisper decoder":
        steps |= {f"memory and {rows} rows": ([(7 * long, rows)], "memory") for rows in (1, long)}
    for name, (sequences, mode) in steps.items():
        yield name, _paged(backend, network, sequences, mode)


def _operations(network: Network, backend: Backend) -> dict[str, Callable[..., Variants]]:
    operations = {"experts": _mixtures} if network.experts else {}
    if backend.quantized:  # The others do not change with it.
        return operations | {"linear": _linears} if network.bits <= backend.bits else {}
    operations |= {"attention": _attentions, "norm": _norms}
    if network.is_gated or (network.family, network.kind) == ("qwen3_omni", "siglip"):
        operations["rotation"] = _rotations
    return operations | ({"gate": _gates} if network.is_gated else {})


def check(trial: Trial, precision: Quantization) -> None:
    backend = bfloat16_backend(trial, precision)
    reference = TorchBackend(backend.device, torch.float32)
    for network in networks(trial):
        heights = trial.sized([1, 64, 100, network.rows], [1, 3])
        for name, variants in _operations(network, backend).items():
            with trial.step(f"{network}, {name}"):
                works = variants(backend, network, heights)
                errors = {variant: row_errors(work(backend), work(reference)) for variant, work in works}
                check_kernel(trial, f"{network}, {name}", errors)
