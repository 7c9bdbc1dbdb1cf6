"""The GPU backend: the reference, with Triton kernels wherever torch would wait or launch many times."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from antiphon.kernels import unmasked
from antiphon.kernels.gpu import attention, graphs, matmul, rowwise
from antiphon.kernels.gpu.experts import by_tiles, mix_experts
from antiphon.kernels.gpu.step import Step
from antiphon.kernels.ops import MAX_REPLAYED_ROWS, Compiled, Network, Replayable
from antiphon.kernels.paged import KvStore, Layout
from antiphon.kernels.reference import TorchBackend, TorchOps
from antiphon.kernels.weights import Experts, Linear, Norm, PackedLinear


@dataclass(frozen=True)
class Choices:
    """Whose kernels run, where torch has some of its own. docs/gpu.md gives the reasons for the defaults."""

    encoder_attention: Literal["auto", "triton", "torch"] = "auto"
    multiply_experts: Callable[..., Tensor] = by_tiles

    def attends_in_torch(self, head_size: int) -> bool:
        is_padded_by_ours = head_size.bit_count() > 1
        return is_padded_by_ours if self.encoder_attention == "auto" else self.encoder_attention == "torch"


@dataclass
class GpuOps(TorchOps):
    step: Step | None = None
    choices: Choices = Choices()

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.norm(x.contiguous(), norm)

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None, expert: int = 0) -> Tensor:
        if not isinstance(linear, PackedLinear):
            return super().linear(x, linear, residual)
        return matmul.linear(x.contiguous(), linear, None if residual is None else residual.contiguous())

    def gated_silu(self, x: Tensor) -> Tensor:
        return rowwise.gated_silu(x.contiguous())

    def experts(self, x: Tensor, experts: Experts, residual: Tensor) -> Tensor:
        return mix_experts(x.contiguous(), experts, residual.contiguous(), self.choices.multiply_experts)

    def rotate(self, x: Tensor, column: int, heads: int, size: int, norm: Norm | None) -> Tensor:
        assert self.layout is not None and self.layout.rotation is not None
        assert norm is None or norm.bias is None, "Heads take only an RMS norm."
        return rowwise.rotate(x.contiguous(), self.layout.rotation.contiguous(), column, heads, size, norm)

    def store(self, x: Tensor, column: int, store: KvStore, layer: int) -> None:
        assert self.step is not None
        attention.store(x.contiguous(), self.step, column, store, layer)

    def attend(
        self, x: Tensor, heads: int, store: KvStore, layer: int, window: int = 0, memory: bool = False
    ) -> Tensor:
        if isinstance(self.layout, unmasked.Unmasked) and self.choices.attends_in_torch(store.keys.shape[-1]):
            return unmasked.attend(x, self.layout, heads, store, layer, window, memory)
        assert self.step is not None
        return attention.attend(x.contiguous(), self.step, heads, store, layer, window, memory)


class GpuBackend(TorchBackend):
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        records: bool = False,
        quantized: bool = False,
        bits: int = 8,
    ) -> None:
        super().__init__(device, dtype, quantized, bits)
        self.runs_behind = True
        self.choices = Choices()
        self._recorder = graphs.Recorder(device) if records else None
        # A stack's pieces are separate networks that are given the same layout.
        self._steps: WeakKeyDictionary[Layout, Step] = WeakKeyDictionary()

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return super().linear(weight if self.quantized else weight.contiguous(), bias)

    def replaying(self, function: Replayable, most_rows: int = MAX_REPLAYED_ROWS) -> Replayable:
        return (
            graphs.Replayed(function, self._recorder, self._steps, most_rows) if self._recorder else function
        )

    def compile(self, network: Network) -> Compiled:
        def run(x: Tensor, layout: Layout | None = None) -> Tensor:
            x = x.to(self.device, self.dtype)
            with torch.cuda.device_of(x):  # Triton launches on the current device, wherever its tensors are.
                if layout and layout not in self._steps:
                    self._steps[layout] = Step.upload(layout, self.device)
                step = self._steps[layout] if layout else None
                return network(GpuOps(self.device, layout, step=step, choices=self.choices), x)

        return run
