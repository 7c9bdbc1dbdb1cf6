"""What a network may do, and what a backend must supply.

A network is a function of `(ops, rows)`. The torch backend runs it on tensors. The CPU backend runs
it once on placeholders, and from then on replays the recording in a single native call.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from antiphon.kernels.filters import Filters
from antiphon.kernels.paged import Indices, KvStore, Layout
from antiphon.kernels.weights import Experts, Linear, Norm

Rows = TypeVar("Rows")


class Ops(Protocol[Rows]):
    """Operations on (rows, width) activations. `rotate`, `gate` and the activations may reuse their input."""

    def columns_from(self, x: Rows, column: int) -> Rows:
        """Of a network's input, which is how it takes two things."""

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, linear: Linear, residual: Rows | None = None) -> Rows: ...

    def gelu(self, x: Rows, tanh: bool) -> Rows: ...

    def gated_silu(self, x: Rows) -> Rows:
        """SiLU of the left half, times the right half."""

    def gate(self, x: Rows, by: Rows, weight: Tensor) -> Rows:
        """Each row of `x`, times the sigmoid of its row of `by` dotted with `weight`."""

    def experts(self, x: Rows, experts: Experts, residual: Rows) -> Rows: ...

    def rotate(self, x: Rows, column: int, heads: int, size: int, norm: Norm | None) -> Rows:
        """Normalise, then apply the layout's rotation to, the `heads` heads that begin at `column`."""

    def store(self, x: Rows, column: int, store: KvStore, layer: int) -> None:
        """Cache the keys that begin at `column`, and the values that follow them."""

    def attend(
        self, x: Rows, heads: int, store: KvStore, layer: int, window: int = 0, memory: bool = False
    ) -> Rows:
        """Attention of the queries at column 0, within the last `window` indices if that is not 0."""


Network = Callable[[Ops[Any], Any], Any]


Replayable = Callable[..., tuple[Tensor, ...]]
MAX_REPLAYED_ROWS = 64  # A larger batch is launched anew each time.


class Compiled(Protocol):
    def __call__(self, x: Tensor, layout: Layout | None = None) -> Tensor: ...


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype  # Of activations
    cache_dtype: torch.dtype
    quantized: bool
    bits: int  # If it is quantised: 8, or 4 for the weights that can bear it
    runs_behind: bool  # Its work is queued, so reading a result makes the host wait.
    filters: Filters  # They are never quantised.

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Prepare (outputs, inputs) or (experts, outputs, inputs) weights. They keep at least 8 bits."""

    def allocate(self, size: int) -> Tensor:
        """Bytes for packed weights."""

    def unquantised(self) -> "Backend":
        """The same device, for a network that keeps its weights as floats."""

    def page_bytes(self, layers: int, heads: int, size: int) -> int: ...

    def kv_store(self, memory: Tensor, layers: int, heads: int, size: int) -> KvStore:
        """A view of (pages, bytes) memory. Each page may have more bytes than it needs."""

    def move(self, store: KvStore, old: Indices, new: Indices) -> None:
        """Copy keys and values between slots. Where those overlap, a slot is listed as old before as new."""

    def turn(self, store: KvStore, slots: Indices, rotation: Tensor) -> None:
        """Rotate the keys in these slots by one rotation, which is on the host."""

    def compile(self, network: Network) -> Compiled: ...

    def replaying(self, function: Replayable, most_rows: int = MAX_REPLAYED_ROWS) -> Replayable:
        """On a GPU, record the function's launches once, and from then on replay them.

        It takes and returns tensors of equally many rows, and perhaps a layout of one row a run. What
        it launches may depend on their shapes alone, and running a row twice must do no harm.
        """


def private_store(backend: Backend, layers: int, pages: int, heads: int, size: int) -> KvStore:
    """For a network whose cache lasts one call."""
    page_bytes = backend.page_bytes(layers, heads, size)
    memory = torch.empty(pages, page_bytes, dtype=torch.uint8, device=backend.device)
    return backend.kv_store(memory, layers, heads, size)
