"""A random MiniCPM-o. It answers with six letters, and in a duplex conversation then ends its turn."""

import re

import torch
import yaml
from transformers import Qwen3Config

from antiphon.models.minicpm_o.shapes import shapes, token2wav_shapes
from tests.references import media, onnx, parts

TAGS = "image slice image_id unit"
SIGNALS = """image_pad video_pad audio audio_start audio_end tts_bos tts_eos tts_pad listen speak
turn_eos chunk_eos chunk_tts_eos"""
MARKS = ["<unk>", *(f"<{end}{name}>" for name in TAGS.split() for end in ("", "/"))]
MARKS += [f"<|{name}|>" for name in SIGNALS.split()]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% if use_tts_template %}<|tts_bos|>{% endif %}{% endif %}"
)
VOCABULARY, CODES = 320, 6561
FLOW = {
    "input_size": 32,
    "vocab_size": CODES,
    "spk_embed_dim": 192,
    "encoder": {
        "output_size": 32,
        "linear_units": 48,
        "attention_heads": 2,
        "num_blocks": 2,
        "num_up_blocks": 1,
    },
    "decoder": {
        "inference_cfg_rate": 0.7,
        "estimator": {"hidden_size": 32, "depth": 2, "num_heads": 2, "head_dim": 16, "mlp_ratio": 2},
    },
}


def _settings(token):
    audio = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 128}
    talker = parts.layers(64, 96, 2, 2, num_key_value_heads=2, max_position_embeddings=4096) | {
        "condition_type": "hidden_text_merge",
        "normalize_projected_hidden": True,
        "num_audio_tokens": CODES + 1,
        "num_text_tokens": VOCABULARY,
        "audio_bos_token_id": VOCABULARY - 2,
        "text_eos_token_id": VOCABULARY - 1,
    }
    return parts.layers(128, 96, 2, 4, num_key_value_heads=2, head_dim=32) | {
        "model_type": "minicpmo",
        "version": "4.5",
        "vocab_size": VOCABULARY,
        "eos_token_id": token("<|im_end|>"),
        "max_position_embeddings": 40_960,
        "rope_theta": 1e6,
        "query_num": 64,
        "drop_vision_last_layer": False,
        "audio_pool_step": 5,
        "audio_chunk_length": 1.0,
        "vision_config": parts.layers(32, 48, 2, 2, image_size=980, patch_size=14),
        "audio_config": audio | {"num_mel_bins": 80, "max_source_positions": 1500},
        "tts_config": talker,
    }


def _save_token2wav(folder):
    (folder / "flow.yaml").write_text(yaml.dump({"flow": FLOW}))
    tensors = parts.random_tensors(token2wav_shapes(FLOW))
    tensors["conv_post.weight"] /= 10  # Or every sample would be clipped.
    in_flow = ("input_embedding", "spk_embed", "encoder", "decoder")
    for file, is_flow in ("flow.pt", True), ("hift.pt", False):
        torch.save(
            {name: tensors[name] for name in tensors if name.startswith(in_flow) == is_flow}, folder / file
        )
    loudest_band = [
        onnx.node("MaxPool", ["mel"], "pooled", kernel_shape=[4], strides=[4]),
        onnx.node("ArgMax", ["pooled"], "codes", axis=1),
    ]
    (folder / "speech_tokenizer_v2_25hz.onnx").write_bytes(
        onnx.model({"mel": onnx.FLOAT, "length": onnx.INT32}, loudest_band, {"codes": onnx.INT64})
    )
    peaks = [
        onnx.node("ReduceMax", ["bank"], "peaks", axes=[1]),
        onnx.node("Concat", ["peaks"] * 3, "repeated", axis=2),
        onnx.node("Slice", ["repeated"], "speaker", axes=[2], starts=[0], ends=[FLOW["spk_embed_dim"]]),
    ]
    (folder / "campplus.onnx").write_bytes(onnx.model({"bank": onnx.FLOAT}, peaks, {"speaker": onnx.FLOAT}))


def build(folder):
    tokenizer = parts.save_tokenizer(folder, MARKS, chat_template=TEMPLATE)
    token = tokenizer.token_to_id
    parts.write_json(folder / "config.json", settings := _settings(token))
    slicing = {"max_slice_nums": 9, "scale_resolution": 448, "patch_size": 14, "use_image_id": True}
    parts.write_json(folder / "preprocessor_config.json", slicing)

    listed = shapes(Qwen3Config(**settings))  # These names leave out the talker's `model`.
    tensors = parts.random_tensors(
        {re.sub(r"^tts\.(layers|norm)", r"tts.model.\1", x): listed[x] for x in listed}
    )
    endings = [[token(name)] for name in ("<|im_end|>", "<|turn_eos|>", "<|listen|>")]
    parts.lead_through(
        [*parts.letters(tokenizer, 6), *endings],
        tensors,
        "llm.model.embed_tokens.weight",
        "llm.lm_head.weight",
        r"llm.*\.(o|down)_proj|audio_projection_layer\.linear2",
    )
    tensors["audio_projection_layer.linear2.bias"][0] = 4  # A second of sound, too, leads to the first group.
    head = "tts.head_code.0.parametrizations.weight.original"
    parts.lead_through(
        [*(list(range(start, CODES, 8)) for start in range(8)), [CODES]],
        tensors,
        "tts.emb_code.0.weight",
        head + "1",
        r"tts.*\.(o|down)_proj",
    )
    tensors["tts.emb_text.weight"][:, :9] = torch.eye(9)[0] * 4
    tensors[head + "0"] = tensors[head + "1"].norm(dim=1, keepdim=True)
    parts.save_shards(folder, tensors)

    (folder / "assets/token2wav").mkdir(parents=True)
    (folder / "assets/HT_ref_audio.wav").write_bytes(media.wav(media.tones(3)))
    _save_token2wav(folder / "assets/token2wav")
