"""Whole layers at real sizes, compiled for an H100 and never launched.

Their tensors are on the meta device, which also refuses any attempt to read a value back to the host.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton", reason="needs Triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from antiphon.kernels.gpu import attention, experts, matmul, rowwise  # noqa: E402
from antiphon.kernels.gpu.backend import GpuBackend  # noqa: E402
from antiphon.kernels.gpu.step import Step  # noqa: E402
from antiphon.kernels.ops import private_store  # noqa: E402
from antiphon.kernels.packing import blank  # noqa: E402
from antiphon.kernels.paged import Layout, Run, pages_for  # noqa: E402
from antiphon.kernels.weights import Experts, Norm  # noqa: E402
from antiphon.nn.layer import Attention, GatedMlp, GeluMlp, Heads, Layer, SharedExpert  # noqa: E402
from antiphon.nn.stack import Stack  # noqa: E402

META = torch.device("meta")
SHARED_MEMORY = 227 * 1024
# Qwen3-Omni's stacks: width, heads, the MLP's width, experts chosen, cache pages, and the rows of some steps
STACKS = {
    "thinker": (2048, Heads(32, 4, 128), 768, 8, 20_000, [1, 4096]),
    "talker": (1024, Heads(16, 2, 128), 384, 6, 20_000, [1, 4096]),
    "predictor": (1024, Heads(16, 8, 128), 3072, 0, 64, [1]),
    "vision": (1152, Heads(16, 16, 72), 4304, 0, 1024, [4096]),
    "audio": (1280, Heads(20, 20, 64), 5120, 0, 1024, [104]),
}


@pytest.fixture
def launches(monkeypatch):
    """Each compiled kernel and its grid, in place of launching it."""
    h100 = SimpleNamespace(
        get_current_device=lambda: "no device",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    run, seen = triton.JITFunction.run, []

    def compile_only(self, *args, grid, warmup, **kwargs):
        seen.append((run(self, *args, grid=grid, warmup=True, **kwargs), grid))

    monkeypatch.setattr(triton.runtime.driver, "_active", h100)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return seen


def stepper(name, dtype, bits=None):
    """Runs two layers of this stack, each a piece of its own, on runs that start at index `start`."""
    width, heads, inner, top_k, pages, _ = STACKS[name]
    backend, is_encoder = GpuBackend(META, dtype), name in ("vision", "audio")

    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device=META)

    def linear(*shape):
        if not bits:
            return backend.linear(empty(*shape))
        return blank(*(1, *shape)[-3:], bits, 128 if len(shape) == 3 else 32, backend.allocate)

    def gated(inner):
        return GatedMlp(linear(2 * inner, width), linear(width, inner))

    norm = Norm(empty(width), empty(width) if is_encoder else None, 1e-6)
    head_norm = None if is_encoder else Norm(empty(heads.size), None, 1e-6)
    qkv = linear((heads.queries + 2 * heads.keys) * heads.size, width)
    output = linear(width, heads.queries * heads.size)
    mlp = GeluMlp(linear(inner, width), linear(width, inner), tanh=True) if is_encoder else gated(inner)
    if top_k:
        mlp = Experts(
            empty(128, width), linear(128, 2 * inner, width), linear(128, width, inner), top_k, True
        )
    shared = SharedExpert(gated(768), empty(1, width)) if name == "talker" else None
    mixing = Attention(norm, qkv, output, head_norm, head_norm, rotary=name != "audio")
    store = private_store(backend, 2, pages, heads.keys, heads.size)
    stack = Stack([Layer(heads, mixing, norm, mlp, shared=shared)] * 2, norm, store, backend, [1])

    def step(rows, start=0, runs=1):
        stop = np.tile(np.arange(start, start + rows) + 1, runs)
        rotation = empty(len(stop), heads.size).float()
        layout = Layout([Run(range(pages_for(start + rows)), start, rows)] * runs, stop * 0, stop, rotation)
        stack(empty(len(stop), width), layout, lambda _, x: x)

    return step


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16], ids=str
)
def test_every_kernel_compiles(launches, dtype):
    for name, (*_, steps) in STACKS.items():
        for rows in steps:
            stepper(name, dtype)(rows)
    stepper("thinker", dtype, bits=4)(1)
    stepper("thinker", dtype, bits=4)(4096)
    stepper("thinker", dtype, bits=8)(1)
    kernels = {kernel for kernel, _ in launches}
    assert {kernel.name for kernel in kernels} == {
        name
        for module in (attention, experts, matmul, rowwise)
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction) and value is not matmul.weight_tile
    }
    for kernel in kernels:
        ptx = kernel.asm["ptx"]
        assert ".target sm_90" in ptx and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name
        # Tensor cores would round float32.
        on_tensor_cores = dtype == torch.bfloat16 and kernel.name in ("_attend", "_multiply", "_linear")
        assert ("mma.sync" in ptx or "wgmma.mma_async" in ptx) == on_tensor_cores, kernel.name


def test_a_decode_launches_the_same_at_any_length_and_compiles_once_for_any_batch(launches):
    step = stepper("thinker", torch.bfloat16)

    def decode(start, runs):
        launches.clear()
        step(1, start, runs)
        return list(launches)

    assert decode(0, 3) == decode(30_000, 3)
    assert len({tuple(kernel for kernel, _ in decode(5, runs)) for runs in (1, 2, 7, 16, 64)}) == 1


def test_a_layout_is_uploaded_once(launches, monkeypatch):
    upload, uploads = Step.upload, []
    monkeypatch.setattr(Step, "upload", lambda *args: uploads.append(args) or upload(*args))
    stepper("thinker", torch.bfloat16)(1)
    assert (len(uploads), sum(kernel.name == "_attend" for kernel, _ in launches)) == (1, 2)
