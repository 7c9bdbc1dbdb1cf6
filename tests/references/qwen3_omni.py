"""A random Qwen3-Omni. It answers with six letters, and says them in twelve frames."""

import re

import torch
from transformers import AutoConfig, Qwen3OmniMoeForConditionalGeneration

from tests.references import parts

LETTERS, FRAMES, CODES = 6, 12, 96
MEDIA_MARKS = {
    "audio_start": "<|audio_start|>",
    "audio_end": "<|audio_end|>",
    "audio": "<|audio_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
SPEECH_MARKS = {"tts_pad": "<tts_pad>", "tts_bos": "<tts_text_bos>", "tts_eos": "<tts_text_eod>"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% elif part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}<|vision_start|><|video_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
PREPROCESSOR = {
    "feature_size": 128,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "min_pixels": 3136,
    "max_pixels": 12_845_056,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
}


def _decoder(width, depth, vocabulary, **others):
    heads = {"num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 65_536, "rope_theta": 1e6}
    return parts.layers(width, 48, depth, 4, vocab_size=vocabulary, **heads, **others)


def _settings(token):
    def ids(marks):
        return {f"{name}_token_id": token(mark) for name, mark in marks.items()}

    routed = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
    routed["rope_scaling"] = {"rope_type": "default", "interleaved": True, "mrope_section": [6, 5, 5]}
    media = ids(MEDIA_MARKS) | {"position_id_per_seconds": 13}
    audio = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
    audio |= {"downsample_hidden_size": 8, "n_window": 50, "n_window_infer": 200, "output_dim": 64}
    vision = {"hidden_size": 32, "depth": 3, "num_heads": 2, "intermediate_size": 48, "out_hidden_size": 64}
    vision |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    signals = ("pad", "bos", "eos_token", "nothink", "think_bos", "think_eos")
    talker = {f"codec_{name}_id": CODES + index for index, name in enumerate(signals)} | {
        "speaker_id": {"chelsie": CODES + 10, "ethan": CODES + 11, "aiden": CODES + 12},
        "spatial_merge_size": 2,
        "accept_hidden_layer": 3,
        "thinker_hidden_size": 64,
        "num_code_groups": 16,
        "text_config": _decoder(56, 2, CODES + 1024, shared_expert_intermediate_size=40, **routed),
        "code_predictor_config": _decoder(56, 1, CODES, num_code_groups=16),
    }
    vocoder = parts.layers(32, 48, 2, 2, num_key_value_heads=2, codebook_size=CODES, decoder_dim=64)
    turns = {name: f"<|{name}|>" for name in ("im_start", "im_end")}
    return ids(SPEECH_MARKS | turns | {role: role for role in ("system", "user", "assistant")}) | {
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        "model_type": "qwen3_omni_moe",
        "enable_audio_output": True,
        "thinker_config": media
        | {"text_config": _decoder(64, 4, 320, **routed), "audio_config": audio, "vision_config": vision},
        "talker_config": media | talker,
        "code2wav_config": vocoder,
    }


def published_shapes(config):
    """Every tensor of the checkpoint, by its name on disk."""
    with torch.device("meta"):
        state = Qwen3OmniMoeForConditionalGeneration(config).state_dict()
    shapes = {}
    for name, tensor in state.items():
        name = re.sub(r"^thinker\.model\.(visual|audio_tower)", r"thinker.\1", name)
        name = name.replace(".language_model", "")
        stem, _, fused = name.partition(".experts.")
        if not fused:
            shapes[name] = tensor.shape
            continue
        pieces = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
        shape = tensor.shape[1] // len(pieces), tensor.shape[2]
        shapes |= {
            f"{stem}.experts.{at}.{each}.weight": shape for at in range(len(tensor)) for each in pieces
        }
    return shapes


def build(folder):
    marks = [*MEDIA_MARKS.values(), *SPEECH_MARKS.values()]
    tokenizer = parts.save_tokenizer(folder, marks, texts=["Transcribe the audio into text."])
    (folder / "tokenizer.json").unlink()  # As published, it has only vocab.json and merges.txt.
    tokenizer.model.save(str(folder))
    parts.write_json(folder / "chat_template.json", {"chat_template": TEMPLATE})
    parts.write_json(folder / "preprocessor_config.json", PREPROCESSOR)
    parts.write_json(folder / "config.json", _settings(tokenizer.token_to_id))

    config = AutoConfig.from_pretrained(folder)
    tensors = parts.random_tensors(published_shapes(config))
    parts.lead_through(
        [*parts.letters(tokenizer, LETTERS), [config.im_end_token_id]],
        tensors,
        "thinker.model.embed_tokens.weight",
        "thinker.lm_head.weight",
        r"thinker\.model.*\.(o|down)_proj",
    )
    codes = [list(range(start, CODES, FRAMES)) for start in range(FRAMES)]
    parts.lead_through(
        [*codes, [config.talker_config.codec_eos_token_id]],
        tensors,
        "talker.model.codec_embedding.weight",
        "talker.codec_head.weight",
        r"talker\.(model.*\.(o|down)_proj|text_projection\.linear_fc2)",
    )
    for name, tensor in tensors.items():
        if name.startswith("talker.code_predictor.model.codec_embedding"):  # The talker reads their sum.
            tensor /= 4
            tensor[:, : FRAMES + 1] = 0
        elif re.match(r"code2wav\.decoder.*(alpha|conv2\.conv\.weight)", name):  # Or rounding would grow.
            tensor /= 4
    tensors["code2wav.decoder.6.conv.weight"] /= 8  # Or samples would be clipped.
    parts.save_shards(folder, tensors)
