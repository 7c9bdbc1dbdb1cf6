"""Loads Llama-style weights, which SmolLM3, Qwen2, Qwen3 and their MoE forms share, into the decoder."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from antiphon.kernels.weights import Experts
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.decoder import DecoderWeights
from antiphon.nn.layer import Attention, GatedMlp, Heads, Layer, SharedExpert
from antiphon.nn.rotary import Rotary, unsupported_rope
from antiphon.nn.settings import SILU, Supported, refuse, unsupported

Config = Any  # A transformers configuration, which fills in what config.json leaves out.
_TEXT_HEAD = "lm_head"
# Biases, the norms of heads and shared experts are taken wherever the checkpoint has their tensors.
_SUPPORTED: Supported = {
    "layer_types": ("full_attention", "sliding_attention"),
    "is_causal": (True,),
    "is_heterogeneous": (False,),
}


def heads_of(config: Config) -> Heads:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Heads(config.num_attention_heads, config.num_key_value_heads, size)


def unsupported_feature(config: Config) -> str | None:
    if config.hidden_act not in SILU:
        return f"the {config.hidden_act} activation (hidden_act)"
    return unsupported(config, _SUPPORTED) or unsupported_rope(config.rope_parameters, heads_of(config).size)


def _expert_count(config: Config) -> int:
    return getattr(config, "num_experts", 0) or getattr(config, "num_local_experts", 0)


def _has_experts(config: Config, index: int) -> bool:
    if not _expert_count(config) or index in config.mlp_only_layers:
        return False
    return (index + 1) % config.decoder_sparse_step == 0


def _window(config: Config, index: int) -> int:
    kinds = getattr(config, "layer_types", None)
    slides = kinds[index] == "sliding_attention" if kinds else getattr(config, "use_sliding_window", False)
    return (config.sliding_window or 0) if slides else 0


def _has_rope(config: Config, index: int) -> bool:
    flags = getattr(config, "no_rope_layers", None)  # Despite its name, 1 marks a layer that has RoPE.
    return not flags or bool(flags[index])


def expert_parameters(config: Config) -> int:
    sparse = sum(_has_experts(config, index) for index in range(config.num_hidden_layers))
    return sparse and sparse * _expert_count(config) * 3 * config.moe_intermediate_size * config.hidden_size


def layer_parameters(config: Config) -> int:
    heads, layers = heads_of(config), range(config.num_hidden_layers)
    widths = len(layers) * 2 * (heads.queries + heads.keys) * heads.size
    widths += sum(3 * config.intermediate_size for index in layers if not _has_experts(config, index))
    return widths * config.hidden_size + expert_parameters(config)


def multiplied_parameters(config: Config) -> int:
    """How many weights the linear layers hold, the head included."""
    return layer_parameters(config) + config.vocab_size * config.hidden_size


def _load_mlp(mlp: Checkpoint) -> GatedMlp:
    return GatedMlp(mlp.linear("gate_proj", "up_proj"), mlp.linear("down_proj"))


def _load_experts(mlp: Checkpoint, config: Config) -> Experts:
    experts, count = mlp / "experts", _expert_count(config)
    if "gate_up_proj" in experts:
        gate_up, down = experts.stacked_experts("gate_up_proj"), experts.stacked_experts("down_proj")
    else:
        gate_up, down = experts.experts(count, "gate_proj", "up_proj"), experts.experts(count, "down_proj")
    return Experts(
        mlp.tensor("gate.weight"), gate_up, down, config.num_experts_per_tok, config.norm_topk_prob
    )


def _load_layer(layer: Checkpoint, config: Config, index: int, suffix: str) -> Layer:
    eps, attention, mlp = config.rms_norm_eps, layer / "self_attn", layer / f"mlp{suffix}"
    normed_heads = "q_norm.weight" in attention
    return Layer(
        heads_of(config),
        Attention(
            layer.norm(f"input_layernorm{suffix}", eps),
            attention.linear(f"q_proj{suffix}", f"k_proj{suffix}", f"v_proj{suffix}"),
            attention.linear(f"o_proj{suffix}"),
            attention.norm(f"q_norm{suffix}", eps) if normed_heads else None,
            attention.norm(f"k_norm{suffix}", eps) if normed_heads else None,
            rotary=_has_rope(config, index),
            window=_window(config, index),
        ),
        layer.norm(f"post_attention_layernorm{suffix}", eps),
        _load_experts(mlp, config) if _has_experts(config, index) else _load_mlp(mlp),
        shared=SharedExpert(_load_mlp(mlp / "shared_expert"), mlp.tensor("shared_expert_gate.weight"))
        if "shared_expert_gate.weight" in mlp
        else None,
    )


def load_layers(body: Checkpoint, config: Config, suffix: str = "") -> list[Layer]:
    """`suffix` ends the names of a second set of weights."""
    refuse(unsupported_feature(config))
    return [_load_layer(body / "layers" / i, config, i, suffix) for i in range(config.num_hidden_layers)]


def load_headless(body: Checkpoint, embeddings: Tensor, config: Config, positions: int) -> DecoderWeights:
    return DecoderWeights(
        embeddings,
        Rotary(config.rope_parameters, heads_of(config).size, positions, body.backend.device),
        load_layers(body, config),
        body.norm("norm", config.rms_norm_eps),
        None,
    )


def load_decoder(
    root: Checkpoint,
    prefix: str,
    config: Config,
    positions: int,
    table: str = "embed_tokens",
    head: str = _TEXT_HEAD,
) -> DecoderWeights:
    """`root` holds the head, and `prefix` leads from it to the table and the layers."""
    body = root / prefix
    # Only the layers of a decoder that writes text may take 4 bits. A talker's errors can be heard.
    layers = body.narrowed() if head == _TEXT_HEAD else body
    weights = load_headless(layers, body.table(table), config, positions)
    tied = f"{head}.weight" not in root and getattr(config, "tie_word_embeddings", False)
    return replace(weights, head=body.linear(table) if tied else root.linear(head))
