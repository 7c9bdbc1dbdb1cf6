"""The one transformer layer: pre-norm attention, optional cross-attention, then an MLP or experts."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from antiphon.kernels.ops import Ops, Rows
from antiphon.kernels.paged import KvStore
from antiphon.kernels.weights import Experts, Linear, Norm
from antiphon.nn.cuts import Unread
from antiphon.protocol.errors import LoadError


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int


@dataclass(frozen=True, eq=False)
class Attention:
    norm: Norm
    qkv: Linear
    output: Linear
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary: bool = False
    window: int = 0


@dataclass(frozen=True, eq=False)
class CrossAttention:
    norm: Norm
    query: Linear
    key_value: Linear
    output: Linear


@dataclass(frozen=True, eq=False)
class GatedMlp:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """Serves every row beside its chosen experts, as far as a sigmoid gate lets it."""

    mlp: GatedMlp
    gate: Tensor


@dataclass(frozen=True, eq=False)
class GeluMlp:
    up: Linear
    down: Linear
    tanh: bool

    def forward(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        return ops.linear(ops.gelu(ops.linear(x, self.up), self.tanh), self.down, residual)


@dataclass(frozen=True, eq=False)
class Layer:
    heads: Heads
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMlp | GeluMlp | Experts
    cross: CrossAttention | None = None
    shared: SharedExpert | None = None
    total: Callable[[Tensor], Tensor] | None = None  # If it is one rank's shard: sums a result over all ranks

    def __post_init__(self) -> None:
        # Native kernels would read past the end of a row.
        heads, attention = self.heads, self.attention
        if isinstance(attention.qkv, Unread):
            return
        expected = ((heads.queries + 2 * heads.keys) * heads.size, heads.queries * heads.size)
        if (attention.qkv.outputs, attention.output.inputs) != expected or heads.queries % heads.keys:
            raise LoadError("The checkpoint's attention weights do not match the heads in its config.json.")

    def cache(self, ops: Ops[Rows], x: Rows, store: KvStore, index: int) -> Rows:
        """Store the rows' keys and values. What is returned begins with their queries."""
        heads, attention = self.heads, self.attention
        key_column = heads.queries * heads.size
        qkv = ops.linear(ops.norm(x, attention.norm), attention.qkv)
        if attention.rotary:
            qkv = ops.rotate(qkv, 0, heads.queries, heads.size, attention.query_norm)
            qkv = ops.rotate(qkv, key_column, heads.keys, heads.size, attention.key_norm)
        ops.store(qkv, key_column, store, index)
        return qkv

    def forward(self, ops: Ops[Rows], x: Rows, store: KvStore, index: int) -> Rows:
        x = self.attend(ops, x, store, index, x)
        if cross := self.cross:
            queries = ops.linear(ops.norm(x, cross.norm), cross.query)
            recalled = ops.attend(queries, self.heads.queries, store, index, memory=True)
            x = ops.linear(recalled, cross.output, x)
        return self.mix(ops, x, x)

    def attend(self, ops: Ops[Rows], x: Rows, store: KvStore, index: int, residual: Rows | None) -> Rows:
        qkv, attention = self.cache(ops, x, store, index), self.attention
        attended = ops.attend(qkv, self.heads.queries, store, index, attention.window)
        return ops.linear(attended, attention.output, residual)

    def mix(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Rows:
        normed, mlp = ops.norm(x, self.mlp_norm), self.mlp
        if shared := self.shared:
            hidden = ops.gated_silu(ops.linear(normed, shared.mlp.gate_up))
            residual = ops.linear(ops.gate(hidden, normed, shared.gate), shared.mlp.down, residual)
        if isinstance(mlp, Experts):
            return ops.experts(normed, mlp, residual)
        if isinstance(mlp, GatedMlp):
            return ops.linear(ops.gated_silu(ops.linear(normed, mlp.gate_up)), mlp.down, residual)
        return mlp.forward(ops, normed, residual)
