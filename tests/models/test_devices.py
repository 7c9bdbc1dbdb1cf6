"""With no GPU at hand, torch's meta device still catches a tensor that was left on the CPU."""

import numpy as np
import pytest
import torch

from antiphon.engine.owner import Owner
from antiphon.engine.span import Span
from antiphon.kernels.twins import TorchBackend
from antiphon.models.hardware import choose_backend
from antiphon.models.hub import Source, weight_files
from antiphon.nn.checkpoint import Checkpoint, Files
from antiphon.nn.siglip import Siglip
from antiphon.nn.whisper_encoder import LogMel, WhisperEncoder
from antiphon.types.config import EngineConfig
from tests.engine.rig import Rig, logits_alone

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

    logits = rig.run(scenario())
    assert (logits.device, logits.dtype, logits.shape) == (META, torch.float32, (1, 270))


def test_the_encoders_keep_to_their_device(published):
    def load(name):
        folder = published(name)
        return Checkpoint(Files(weight_files(folder)), TorchBackend(META, torch.bfloat16)), Source(
            str(folder)
        ).config

    checkpoint, config = load("openai/whisper-base")
    heard = WhisperEncoder(checkpoint / "model.encoder", config)(LogMel(80)(np.zeros(16_000, np.float32)))
    checkpoint, config = load("HuggingFaceTB/SmolVLM-500M-Instruct")
    seen = Siglip(checkpoint / "model.vision_model", config.vision_config)(torch.zeros(512, 512, 3))
    assert [(rows.device, rows.shape) for rows in (heard, seen)] == [(META, (50, 512)), (META, (1024, 768))]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_gives_the_logits_of_the_cpu(tiny_llama):
    on_cpu, on_gpu = (
        logits_alone(tiny_llama, PROMPT, backend=TorchBackend(torch.device(name), torch.float32))[0].cpu()
        for name in ("cpu", "cuda")
    )
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_step_never_waits_for_the_gpu(tiny_llama):
    rig = Rig(tiny_llama, backend=choose_backend(EngineConfig(device="cuda"), 1))

    async def write(mode):
        torch.cuda.set_sync_debug_mode(mode)
        with rig.kv(Owner(cache_salt=mode)) as kv:
            return [await kv.feed(span) for span in (*PROMPT, Span([5]), Span([6]))][-1].logits

    async def twice():
        try:
            return await write("default"), await write("error")  # Recording a graph does wait.
        finally:
            torch.cuda.set_sync_debug_mode("default")

    torch.testing.assert_close(*rig.run(twice()))
