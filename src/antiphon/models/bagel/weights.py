"""The checkpoint's layout, and the decoder with its second set of weights."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from antiphon.nn import llama
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.decoder import DecoderWeights
from antiphon.nn.paired import WeightSet
from antiphon.nn.settings import require

Shapes = dict[str, tuple[int, ...]]
DENOISING = 1
_DRAWING = "_moe_gen"
# The published model's sizes that no configuration states. A checkpoint's own are read from its tensors.
_LATENT_SIDE, VAE_WIDTHS = 64, (128, 256, 512, 512)


def vision_config(config: Any) -> Any:
    defaults = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    vision = SimpleNamespace(**defaults | config.vit_config)
    vision.num_hidden_layers -= 1  # The authors dropped SigLIP's last.
    return vision


def load_decoder(
    checkpoint: Checkpoint, config: Any, positions: int, only_tokens: list[int] | None = None
) -> DecoderWeights:
    """With `only_tokens` it writes no text: it has no head, and its table has just their rows."""
    require(config, {"use_sliding_window": (False,)})
    root = checkpoint / "language_model"
    body = root / "model"
    layers = llama.load_layers(body.narrowed(), config, _DRAWING)
    drawing = WeightSet(layers, body.norm(f"norm{_DRAWING}", config.rms_norm_eps))
    if only_tokens is None:
        return replace(llama.load_decoder(root, "model", config, positions), second_set=drawing)
    weights = llama.load_headless(body.narrowed(), body.table("embed_tokens", only_tokens), config, positions)
    return replace(weights, second_set=drawing)


def _tensors(prefix: str, weights: Shapes, has_bias: bool = True) -> Shapes:
    shapes = {f"{prefix}{name}.weight": shape for name, shape in weights.items()}
    return shapes | {f"{prefix}{name}.bias": shape[:1] for name, shape in weights.items() if has_bias}


def _decoder_shapes(config: Any) -> Shapes:
    width, inner, heads = config.hidden_size, config.intermediate_size, llama.heads_of(config)
    queries, keys, table = heads.queries * heads.size, heads.keys * heads.size, (config.vocab_size, width)
    ends = {
        "model.embed_tokens": table,
        "lm_head": table,
        "model.norm": (width,),
        f"model.norm{_DRAWING}": (width,),
    }
    shapes = _tensors("language_model.", ends, has_bias=False)
    for index in range(config.num_hidden_layers):
        prefix = f"language_model.model.layers.{index}."
        for end in ("", _DRAWING):
            rows = {"q": queries, "k": keys, "v": keys}
            shapes |= _tensors(prefix, {f"self_attn.{name}_proj{end}": (rows[name], width) for name in rows})
            others: Shapes = {
                f"self_attn.o_proj{end}": (width, queries),
                **{f"self_attn.{name}_norm{end}": (heads.size,) for name in "qk"},
                **{f"{name}_layernorm{end}": (width,) for name in ("input", "post_attention")},
                **{f"mlp{end}.{name}_proj": (inner, width) for name in ("gate", "up")},
                f"mlp{end}.down_proj": (width, inner),
            }
            shapes |= _tensors(prefix, others, has_bias=False)
    return shapes


def _vision_shapes(vision: Any, outputs: int) -> Shapes:
    width, inner = vision.hidden_size, vision.intermediate_size
    patches = (vision.image_size // vision.patch_size) ** 2
    layer: Shapes = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {
        "layer_norm1": (width,),
        "layer_norm2": (width,),
        "mlp.fc1": (inner, width),
        "mlp.fc2": (width, inner),
    }
    weights = {
        f"encoder.layers.{i}.{name}": layer[name] for i in range(vision.num_hidden_layers) for name in layer
    }
    weights |= {"embeddings.patch_embedding": (width, 3 * vision.patch_size**2), "post_layernorm": (width,)}
    return {
        **_tensors("vit_model.vision_model.", weights),
        **_tensors("connector.", {"fc1": (outputs, width), "fc2": (outputs, outputs)}),
        "vit_model.vision_model.embeddings.position_embedding.weight": (patches, width),
        "vit_pos_embed.pos_embed": (patches, outputs),
    }


def _vae_shapes(widths: tuple[int, ...]) -> Shapes:
    weights: Shapes = {}

    def blocks(names: list[str], inputs: int, width: int) -> None:
        for name, given in zip(names, [inputs] + [width] * (len(names) - 1), strict=True):
            weights.update({f"{name}.norm1": (given,), f"{name}.conv1": (width, given, 3, 3)})
            weights.update({f"{name}.norm2": (width,), f"{name}.conv2": (width, width, 3, 3)})
            if given != width:
                weights[f"{name}.nin_shortcut"] = (width, given, 1, 1)

    fine, coarse = widths[0], widths[-1]
    for half, inputs, first, last, outputs in [
        ("encoder", 3, fine, coarse, 32),
        ("decoder", 16, coarse, fine, 3),
    ]:
        weights[f"{half}.conv_in"], weights[f"{half}.conv_out"] = (first, inputs, 3, 3), (outputs, last, 3, 3)
        weights[f"{half}.norm_out"], weights[f"{half}.mid.attn_1.norm"] = (last,), (coarse,)
        weights |= {
            f"{half}.mid.attn_1.{name}": (coarse, coarse, 1, 1) for name in ("q", "k", "v", "proj_out")
        }
        blocks([f"{half}.mid.block_1", f"{half}.mid.block_2"], coarse, coarse)
    for level, (finer, width) in enumerate(pairwise([fine, *widths])):
        blocks([f"encoder.down.{level}.block.{index}" for index in range(2)], finer, width)
        blocks(
            [f"decoder.up.{level}.block.{index}" for index in range(3)], [*widths, coarse][level + 1], width
        )
        if level < len(widths) - 1:
            weights[f"encoder.down.{level}.downsample.conv"] = (width, width, 3, 3)
        if level:
            weights[f"decoder.up.{level}.upsample.conv"] = (width, width, 3, 3)
    return _tensors("", weights)


def shapes(config: Any) -> Shapes:
    """Every tensor, for `--load-format dummy` and for sizing."""
    width = config.hidden_size
    latents: Shapes = {"vae2llm": (width, 64), "llm2vae": (64, width)}
    latents |= {"time_embedder.mlp.0": (width, 256), "time_embedder.mlp.2": (width, width)}
    return {
        **_decoder_shapes(config),
        **_vision_shapes(vision_config(config), width),
        **_vae_shapes(VAE_WIDTHS),
        **_tensors("", latents),
        "latent_pos_embed.pos_embed": (_LATENT_SIDE**2, width),
    }
