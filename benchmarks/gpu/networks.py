"""Each family's stacks of layers at their published sizes, and the backend that runs them."""

import gc
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch

from antiphon.kernels.gpu.backend import GpuBackend
from antiphon.loader.hardware import choose_backend
from antiphon.nn.layer import Heads
from antiphon.protocol.config import EngineConfig, Quantization
from benchmarks.gpu.trial import Trial

Kind = Literal["llama", "qwen3", "qwen3_moe", "talker", "siglip", "whisper encoder", "whisper decoder"]


@dataclass(frozen=True)
class Network:
    family: str
    role: str
    kind: Kind  # The nearest layers that transformers has
    width: int
    heads: Heads
    inner: int  # The width of the MLP, or of each expert
    rows: int = 4096  # Of a long step, or of an encoder's input
    experts: int = 0
    top_k: int = 0
    window: int = 0
    has_bias: bool = False
    bits: int = 8  # The fewest that its weights ever take

    def __str__(self) -> str:
        return f"{self.family} {self.role}"

    @property
    def is_encoder(self) -> bool:
        return self.kind in ("siglip", "whisper encoder")

    @property
    def is_gated(self) -> bool:
        """These also have RMS norms and rotary positions. The others have biases throughout."""
        return not self.is_encoder and self.kind != "whisper decoder"

    def shrunk(self) -> "Network":
        """Each row takes both its experts, since among so few rows one near tie would stand out."""
        size, experts = 32 if self.heads.size.bit_count() == 1 else 48, 2 * bool(self.experts)
        heads = Heads(2, 2 if self.heads.queries == self.heads.keys else 1, size)
        sizes = {"width": 2 * size, "heads": heads, "inner": 32, "rows": 9, "window": min(self.window, 5)}
        return replace(self, **sizes, experts=experts, top_k=experts)


NETWORKS = (
    Network("qwen3_omni", "thinker", "qwen3_moe", 2048, Heads(32, 4, 128), 768, experts=128, top_k=8, bits=4),
    Network("qwen3_omni", "talker", "talker", 1024, Heads(16, 2, 128), 384, experts=128, top_k=6),
    Network("qwen3_omni", "predictor", "qwen3", 1024, Heads(16, 8, 128), 3072, 16),
    Network("qwen3_omni", "hearing", "whisper encoder", 1280, Heads(20, 20, 64), 5120, 104),
    Network("qwen3_omni", "sight", "siglip", 1152, Heads(16, 16, 72), 4304),
    Network("minicpm_o", "thinker", "qwen3", 4096, Heads(32, 8, 128), 12288, bits=4),
    Network("minicpm_o", "talker", "llama", 768, Heads(12, 12, 64), 3072, 1024),
    Network("minicpm_o", "hearing", "whisper encoder", 1024, Heads(16, 16, 64), 4096, 1500),
    Network("minicpm_o", "sight", "siglip", 1152, Heads(16, 16, 72), 4304, 1024),
    Network("bagel", "decoder", "qwen3", 3584, Heads(28, 4, 128), 18944, has_bias=True, bits=4),
    Network("bagel", "sight", "siglip", 1152, Heads(16, 16, 72), 4304, 4900),
    Network("llm", "of 8B", "llama", 4096, Heads(32, 8, 128), 14336, bits=4),
    Network("llm", "with a window", "llama", 896, Heads(14, 2, 64), 4864, window=512, has_bias=True, bits=4),
    Network("smolvlm", "decoder", "llama", 960, Heads(15, 5, 64), 2560, bits=4),
    Network("smolvlm", "sight", "siglip", 768, Heads(12, 12, 64), 3072, 1024),
    Network("whisper", "encoder", "whisper encoder", 512, Heads(8, 8, 64), 2048, 1500),
    Network("whisper", "decoder", "whisper decoder", 512, Heads(8, 8, 64), 2048, 224),
)


def networks(trial: Trial) -> list[Network]:
    """A dry run takes one of each sort, since the interpreter is slow."""
    sorts = {(each.kind, each.window): each.shrunk() for each in reversed(NETWORKS)}
    return trial.sized([*NETWORKS], [*sorts.values()][::-1])


@cache
def _emulate() -> ExitStack:
    """For the rest of this process, which is the part's own."""
    from tests.gpu.emulation import emulated_gpu

    stack = ExitStack()
    stack.enter_context(emulated_gpu())
    return stack


def bfloat16_backend(trial: Trial, precision: Quantization = "none") -> GpuBackend:
    """What a server gets on the card, or else the same kernels interpreted, and graphs on tape.

    Take a new one once its graphs are let go: torch refuses to record into a pool whose last graph has gone.
    """
    gc.collect()  # Or an old graph might be freed during a recording, which spoils that.
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # References are in float32.
    if trial.is_dry:
        _emulate()
        bits = 4 if precision == "int4" else 8
        return GpuBackend(torch.device("cpu"), torch.bfloat16, True, precision != "none", bits)
    backend = choose_backend(EngineConfig(device="cuda", quantization=precision), 1)
    assert isinstance(backend, GpuBackend) and backend.dtype == torch.bfloat16
    return backend
