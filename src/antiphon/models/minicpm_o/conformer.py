"""The flow's encoder, from speech codes to two rough frames for each."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, pad, scaled_dot_product_attention, silu

from antiphon.kernels.ops import Ops
from antiphon.kernels.weights import Linear
from antiphon.models.minicpm_o.streams import Past, angles, convolve, heads, normed
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.settings import Supported

LOOK_AHEAD = 3  # Codes
CONFORMER_SETTINGS: Supported = {  # Of flow.yaml, whose values are read as text
    "input_layer": ("linear",),
    "pos_enc_layer_type": ("rel_pos_espnet",),
    "selfattention_layer_type": ("rel_selfattn",),
    "normalize_before": ("true", "True"),
    "pre_lookahead_len": (str(LOOK_AHEAD),),
    "up_stride": ("2",),
}
_QUERY_ROWS = 128  # At once. The scores of a whole long speech would take gigabytes.


class _ConformerBlock:
    def __init__(self, weights: Checkpoint, is_half_rate: bool) -> None:
        attention, self._is_half_rate = weights / "self_attn", is_half_rate
        self._norm, self._mlp_norm = (weights.norm(name, 1e-12) for name in ("norm_mha", "norm_ff"))
        self._qkv = attention.linear("linear_q", "linear_k", "linear_v")
        self._distance, self._output = attention.linear("linear_pos"), attention.linear("linear_out")
        self._key_bias, self._distance_bias = (attention.tensor(f"pos_bias_{end}")[:, None] for end in "uv")
        self._up, self._down = (weights.linear(f"feed_forward.w_{index}") for index in (1, 2))

    def __call__(self, ops: Ops[Tensor], x: Tensor, past: Past) -> Tensor:
        size = self._key_bias.shape[2]
        queries, *pair = heads(ops.linear(normed(ops, x, self._norm), self._qkv), size).chunk(3, dim=1)
        new = torch.cat(pair, dim=3)
        [old] = past.get(self) or [new[:, :, :0]]
        cache = torch.cat([old, new], dim=2)
        if self._is_half_rate:  # The makers store it twice over, to be as long as the others.
            past.put(self, lambda: past.trimmed(cache, cache).chunk(2, dim=2)[0])
        else:
            past.put(self, lambda: past.trimmed(old, new))
        y = self._attend(ops, queries, *cache.chunk(2, dim=3))
        x = ops.linear(y.transpose(1, 2).flatten(2), self._output, x)
        return ops.linear(silu(ops.linear(normed(ops, x, self._mlp_norm), self._up)), self._down, x)

    def _attend(self, ops: Ops[Tensor], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        (_, count, left, size), total = queries.shape, keys.shape[2]
        counting, results = partial(torch.arange, device=queries.device), []
        turns = angles(counting(total - 1, -left, -1), count * size // 2)
        waves = torch.stack([turns.sin(), turns.cos()], 2).flatten(1)
        distances = heads(ops.linear(waves, self._distance), size).mT
        for some in queries.split(_QUERY_ROWS, dim=2):
            left -= (rows := some.shape[2])
            near = distances[:, :, left : left + total + rows - 1]
            index = counting(total) + counting(rows - 1, -1, -1)[:, None]
            scores = (some + self._distance_bias) / math.sqrt(size) @ near
            scores = scores.gather(3, index.expand(*scores.shape[:2], -1, -1))
            results.append(scaled_dot_product_attention(some + self._key_bias, keys, values, scores))
        return torch.cat(results, dim=2)


def _causal(ops: Ops[Tensor], x: Tensor, linear: Linear, past: Past) -> Tensor:
    reach = linear.inputs // x.shape[2] - 1
    x = torch.cat([*(past.get(linear) or [x.new_zeros(len(x), reach, x.shape[2])]), x], dim=1)
    past.put(linear, x[:, -reach:].clone)
    return convolve(ops, x, linear)


class Conformer:
    def __init__(self, flow: Checkpoint) -> None:
        root, self._backend = flow / "encoder", flow.backend
        self._table = flow.table("input_embedding")
        self._embeddings = [
            (root.linear(f"{name}.out.0"), root.norm(f"{name}.out.1", 1e-5)) for name in ("embed", "up_embed")
        ]
        self._ahead, self._behind = (root.linear(f"pre_lookahead_layer.conv{index}") for index in (1, 2))
        self._slow, self._fast = (
            [_ConformerBlock(each, name == "encoders") for each in (root / name).numbered("norm_ff.weight")]
            for name in ("encoders", "up_encoders")
        )
        self._up = root.linear("up_layer.conv")
        self._norm, self._output = root.norm("after_norm", 1e-5), flow.linear("encoder_proj")

    def __call__(self, codes: Tensor, past: Past, is_last: bool) -> Tensor:
        return self._backend.compile(partial(self._encode, past, is_last))(self._table[codes])

    def _embed(self, ops: Ops[Tensor], x: Tensor, index: int) -> Tensor:
        linear, norm = self._embeddings[index]
        return normed(ops, ops.linear(x, linear), norm) * math.sqrt(linear.outputs)

    def _encode(self, past: Past, is_last: bool, ops: Ops[Tensor], x: Tensor) -> Tensor:
        x = pad(self._embed(ops, x, 0), (0, 0, 0, LOOK_AHEAD * is_last))
        x = x[:, :-LOOK_AHEAD] + _causal(ops, leaky_relu(convolve(ops, x, self._ahead)), self._behind, past)
        for block in self._slow:
            x = block(ops, x, past)
        x = self._embed(ops, _causal(ops, x.repeat_interleave(2, dim=1), self._up, past), 1)
        for block in self._fast:
            x = block(ops, x, past)
        return ops.linear(normed(ops, x, self._norm), self._output)
