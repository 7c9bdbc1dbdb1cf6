"""The names and shapes of the tensors, for `--load-format dummy`."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import LlamaModel, Qwen3ForCausalLM, SiglipVisionConfig, SiglipVisionModel, WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from antiphon.models.minicpm_o.features import BANDS
from antiphon.models.minicpm_o.hift import DILATIONS, FFT, HARMONICS, STRIDES
from antiphon.models.minicpm_o.talker import backbone
from antiphon.plugin import shapes_of

Shapes = dict[str, Sequence[int]]
_TIME_FEATURES = 256


def _layers(prefix: str, names: str, *shape: int) -> Shapes:
    """A weight of this shape and a bias, for each of the names."""
    parts = {"weight": shape, "bias": shape[:1]}
    return {f"{prefix}{name}.{part}": each for name in names.split() for part, each in parts.items()}


def shapes(config: Any) -> Shapes:
    vision, audio = SiglipVisionConfig(**config.vision_config), WhisperConfig(**config.audio_config)
    voice, width = backbone(config.tts_config), config.hidden_size
    spoken, codes = voice.hidden_size, voice.vocab_size
    seen = shapes_of(SiglipVisionModel, vision, "vpm.")
    return {
        **shapes_of(Qwen3ForCausalLM, config, "llm."),
        **{name.replace("vision_model.", ""): shape for name, shape in seen.items()},
        **shapes_of(WhisperEncoder, audio, "apm."),
        **shapes_of(LlamaModel, voice, "tts."),
        **_layers("resampler.", "ln_q ln_kv ln_post", width),
        **_layers("", "resampler.attn.out_proj audio_projection_layer.linear2", width, width),
        **_layers("audio_projection_layer.", "linear1", width, audio.d_model),
        **_layers("tts.projector_semantic.", "linear1", spoken, width),
        **_layers("tts.projector_semantic.", "linear2", spoken, spoken),
        "resampler.query": (config.query_num, width),
        "resampler.kv_proj.weight": (width, vision.hidden_size),
        "resampler.attn.in_proj_weight": (3 * width, width),
        "resampler.attn.in_proj_bias": (3 * width,),
        "resampler.proj": (width, width),
        "tts.emb_text.weight": (config.tts_config["num_text_tokens"], spoken),
        "tts.emb_code.0.weight": (codes, spoken),
        "tts.head_code.0.parametrizations.weight.original0": (codes, 1),
        "tts.head_code.0.parametrizations.weight.original1": (codes, spoken),
    }


def _encoder(flow: Any) -> Shapes:
    settings = flow["encoder"]
    width, inner, heads = (int(settings[name]) for name in ("output_size", "linear_units", "attention_heads"))
    listed: Shapes = {"input_embedding.weight": (int(flow["vocab_size"]), width)}
    listed |= _layers("", "spk_embed_affine_layer", BANDS, int(flow["spk_embed_dim"]))
    listed |= _layers("", "encoder_proj", BANDS, width)
    listed |= _layers("encoder.", "embed.out.0 up_embed.out.0", width, width)
    listed |= _layers("encoder.", "embed.out.1 up_embed.out.1 after_norm", width)
    listed |= _layers("encoder.", "pre_lookahead_layer.conv1", width, width, 4)
    listed |= _layers("encoder.", "pre_lookahead_layer.conv2", width, width, 3)
    listed |= _layers("encoder.", "up_layer.conv", width, width, 5)
    for stack, count in (("encoders", "num_blocks"), ("up_encoders", "num_up_blocks")):
        for at in (f"encoder.{stack}.{index}." for index in range(int(settings[count]))):
            listed |= _layers(at, "norm_mha norm_ff", width)
            listed |= _layers(f"{at}self_attn.linear_", "q k v out", width, width)
            listed |= _layers(at, "feed_forward.w_1", inner, width)
            listed |= _layers(at, "feed_forward.w_2", width, inner)
            listed |= {f"{at}self_attn.pos_bias_{end}": (heads, width // heads) for end in "uv"}
            listed[f"{at}self_attn.linear_pos.weight"] = width, width
    return listed


def _estimator(settings: Any) -> Shapes:
    width, size, root = int(settings["hidden_size"]), int(settings["head_dim"]), "decoder.estimator."
    attended, inner = size * int(settings["num_heads"]), int(width * float(settings["mlp_ratio"]))
    listed = _layers(root, "t_embedder.mlp.0", width, _TIME_FEATURES)
    listed |= _layers(root, "t_embedder.mlp.2", width, width) | _layers(root, "in_proj", width, 4 * BANDS)
    listed |= _layers(root, "final_layer.adaLN_modulation.1", 2 * width, width)
    listed |= _layers(root, "final_layer.linear", BANDS, width)
    for at in (f"{root}blocks.{index}." for index in range(int(settings["depth"]))):
        listed |= _layers(f"{at}attn.to_", "q k v", attended, width)
        listed |= _layers(at, "attn.proj", width, attended)
        listed |= _layers(at, "attn.q_norm attn.k_norm", size) | _layers(at, "conv.block.3", width)
        listed |= _layers(at, "mlp.fc1", inner, width) | _layers(at, "mlp.fc2", width, inner)
        listed |= _layers(at, "conv.block.1 conv.block.6", width, width, 3)
        listed |= _layers(at, "adaLN_modulation.1", 9 * width, width)
    return listed


def _hift(width: int) -> Shapes:
    listed = _layers("", "conv_pre", width, BANDS, 7) | _layers("", "m_source.l_linear", 1, HARMONICS)
    listed |= _layers("f0_predictor.", "condnet.0", width, BANDS, 3)
    listed |= _layers("f0_predictor.condnet.", "2 4 6 8", width, width, 3)
    listed |= _layers("f0_predictor.", "classifier", 1, width)
    for stage, (up, excite) in enumerate([(16, 7), (11, 7), (7, 11)]):
        width, rest = width // 2, math.prod(STRIDES[stage + 1 :])
        listed |= {f"ups.{stage}.weight": (2 * width, width, up), f"ups.{stage}.bias": (width,)}
        listed |= _layers("source_downs.", str(stage), width, FFT + 2, 2 * rest if rest > 1 else 1)
        blocks = {f"resblocks.{3 * stage + index}": kernel for index, kernel in enumerate((3, 7, 11))}
        for block, kernel in (blocks | {f"source_resblocks.{stage}": excite}).items():
            for place in (f"{half}.{index}" for half in (1, 2) for index in range(len(DILATIONS))):
                listed |= _layers(f"{block}.convs", place, width, width, kernel)
                listed[f"{block}.activations{place}.alpha"] = (width,)
    return listed | _layers("", "conv_post", FFT + 2, width, 7)


def token2wav_shapes(flow: Any) -> Shapes:
    """From flow.yaml. HiFT has no settings of its own, and was published as wide as the flow."""
    return _encoder(flow) | _estimator(flow["decoder"]["estimator"]) | _hift(int(flow["input_size"]))
