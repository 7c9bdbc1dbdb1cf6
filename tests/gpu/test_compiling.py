"""Every family's kernels at its published sizes, compiled for three cards and never launched.

The shapes are those that the models launch as they serve requests on the meta device.
"""

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton", reason="needs Triton")

from antiphon.kernels.gpu import attention, experts, matmul, rowwise  # noqa: E402
from antiphon.kernels.gpu.backend import GpuBackend  # noqa: E402
from antiphon.kernels.gpu.step import Step  # noqa: E402
from antiphon.kernels.ops import private_store  # noqa: E402
from antiphon.kernels.paged import Layout, Run, pages_for  # noqa: E402
from antiphon.kernels.weights import Experts, Norm  # noqa: E402
from antiphon.models import defaults  # noqa: E402
from antiphon.nn.layer import Attention, Heads, Layer  # noqa: E402
from antiphon.nn.stack import Stack  # noqa: E402
from benchmarks.gpu.full_size_memory import WRITERS  # noqa: E402
from benchmarks.gpu.meta_card import META, meta_card  # noqa: E402
from tests.gpu.ahead import SHARED_MEMORY, compile_for, noting_launches, one_of_each_kind, spilled_bytes  # noqa: E402
from tests.gpu.touring import H100_BYTES, tour  # noqa: E402

# Under int4 all but the thinker is in int8, and only experts take unquantised weights through our kernels.
SERVED = [*((name, "int4") for name in (*WRITERS, "cascade")), ("qwen3-omni", "none")]


@pytest.fixture(scope="module")
def launched(shared, published, tmp_path_factory):
    def launched(name, **flags):
        if name == "cascade":
            flags |= {role: str(published(defaults.PARTS[role])) for role in ("asr_model", "vision_model")}
            flags["tts_voice"] = "none"
        else:
            WRITERS[name](shared / "models" / name, folder := tmp_path_factory.mktemp(name))
            flags["model"] = str(folder)
        with meta_card(flags.pop("card_bytes", H100_BYTES)), noting_launches() as launches:
            tour(load_format="dummy", **flags)
        return set(launches)

    return launched


@pytest.fixture(scope="module")
def kinds(launched):
    return one_of_each_kind({each for name, bits in SERVED for each in launched(name, quantization=bits)})


def faults(capability, launches, in_bfloat16=True):
    for launch in launches:
        compiled = compile_for(capability, launch)
        ptx = compiled.asm["ptx"]
        assert f".target sm_{capability}" in ptx
        if compiled.metadata.shared > SHARED_MEMORY[capability]:
            yield f"{launch} takes {compiled.metadata.shared} bytes of shared memory"
        if in_bfloat16 and (spilled := spilled_bytes(compiled)):
            yield f"{launch} spills {spilled} bytes"
        # Tensor cores would round float32.
        on_tensor_cores = in_bfloat16 and launch.name in ("_attend", "_multiply", "_linear")
        if ("mma.sync" in ptx or "wgmma.mma_async" in ptx) != on_tensor_cores:
            yield f"{launch} should {'' if on_tensor_cores else 'not '}use tensor cores"


@pytest.mark.slow
def test_the_families_launch_every_kernel(kinds):
    assert {each.name for each in kinds} == {
        name
        for module in (attention, experts, matmul, rowwise)
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction) and value is not matmul.weight_tile
    }


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.slow
def test_every_kind_of_launch_fits_the_card_and_spills_nothing(kinds, capability):
    found = [*faults(capability, kinds)]
    assert not found, "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_float32_fits_the_card(launched, capability):
    launches = launched("qwen3-omni", dtype="float32", quantization="none", card_bytes=4 * H100_BYTES)
    assert not [*faults(capability, one_of_each_kind(launches), in_bfloat16=False)]


@pytest.fixture
def launches():
    with noting_launches() as launches:
        yield launches


def step(start=0, runs=1):
    """Decodes through two layers of experts, each a piece of its own."""
    backend, heads, width = GpuBackend(META, torch.bfloat16), Heads(32, 4, 128), 256

    def empty(*shape):
        return torch.empty(shape, dtype=backend.dtype, device=META)

    def linear(*shape):
        return backend.linear(empty(*shape))

    norm = Norm(empty(width), None, 1e-6)
    mixing = Attention(norm, linear(40 * heads.size, width), linear(width, 32 * heads.size), rotary=True)
    mlp = Experts(empty(128, width), linear(128, 128, width), linear(128, width, 64), 8, True)
    store = private_store(backend, 2, 20_000, heads.keys, heads.size)
    stop, rotation = np.full(runs, start + 1), empty(runs, heads.size).float()
    layout = Layout([Run(range(pages_for(start + 1)), start, 1)] * runs, stop * 0, stop, rotation)
    Stack([Layer(heads, mixing, norm, mlp)] * 2, norm, store, backend, [1])(empty(runs, width), layout)


def test_a_decode_launches_the_same_at_any_length_and_compiles_once_for_any_batch(launches):
    def decode(start, runs):
        launches.clear()
        step(start, runs)
        return [(each, each.grid) for each in launches]

    assert decode(0, 3) == decode(30_000, 3)
    assert len({tuple(kernel for kernel, _ in decode(5, runs)) for runs in (1, 2, 7, 16, 64)}) == 1


def test_a_layout_is_uploaded_once(launches, monkeypatch):
    upload, uploads = Step.upload, []
    monkeypatch.setattr(Step, "upload", lambda *args: uploads.append(args) or upload(*args))
    step()
    assert (len(uploads), sum(each.name == "_attend" for each in launches)) == (1, 2)
