"""Which backend a device gets, and which kernels."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from antiphon.kernels.transfer import upload
from antiphon.loader import hardware
from antiphon.protocol.config import EngineConfig
from tests.gpu.test_running import run


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    def choose(**flags):
        backend = hardware.choose_backend(EngineConfig(device="cuda", **flags), 1)
        return type(backend).__name__, backend.dtype

    return choose


def test_a_gpu_gets_the_kernels_at_any_precision(choose):
    pytest.importorskip("triton", reason="needs Triton")
    assert choose() == ("GpuBackend", torch.bfloat16)
    assert choose(quantization="int8") == choose(quantization="int4") == ("GpuBackend", torch.bfloat16)
    assert choose(kernels="torch") == ("TorchBackend", torch.bfloat16)
    assert choose(dtype="float32") == ("GpuBackend", torch.float32)
    assert not torch.backends.cudnn.allow_tf32


def test_a_gpu_without_triton_gets_the_reference_kernels(choose, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choose() == ("TorchBackend", torch.bfloat16)
    assert "Triton is not installed" in caplog.text


def test_what_is_on_the_gpu_already_is_not_pinned():
    with FakeTensorMode():
        frames = torch.empty(2, device="cuda")
        assert upload(frames, frames.device) is frames


def test_a_cpu_imports_no_triton():
    script = (
        "import sys; from antiphon.loader.hardware import *;"
        "choose_backend(EngineConfig(device='cpu', dtype='float32'), 1);"
        "sys.exit('triton' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_torchs_own_kernels_can_take_the_place_of_ours():
    pytest.importorskip("triton", reason="needs Triton")
    run("", "alternatives.py")


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_attention_on_a_gpu_builds_no_plan_for_each_length(choose, kernels):
    torch.backends.cuda.enable_cudnn_sdp(True)
    choose(kernels=kernels)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
