"""Every operation in plain torch: the float path on any device, and the kernels' reference."""

import copy
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.kernels.filters import Filters
from antiphon.kernels.ops import MAX_REPLAYED_ROWS, Backend, Compiled, Network, Replayable
from antiphon.kernels.packing import pack
from antiphon.kernels.paged import PAGE, Indices, KvStore, Layout, pages_for
from antiphon.kernels.transfer import upload
from antiphon.kernels.weights import Experts, FloatLinear, Linear, Norm


def rotate_halves(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation.chunk(2, dim=-1)
    left, right = heads.float().chunk(2, dim=-1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1).to(heads.dtype)


@dataclass(frozen=True)
class _View:
    """What one run's rows attend to."""

    rows: slice
    pages: Tensor
    keys: slice
    mask: Tensor | None


@dataclass
class TorchOps:
    device: torch.device
    layout: Layout | None
    _views: dict[tuple[int, bool], list[_View]] = field(default_factory=dict)

    def columns_from(self, x: Tensor, column: int) -> Tensor:
        return x[:, column:]

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is not None:
            return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
        return functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype) * norm.weight

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None, expert: int = 0) -> Tensor:
        matrix = linear.matrix(expert).to(x.dtype)
        bias = None if linear.bias is None else linear.bias[: len(matrix)].to(x.dtype)
        y = functional.linear(x, matrix, bias)
        return y if residual is None else y + residual

    def gelu(self, x: Tensor, tanh: bool) -> Tensor:
        return functional.gelu(x, approximate="tanh" if tanh else "none")

    def gated_silu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def gate(self, x: Tensor, by: Tensor, weight: Tensor) -> Tensor:
        return x * functional.linear(by, weight).sigmoid()

    def experts(self, x: Tensor, experts: Experts, residual: Tensor) -> Tensor:
        shares, chosen = functional.linear(x, experts.router).float().softmax(dim=-1).topk(experts.top_k)
        if experts.renormalise:
            shares /= shares.sum(dim=-1, keepdim=True)
        y = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, rank = torch.where(chosen == expert)
            hidden = self.gated_silu(self.linear(x[rows], experts.gate_up, expert=expert))
            output = self.linear(hidden, experts.down, expert=expert)
            y.index_add_(0, rows, output * shares[rows, rank, None].to(x.dtype))
        return y + residual

    def rotate(self, x: Tensor, column: int, heads: int, size: int, norm: Norm | None) -> Tensor:
        assert self.layout is not None and self.layout.rotation is not None
        part = x[:, column : column + heads * size].unflatten(1, (heads, size))
        part.copy_(rotate_halves(self.norm(part, norm) if norm else part, self.layout.rotation[:, None]))
        return x

    def store(self, x: Tensor, column: int, store: KvStore, layer: int) -> None:
        _, _, heads, _, size = store.keys.shape
        pair = x[:, column : column + 2 * heads * size].unflatten(1, (2, heads, size)).to(store.keys.dtype)
        pages, offsets = self._slots
        store.keys[layer][pages, :, offsets] = pair[:, 0]
        store.values[layer][pages, :, offsets] = pair[:, 1]

    def attend(
        self, x: Tensor, heads: int, store: KvStore, layer: int, window: int = 0, memory: bool = False
    ) -> Tensor:
        _, _, kv_heads, _, size = store.keys.shape
        if (window, memory) not in self._views:
            self._views[window, memory] = self._make_views(window, memory)
        outputs = []
        for view in self._views[window, memory]:
            queries = x[view.rows, : heads * size].unflatten(1, (heads, size)).transpose(0, 1)
            keys, values = (
                cache[layer].transpose(0, 1)[:, view.pages].flatten(1, 2)[None, :, view.keys].to(x.dtype)
                for cache in (store.keys, store.values)
            )
            y = functional.scaled_dot_product_attention(
                queries[None], keys, values, view.mask, enable_gqa=heads != kv_heads
            )
            outputs.append(y[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    @cached_property
    def _slots(self) -> tuple[Tensor, Tensor]:
        assert self.layout is not None
        slots = torch.from_numpy(self.layout.slots).to(self.device)
        return slots // PAGE, slots % PAGE

    def _make_views(self, window: int, memory: bool) -> list[_View]:
        assert self.layout is not None
        first, stop = torch.from_numpy(self.layout.first), torch.from_numpy(self.layout.stop)
        if memory:
            first, stop = torch.zeros_like(first), first
        elif window:
            first = torch.maximum(first, stop - window)
        views, row = [], 0
        for run in self.layout.runs:
            rows = slice(row, row + run.rows)
            low, high = int(first[rows].min()), int(stop[rows].max())
            mask = None
            if first[rows].max() > low or stop[rows].min() < high:
                index = torch.arange(low, high)
                mask = ((index >= first[rows, None]) & (index < stop[rows, None])).to(self.device)
            pages = torch.tensor(run.pages[low // PAGE : pages_for(high)], device=self.device)
            views.append(_View(rows, pages, slice(low % PAGE, low % PAGE + high - low), mask))
            row += run.rows
        return views


class TorchBackend:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantized: bool = False, bits: int = 8
    ) -> None:
        self.device = device
        self.dtype = self.cache_dtype = dtype
        self.quantized, self.bits = quantized, bits
        self.runs_behind = device.type != "cpu"
        self.filters = Filters(device, dtype)
        if device.type == "cuda":
            # On an H100 torch prefers cuDNN's attention, which builds a plan for each new length.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        weight = weight.reshape(-1, *weight.shape[-2:])
        if self.quantized:
            return pack(weight, len(weight), bias, self.allocate)
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True)
        return FloatLinear(weight.to(self.device, self.dtype, copy=True), bias)

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.int8, device=self.device)

    def unquantised(self) -> Backend:
        other = copy.copy(self)
        other.quantized = False
        return other

    def page_bytes(self, layers: int, heads: int, size: int) -> int:
        return 2 * layers * heads * PAGE * size * self.dtype.itemsize

    def kv_store(self, memory: Tensor, layers: int, heads: int, size: int) -> KvStore:
        pages = memory[:, : self.page_bytes(layers, heads, size)].view(self.dtype)
        return KvStore(*pages.unflatten(1, (layers, 2, heads, PAGE, size)).transpose(0, 1).unbind(2))

    def move(self, store: KvStore, old: Indices, new: Indices) -> None:
        source, target = self._places(old), self._places(new)
        for cache in (*store.keys, *store.values):  # Layer by layer, or the copy takes gigabytes.
            cache[target] = cache[source]

    def turn(self, store: KvStore, slots: Indices, rotation: Tensor) -> None:
        places, rotation = self._places(slots), upload(rotation, self.device)
        for keys in store.keys:
            keys[places] = rotate_halves(keys[places], rotation)

    def _places(self, slots: Indices) -> tuple[Tensor, slice, Tensor]:
        return upload(slots // PAGE, self.device), slice(None), upload(slots % PAGE, self.device)

    def replaying(self, function: Replayable, most_rows: int = MAX_REPLAYED_ROWS) -> Replayable:
        return function

    def compile(self, network: Network) -> Compiled:
        def run(x: Tensor, layout: Layout | None = None) -> Tensor:
            return network(TorchOps(self.device, layout), x.to(self.device, self.dtype))

        return run
