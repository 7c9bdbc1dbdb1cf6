"""The cascade as it runs beside a GPU: what its warm-up compiles, and what stays off the loop."""

import asyncio
import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from antiphon.engine.aside import Aside
from antiphon.engine.scope import Scope
from antiphon.loader import hardware
from antiphon.media.voice_activity import FRAME, VoiceActivity
from antiphon.models.piper import model as piper
from antiphon.protocol.parts import INPUT_RATE, Audio, Picture
from antiphon.protocol.requests import SpeechRequest, TranscriptionRequest
from tests.models.served import Served, chat
from tests.tiny import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endfor %}"
)
LAYER = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 16}
VIEWER = {
    "model_type": "idefics3",
    "architectures": ["Idefics3ForConditionalGeneration"],
    "text_config": LAYER | {"model_type": "llama", "vocab_size": 300, "pad_token_id": 0},
    "vision_config": LAYER | {"image_size": 256, "patch_size": 16},
    "scale_factor": 4,
    "image_token_id": len(byte_tokenizer()),
    "pad_token_id": 0,
}
EARS = {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "d_model": 64,
    "vocab_size": 1800,
    "pad_token_id": 0,
} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 64}.items()
}
CONTROLS = {"decoder_start_token_id": 3, "eos_token_id": 0, "no_timestamps_token_id": 298}


def save(folder, **files):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return str(folder)


@pytest.fixture
def compiled(monkeypatch):
    """The variants that Triton would compile. None is launched, so each kernel's output is zeros."""
    triton = pytest.importorskip("triton", reason="needs Triton")
    from triton.backends.compiler import GPUTarget

    h100 = SimpleNamespace(
        get_current_device=lambda: "uncompiled",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    variants = set()
    monkeypatch.setattr(triton.runtime.driver, "_active", h100)
    monkeypatch.setattr(
        triton.JITFunction, "_do_compile", lambda self, key, *_: variants.add((self.__name__, key))
    )
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
    return variants


@pytest.mark.parametrize("quantized", [False, True])
def test_no_request_compiles_a_kernel_after_the_warm_up(compiled, quantized, tmp_path, monkeypatch):
    from antiphon.kernels.gpu.backend import GpuBackend

    backend = GpuBackend(torch.device("cpu"), torch.float32, quantized=quantized)
    monkeypatch.setattr(hardware, "choose_backend", lambda *_: backend)
    monkeypatch.setattr(VoiceActivity, "__call__", lambda _, samples: np.ones(-(-len(samples) // FRAME)))
    parts = {
        "vision_model": save(tmp_path / "viewer", config=VIEWER),
        "asr_model": save(tmp_path / "ears", config=EARS, generation_config=CONTROLS),
    }
    short, long = (Audio(np.full(seconds * INPUT_RATE, 0.1, np.float32)) for seconds in (2, 25))
    picture = Picture(np.ones((30, 500, 3), np.uint8))
    typed = [chat(f"{size}" * size, max_tokens=3, min_tokens=3) for size in (1, 3, 7, 20, 100)]
    others = [
        chat(short, "Hi", max_tokens=2),
        chat(picture, "Hi", max_tokens=2),
        TranscriptionRequest(audio=long, prompt="Ada " * 30),
    ]
    with Served(tts_voice="none", load_format="dummy", max_model_len=512, **parts) as served:
        served._runner.run(served.host.warm_up())
        warm = set(compiled)
        for request in *typed, *others:
            served.one(request)
        crowd = [replace(typed[0], cache_salt=str(index)) for index in range(32)]
        assert not any(isinstance(reply, Exception) for reply in served.all([*crowd, *typed, *others]))
    assert {"_attend", "_join", "_norm"} <= {name for name, _ in warm}
    assert compiled - warm == set()


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_voice_leaves_the_loop_only_beside_a_gpu(published, tiny_llama, monkeypatch, has_gpu):
    published("HuggingFaceTB/SmolVLM-500M-Instruct")
    threads, synthesize = set(), piper._synthesize
    monkeypatch.setattr(
        piper,
        "_synthesize",
        lambda utterance: threads.add(threading.current_thread()) or synthesize(utterance),
    )
    with monkeypatch.context() as loading:
        loading.setattr(torch.cuda, "is_initialized", lambda: has_gpu)
        served = Served(tiny_llama, tts_voice="en_US-ljspeech-medium")
    with served:
        assert served.one(SpeechRequest(text="Hello. Goodbye.", voice="en_US-ljspeech-medium")).samples.any()
    assert [thread is threading.current_thread() for thread in threads] == [not has_gpu]


def test_work_aside_goes_by_urgency_and_survives_faults_and_hang_ups():
    order, may_end = [], threading.Event()

    def run(name):
        may_end.wait()
        order.append(name)
        return {"first": 1, "idle": 2, "hungry": 3}[name]

    async def scenario():
        aside, hungry = Aside(run, "test"), Scope()
        hungry.plays(0.5)
        names = ["first", "idle", "gone", "faulty", "hungry"]
        calls = [asyncio.create_task(aside(hungry if name == "hungry" else Scope(), name)) for name in names]
        await asyncio.sleep(0)
        calls[0].cancel()
        calls[2].cancel()
        may_end.set()
        return await asyncio.gather(*calls, return_exceptions=True)

    _, idle, _, fault, hungry = asyncio.run(scenario())
    assert (order, idle, hungry, type(fault)) == (["first", "hungry", "idle", "faulty"], 2, 3, KeyError)
