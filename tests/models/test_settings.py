"""A setting that would change a network's results is followed, or refused by name."""

import json
import os
import shutil
from functools import reduce

import pytest
import torch
import yaml
from transformers import AutoConfig
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLRotaryEmbedding
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeTalkerRotaryEmbedding

from antiphon.protocol.errors import LoadError
from tests.models.served import FLOAT32, Served

CONFIG, PREPROCESSOR, FLOW = "config.json", "preprocessor_config.json", "assets/token2wav/flow.yaml"


def change(path, setting, value):
    settings = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text())
    *sections, name = setting.split(".")
    reduce(dict.__getitem__, sections, settings)[name] = value
    path.unlink()  # It may be a link.
    path.write_text(json.dumps(settings))


def linked(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model", copy_function=os.symlink)


@pytest.mark.parametrize(
    ("family", "file", "setting", "value"),
    [
        ("llama", CONFIG, "is_causal", False),
        ("llama", CONFIG, "layer_types", ["full_attention", "chunked_attention"]),
        ("llama", CONFIG, "partial_rotary_factor", 0.4),
        ("qwen3-omni", CONFIG, "thinker_config.text_config.rope_scaling.made_up", 2),
        ("qwen3-omni", CONFIG, "thinker_config.audio_config.activation_function", "relu"),
        ("qwen3-omni", CONFIG, "thinker_config.vision_config.hidden_act", "silu"),
        ("qwen3-omni", CONFIG, "thinker_config.vision_config.temporal_patch_size", 1),
        ("qwen3-omni", CONFIG, "talker_config.code_predictor_config.hidden_act", "gelu"),
        ("qwen3-omni", CONFIG, "code2wav_config.hidden_act", "gelu"),
        ("qwen3-omni", CONFIG, "code2wav_config.attention_bias", True),
        ("qwen3-omni", PREPROCESSOR, "hop_length", 320),
        ("qwen3-omni", PREPROCESSOR, "do_normalize", False),
        ("minicpm-o", CONFIG, "vision_config.hidden_act", "quick_gelu"),
        ("minicpm-o", CONFIG, "audio_config.activation_function", "relu"),
        ("minicpm-o", CONFIG, "tts_config.attention_type", "sliding_recompute"),
        ("minicpm-o", PREPROCESSOR, "norm_mean", [0.5, 0.4, 0.5]),
        ("minicpm-o", FLOW, "flow.encoder.normalize_before", False),
        ("bagel", "llm_config.json", "use_sliding_window", True),
        ("bagel", "vit_config.json", "hidden_act", "relu"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(built, tiny_llama, tmp_path, family, file, setting, value):
    folder = linked(tiny_llama if family == "llama" else built(family), tmp_path)
    change(folder / file, setting, value)
    with pytest.raises(LoadError, match=f"{setting.rpartition('.')[2]}.*not supported"):
        Served(folder, model_impl="antiphon", **FLOAT32)


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        (CONFIG, "activation_function", "relu"),
        (CONFIG, "max_source_positions", 500),
        (PREPROCESSOR, "n_fft", 512),
    ],
)
def test_whisper_refuses_by_name(published, tiny_llama, tmp_path, file, setting, value):
    folder = linked(published("openai/whisper-tiny"), tmp_path)
    change(folder / file, setting, value)
    with pytest.raises(LoadError, match=f"{setting}={value!r}"):
        Served(tiny_llama, asr_model=str(folder), **FLOAT32)


@pytest.mark.parametrize(
    ("stated", "kind"),
    [({}, Qwen3OmniMoeTalkerRotaryEmbedding), ({"interleaved": False}, Qwen2VLRotaryEmbedding)],
    ids=["unstated", "sectioned"],
)
def test_qwen3_omni_interleaves_mrope_unless_told_otherwise(built, tmp_path, stated, kind):
    folder, rope = linked(built("qwen3-omni"), tmp_path), {"rope_type": "default", "mrope_section": [6, 5, 5]}
    for stage in ("thinker", "talker"):
        change(folder / CONFIG, f"{stage}_config.text_config.rope_scaling", rope | stated)
    positions = torch.tensor([[3, 900, 17], [500, 2, 800]])
    oracle = kind(AutoConfig.from_pretrained(folder).thinker_config.text_config)
    expected = torch.cat([half[0, :, :16] for half in oracle(torch.zeros(1), positions.T[:, None])], dim=1)
    with Served(folder, **FLOAT32) as served:
        thinker, talker = (scheduler.decoder for scheduler in served.engine.schedulers)
        for decoder in thinker, talker:
            torch.testing.assert_close(decoder._rotary.look_up(positions), expected, rtol=0, atol=1e-4)
