"""What a second start reads from the cache folder, and downloads that went wrong."""

import json
import shutil

import pytest
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from antiphon.cache import remembered
from antiphon.loader import hub
from antiphon.loader.configs import plain_config
from antiphon.protocol.errors import LoadError
from antiphon.text.tokenizer import Tokenizer


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANTIPHON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_made_again_when_it_is_damaged_or_its_input_changes(cache, tmp_path):
    source, made = tmp_path / "input", iter([b"first", b"second", b"third"])
    source.write_text("a")

    def read():
        return remembered("kind", [source], lambda: next(made))

    assert read() == read() == b"first"
    [entry] = (cache / "kind").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert read() == read() == b"second"
    source.write_text("b")
    assert read() == b"third"


def test_a_cache_that_cannot_be_written_does_no_harm(cache):
    cache.write_text("A file, where the folder should be")
    assert remembered("kind", [], lambda: b"made") == b"made"


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe", "whisper", "idefics3", "qwen3_omni_moe"])
def test_a_plain_config_has_the_values_of_transformers_own(cache, kind):
    def compare(plain, full):
        for name in {*full.to_dict(), *full.attribute_map} - {"transformers_version"}:
            if isinstance(value := getattr(full, name, None), PreTrainedConfig):
                compare(getattr(plain, name), value)
            elif not name.startswith("_"):
                assert json.dumps(getattr(plain, name, None)) == json.dumps(value), name

    compare(plain_config({"model_type": kind}), AutoConfig.for_model(kind))


def test_a_remembered_tokenizer_follows_its_files(cache, tiny_llama, tmp_path):
    folder, chat = shutil.copytree(tiny_llama, tmp_path / "copy"), [{"role": "user", "content": "Héllo"}]
    for template in ("{{ messages[0].content }}", "{{ eos_token }}{{ messages[0].role }}"):
        (folder / "chat_template.jinja").write_text(template)
        expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_dict=False)
        for tokenizer in Tokenizer(folder), Tokenizer(folder, lambda: pytest.fail("It was converted again.")):
            assert tokenizer.encode_rendered(tokenizer.render_chat(chat, {})) == expected


def test_a_missing_vocabulary_is_noticed(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(LoadError, match=r"has no tokenizer\.json"):
        Tokenizer(tmp_path)


def test_weights_that_never_arrived_are_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0")
    with pytest.raises(LoadError, match="git lfs pull"):
        hub.weight_files(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-2.safetensors"}}')
    with pytest.raises(LoadError, match=r"no model-2\.safetensors; its download is incomplete"):
        hub.weight_files(tmp_path)
