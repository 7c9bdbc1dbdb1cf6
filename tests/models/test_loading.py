"""What cannot be served gets one sentence, from the configuration alone."""

import json
import shutil

import pytest
import torch

from antiphon.kernels.reference import TorchBackend
from antiphon.loader.footprint import Footprint
from antiphon.loader.hub import Source
from antiphon.loader.materials import find_tokenizer
from antiphon.loader.sizing import plan
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError
from tests.models.served import Served

OURS = {"model_impl": "antiphon"}


@pytest.mark.parametrize(
    ("changes", "flags", "complaint"),
    [
        ({"model_type": "mamba"}, OURS, "mamba model, which is not supported"),
        ({"model_type": "needs_its_own_code"}, {}, "needs_its_own_code model, which is not supported"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {}, "bert model, which is not"),
        ({"model_type": "bart"}, {}, "bart model, which is not supported"),
        ({"intermediate_size": 10**11}, {"model_impl": "transformers"}, "does not fit"),
        ({"quantization_config": {"bits": 4}}, {}, "already quantised"),
        ({"hidden_act": "relu"}, OURS, "relu activation"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            OURS,
            "dynamic RoPE",
        ),
        ({"intermediate_size": 10**11}, {}, "does not fit: it needs .* GB"),
        ({}, {"max_model_len": 513}, "over the 512 positions"),
        ({}, {"max_model_len": 512, "kv_cache_memory_bytes": 999}, "lower --max-model-len"),
        ({}, {"device": "cuda:99"}, "no such GPU"),
        ({}, {"device": "tpu"}, "--device must be"),
        ({}, {"tts_voice": "missing.onnx"}, "needs both missing.onnx"),
        ({}, {}, "has no model.safetensors"),
    ],
)
def test_refusals_need_no_weights(tiny_llama, tmp_path, changes, flags, complaint):
    config = json.loads((tiny_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(LoadError, match=complaint) as refusal:
        Served(tmp_path, **flags)
    assert "\n" not in refusal.value.message


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("model.safetensors", "damaged or incomplete"),
        ("config.json", "not valid JSON"),
        ("tokenizer.json", "tokenizer.json is not valid JSON"),
        ("tokenizer_config.json", "tokenizer_config.json is not valid JSON"),
    ],
)
def test_a_half_copied_file_is_named(tiny_llama, tmp_path, name, complaint):
    folder = shutil.copytree(tiny_llama, tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(LoadError, match=complaint):
        Served(folder)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("qwen3-omni", "merges.txt"),
        ("qwen3-omni", "tokenizer_config.json"),
        ("qwen3-omni", "model.safetensors.index.json"),
        ("minicpm-o", "tokenizer.json"),
    ],
)
def test_a_file_that_was_never_copied_is_named(built, tmp_path, model, name):
    folder = shutil.copytree(built(model), tmp_path / "copy", ignore=shutil.ignore_patterns(name))
    with pytest.raises(LoadError, match=f"has no .*{name}"):
        Served(folder)


@pytest.mark.parametrize("changes", [{"head_dim": 20}, {"num_key_value_heads": 6}])
def test_weights_that_disagree_with_their_config_are_refused(tiny_llama, tmp_path, changes):
    folder = shutil.copytree(tiny_llama, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(LoadError, match="do not match"):
        Served(folder)


def test_the_context_shrinks_to_fit_unless_it_was_given():
    backend = TorchBackend(torch.device("cpu"), torch.float32)
    footprint = Footprint(10**9, 0, cache_values_per_token=25_000, positions=100_000)
    [roomy] = plan("it", [footprint], EngineConfig(), backend, free=10**11)
    [tight] = plan("it", [footprint], EngineConfig(), backend, free=6 * 10**9)
    assert (roomy.context, roomy.cache_tokens) == (100_000, 100_000)
    assert 10_000 < tight.context == tight.cache_tokens < 15_000
    with pytest.raises(LoadError, match="does not fit"):
        plan("it", [footprint], EngineConfig(max_model_len=100_000), backend, free=6 * 10**9)


def test_a_tokenizer_beside_a_plug_ins_config_loads_without_a_warning(
    tiny_llama, tmp_path, monkeypatch, recwarn
):
    monkeypatch.setenv("ANTIPHON_CACHE_DIR", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "config.json").write_text('{"model_type": "morse", "rope_scaling": null}')
    assert find_tokenizer(Source(str(folder)), folder).encode("Hi") and not recwarn.list
