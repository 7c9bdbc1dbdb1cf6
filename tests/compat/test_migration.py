"""Each older shape of a deploy file means what today's shape does."""

import pytest

from antiphon.compat.deploy.resolve import resolve
from antiphon.protocol.errors import LoadError

WINDOW = "hf_overrides: {tts_config: {attention_type: sliding_recompute}}"
THINKER = "model_stage: thinker, model_arch: Qwen3OmniMoeForConditionalGeneration"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "deploy.yaml").write_text(text)
        return resolve({"device": "cpu", "deploy_config": str(path)})

    return read


@pytest.mark.parametrize(
    ("older", "today"),
    [
        (
            "stage_args: [{stage_id: 1, runtime: {max_batch_size: 5}}]",
            "stages: [{stage_id: 1, max_num_seqs: 5}]",
        ),
        (
            f"stage_args: [{{stage_id: 0, engine_args: {{{THINKER}}}}}]",
            "pipeline: qwen3_omni_moe_thinker_only",
        ),
        (f"stages: [{{stage_id: 0, {THINKER}}}, {{stage_id: 1, model_stage: talker}}]", "stages: []"),
        (f"stages: [{{stage_id: 1, max_num_seqs: 2, {WINDOW}}}]", "stages: [{stage_id: 1, max_num_seqs: 2}]"),
        (f"platforms: {{cpu: {{stages: [{{stage_id: 1, engine_args: {{{WINDOW}}}}}]}}}}", "stages: []"),
        (WINDOW, "stages: []"),
        (
            f"stages: [{{stage_id: 0, {THINKER}, env: {{model_stage: other}}}}]",
            "pipeline: qwen3_omni_moe_thinker_only",
        ),
        (f"stages: [{{stage_id: 0, env: {{{THINKER}}}}}]", "stages: []"),
        ("{revision: '', tokenizer_revision: main}", "revision: main"),
    ],
)
def test_an_older_shape_means_the_same(read, older, today):
    assert read(older) == read(today)


def test_a_fault_in_an_older_file_is_still_blamed_on_its_line(read):
    with pytest.raises(LoadError, match="line 3: `max_num_seq` is not a known key"):
        read("stage_args:\n  - stage_id: 0\n    engine_args: {max_num_seq: 2}")
    with pytest.raises(LoadError, match="`hf_overrides` is not supported"):
        read("stages: [{stage_id: 1, hf_overrides: {tts_config: {attention_type: other}}}]")


def test_only_settings_are_migrated(read):
    arguments = read(f"default_chat_template_kwargs: {{{WINDOW}}}")["default_chat_template_kwargs"]
    assert "hf_overrides" in arguments
