"""With no GPU at hand, torch's meta device and a strict mode catch a tensor that was left on the CPU."""

import asyncio
from itertools import product
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional

from antiphon.engine.span import Span
from antiphon.kernels.filters import Filters
from antiphon.kernels.reference import TorchBackend
from antiphon.models import defaults
from tests.engine.rig import Rig, logits_alone
from tests.gpu.one_device import AttentionOnOneDevice, OneDevice, TwoDevices, check_launch
from tests.gpu.touring import H100_BYTES, tour

META = torch.device("meta")
PROMPT = [Span(list(range(10, 50)))]


@pytest.mark.parametrize("quantized", [False, True])
def test_the_decoder_keeps_to_its_device(tiny_llama, quantized):
    rig = Rig(tiny_llama, backend=TorchBackend(META, torch.bfloat16, quantized))

    async def scenario():
        with rig.kv() as kv:
            await kv.feed(*PROMPT)
            await kv.cut(3, 9)
            await kv.shift(3, -6)
            return (await kv.feed(Span([5]))).logits

    with OneDevice():
        logits = rig.run(scenario())
    assert (logits.device, logits.dtype, logits.shape) == (META, torch.float32, (1, 270))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, left: functional.linear(x[0], left[0]),
        lambda x, left: functional.conv1d(x, left),
        lambda x, left: functional.scaled_dot_product_attention(x, x, x, left[0]),
        lambda x, left: x[left.long()],
        lambda x, left: left.sum().add_(x.sum()),
    ],
)
def test_the_mode_fails_an_operation_on_two_devices(operation):
    x = torch.ones(2, 2, 2, device=META)
    with OneDevice():
        operation(x, torch.ones(2, 2, 2).to(META) * torch.tensor(0.5))
        with pytest.raises(TwoDevices):
            operation(x, torch.ones(2, 2, 2))


@pytest.fixture
def on_one_device(monkeypatch):
    """A GPU's backend on the meta device, where neither torch nor Triton may be given two devices."""
    triton = pytest.importorskip("triton", reason="needs Triton")
    from benchmarks.gpu.meta_card import meta_card

    async def on_this_thread(function, *arguments):  # A mode belongs to its thread.
        return function(*arguments)

    def launch(kernel, *arguments, **named):
        check_launch(kernel, (torch.empty(0, device=META), arguments, named))

    monkeypatch.setattr(asyncio, "to_thread", on_this_thread)
    with (
        meta_card(H100_BYTES),
        patch.object(triton.JITFunction, "run", launch),
        OneDevice(),
        AttentionOnOneDevice(),
    ):
        yield


FLAGS = {"bfloat16": {}, "int8": {"quantization": "int8"}, "reference": {"kernels": "torch"}}
OMNI = [*product(["qwen3-omni", "minicpm-o", "bagel"], ["bfloat16", "int8"]), ("bagel", "reference")]


@pytest.mark.parametrize(("name", "kind"), OMNI)
def test_an_omni_model_keeps_to_its_device(built, on_one_device, name, kind):
    tour(model=str(built(name)), **FLAGS[kind])


@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
@pytest.mark.slow
def test_the_cascade_keeps_to_its_device(published, on_one_device, kind):
    parts = {role: str(published(defaults.PARTS[role])) for role in ("asr_model", "vision_model")}
    tour(**parts, tts_voice="none", **FLAGS[kind])


def test_a_weight_that_is_left_on_the_cpu_is_found(tiny_qwen3_omni, on_one_device, monkeypatch):
    monkeypatch.setattr(Filters, "_own", lambda self, *weights: [each.to(self.dtype) for each in weights])
    with pytest.raises((TwoDevices, ExceptionGroup)) as caught:
        tour(model=str(tiny_qwen3_omni))
    assert "aten.convolution" in repr(caught.value)


@pytest.mark.parametrize("runner", ["antiphon", "transformers"])
def test_a_text_model_keeps_to_its_device(tiny_llama, on_one_device, runner):
    tour(model=str(tiny_llama), model_impl=runner)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_gives_the_logits_of_the_cpu(tiny_llama):
    on_cpu, on_gpu = (
        logits_alone(tiny_llama, PROMPT, backend=TorchBackend(torch.device(name), torch.float32))[0].cpu()
        for name in ("cpu", "cuda")
    )
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=1e-3)
