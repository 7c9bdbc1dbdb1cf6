"""Launch lines and deploy files, up to the configuration that they make."""

import pickle
import shlex
from pathlib import Path

import pytest

from antiphon.cli.flags import build_parser, values_for
from antiphon.compat.deploy.keys import HONOURED, NEEDLESS, OURS, REFUSED
from antiphon.compat.deploy.resolve import resolve
from antiphon.compat.flags import read_flags
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError

FILES = Path(__file__).parent / "files"


def launch(line):
    return read_flags(build_parser(), ["serve", *shlex.split(line)])


def configured(line):
    return EngineConfig(**values_for(EngineConfig, launch(line)))


def test_a_deploy_file_takes_effect(caplog):
    flags = launch(f"m --omni --deploy-config {FILES}/speaking.yaml --device cuda")
    config = EngineConfig(**values_for(EngineConfig, flags))
    assert config == EngineConfig(
        "m",
        omni=True,
        device="cuda",
        dtype="bfloat16",
        pipeline="minicpmo_4_5",
        session_mode="duplex",
        max_num_seqs=6,
        talker_max_num_seqs=3,
        max_model_len=6000,
        gpu_memory_utilization=0.75,
        kv_cache_memory_bytes=3500,
        devices={0: (0,), 1: (1, 2)},
        num_replicas={1: 2},
        stage_shares={
            0: {"gpu_memory_utilization": 0.5, "kv_cache_memory_bytes": 3000},
            1: {"gpu_memory_utilization": 0.25, "kv_cache_memory_bytes": 500},
        },
        limit_mm_per_prompt={"image": 40, "video": 0},
        media_io_kwargs={"video": {"fps": 0.5, "num_frames": 12}},
        default_sampling_params={
            0: {"temperature": 0.3, "top_k": 7, "max_tokens": 300},
            1: {"temperature": 0.3, "top_k": 7, "max_tokens": 700, "min_tokens": 20},
        },
    )
    assert (flags.max_conversations, flags.max_idle_seconds, flags.max_media_parts) == (6, 91, 40)
    assert b"antiphon.compat.deploy" not in pickle.dumps(config)  # The worker needs no YAML.
    for noted in "input_connectors", "trust_remote_code", "enforce_eager":
        assert caplog.text.count(noted) == 1


def test_overrides_outrank_flags_which_outrank_files():
    line = f"--deploy-config {FILES}/overlay.yaml --device cpu"
    config = configured(line)
    assert (config.max_num_seqs, config.max_model_len, config.kv_cache_memory_bytes) == (6, None, None)
    assert config.default_sampling_params[0] == {"temperature": 0.3, "top_k": 2, "max_tokens": 300}
    assert launch(line).max_conversations is None
    line += " --max-num-seqs 2 --gpu-memory-utilization 0.4 --override-generation-config '{\"top_k\": 4}'"
    config = configured(line)
    assert (config.max_num_seqs, config.talker_max_num_seqs, config.gpu_memory_utilization) == (2, None, 0.4)
    assert config.default_sampling_params[0]["top_k"] == 4
    overrides = '{"0": {"max_num_seqs": 7}, "1": {"default_sampling_params": {"top_k": 9}}}'
    config = configured(f"{line} --stage-overrides '{overrides}'")
    assert (config.max_num_seqs, config.default_sampling_params[1]["top_k"]) == (7, 9)
    assert resolve({"stage_1_max_num_seqs": 4}) == {"talker_max_num_seqs": 4}


def test_the_older_form():
    config = configured(f"--stage-configs-path {FILES}/older.yaml")
    assert (config.max_num_seqs, config.enforce_eager, config.enable_prefix_caching) == (5, True, False)
    assert config.pipeline == "qwen3_omni_moe_thinker_only"
    assert config.default_sampling_params == {0: {"seed": 8, "detokenize": True}}
    config = configured(f"--stage-configs-path {FILES}/older.yaml --no-enforce-eager --enable-prefix-caching")
    assert (config.enforce_eager, config.enable_prefix_caching) == (False, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding, tmp_path):
    for name in "speaking.yaml", "overlay.yaml":
        (tmp_path / name).write_text((FILES / name).read_text(), encoding, newline="\r\n")
    assert configured(f"--deploy-config {tmp_path}/overlay.yaml") == configured(
        f"--deploy-config {FILES}/overlay.yaml"
    )


def test_a_whole_launch_line(caplog):
    config = configured(
        """--trust-remote-code -tp 2 some/model --omni --port 8091 --log-stats --no-async-chunk --seed=1
        --stage-init-timeout 900 --init-timeout 900 --max_model_len 8K --no-enable-prefix-caching
        --limit-mm-per-prompt '{"image": {"count": 2, "width": 512}}' --cache-backend tea_cache
        --mm-processor-kwargs '{"use_audio_in_video": true}' --cpu-offload-gb 0 --kv-cache-dtype auto"""
    )
    assert config == EngineConfig(
        "some/model",
        omni=True,
        async_chunk=False,
        tensor_parallel_size=2,
        max_model_len=8192,
        enable_prefix_caching=False,
        limit_mm_per_prompt={"image": 2},
        mm_processor_kwargs={"use_audio_in_video": True},
        step_cache=0.1,
    )
    assert len(caplog.records) == 5
    assert configured("--model m -q awq") == EngineConfig("m")


def test_other_spellings_of_values(tmp_path):
    assert configured("--max-model-len -1 --load-format safetensors -O3 --runner generate") == EngineConfig()
    assert configured("--max-model-len 25.6k").max_model_len == 25_600
    (path := tmp_path / "a.yaml").write_text(
        "x-common: &common {max_model_len: 32K, devices: '2,3'}\n"
        "stages: [{<<: *common, stage_id: 0, default_sampling_params: {guidance_scale: 4}}]"
    )
    expected = {"max_model_len": 32_768, "default_sampling_params": {0: {"guidance_scale": 4}}}
    assert resolve({"deploy_config": path}) == expected | {"devices": {0: (2, 3)}}
    assert resolve({"deploy_config": path, "device": "cuda:1"}) == expected | {"device": "cuda:1"}


def test_vllms_other_spellings():
    dotted = """--served-model-name a --limit_mm_per_prompt.image 2 m --limit-mm-per-prompt.video=0
        -cc.mode NONE --media-io-kwargs.video.num_frames -1 --default-chat-template-kwargs.tone dry
        --dtype float --model-impl vllm --load-format fastsafetensors --revision main --log-error-stack"""
    assert configured(dotted) == EngineConfig(
        "m",
        dtype="float32",
        model_impl="antiphon",
        limit_mm_per_prompt={"image": 2, "video": 0},
        media_io_kwargs={"video": {"num_frames": -1}},
        default_chat_template_kwargs={"tone": "dry"},
    )


def test_vllm_omnis_own_files_by_name_and_of_an_earlier_release(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for name in "bagel_think", "bagel_think.yaml":
        assert configured(f"--deploy-config {name}") == EngineConfig(pipeline="bagel_think")
    Path("mine.yaml").write_text("base_config: bagel_think.yaml")
    with pytest.raises(LoadError, match="cannot be read"):
        launch("--deploy-config mine.yaml")
    Path("bagel_think.yaml").write_text("stages: [{stage_id: 1}]")
    assert configured("--deploy-config bagel_think.yaml") == EngineConfig()


def test_placement_by_flags():
    config = configured("--devices 2,cuda:3 --num-replicas 2 --ray-address head:6379")
    assert (config.devices, config.num_replicas) == ({0: (2, 3)}, {0: 2})
    on_ray = config, configured("--worker-backend ray"), configured("--distributed-executor-backend ray")
    assert {each.distributed_executor_backend for each in on_ray} == {"ray"}
    for unplaced in "--worker-backend multi_process", "--devices auto", "--devices cpu", "--devices cuda":
        assert configured(unplaced) == EngineConfig()
    overridden = configured(f"--deploy-config {FILES}/speaking.yaml --devices 3")
    assert (overridden.devices, overridden.num_replicas) == ({0: (3,)}, {1: 2})


def test_a_placed_stages_share_is_not_called_needless(caplog):
    flags = resolve({"stage_1_devices": 1, "stage_1_gpu_memory_utilization": 0.3})
    assert flags["stage_shares"] == {1: {"gpu_memory_utilization": 0.3}} and not caplog.records


def test_each_name_has_one_fate():
    names = [*{*HONOURED, *vars(build_parser().parse_args(["serve"]))}, *NEEDLESS, *REFUSED]
    assert len(names) == len(set(names))


def test_a_field_that_is_no_flag_is_a_key_only_on_purpose():
    only_keys = {*OURS} - {*vars(build_parser().parse_args(["serve"]))}
    assert only_keys == {"pipeline", "session_mode", "talker_max_num_seqs"}


def test_a_script_may_pass_on_its_own_arguments(caplog):
    given = {"model": Path("m"), "prompts": ["a"], "steps": 5, "quantization": None, "log_stats": False}
    given["mode"] = "text-to-image"
    bundled = "vllm_omni/deploy/bagel_think.yaml"
    assert resolve(given | {"deploy_config": bundled}) == {"model": "m", "pipeline": "bagel_think"}
    assert "prompts, steps" in caplog.text and f"There is no {bundled}" in caplog.text


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--stage-id 0", "--stage-id is not supported: run one `antiphon serve`"),
        ("--devices first", "--devices must be numbers of devices"),
        ("--headless", "--headless is not supported"),
        ("--enable-lora", "merge the adapter"),
        ("--hf-token", "set HF_TOKEN"),
        ("""--mm-processor-kwargs '{"max_pixels": 9}'""", "preprocessor_config.json"),
        ("--max-modle-len 5", "the nearest is --max-model-len"),
        ("--response-role assistant", "--help lists"),
        ("--limit-mm-per-prompt.image --omni", "needs a value"),
        ("--limit-mm-per-prompt.image 5 --limit-mm-per-prompt {}", "either as JSON or with dots"),
        ("--media-io-kwargs.video 5 --media-io-kwargs.video.fps 1", "already has a value"),
        ("""--hf-overrides '{"tts_config": {"hidden_size": 1}}'""", "--hf-overrides is not supported"),
        ("--deploy-config vllm_omni/deploy/minicpmo_4_5_2gpu.yaml", "copy it from there"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization must be less than or equal to 1"),
        ("--cache-backend other", "'tea_cache'"),
        ("--stage-overrides {0", "--stage-overrides is not valid JSON"),
        ("--stage-overrides [1]", "--stage-overrides must hold keys"),
        ("""--stage-overrides '{"talker": {}}'""", "--stage-overrides: `talker` must be a stage's id"),
        ("""--stage-overrides '{"1": {"device_s": 1}}'""", "the nearest is `devices`"),
        ("""--limit-mm-per-prompt '{"images": 1}'""", "the nearest is `image`"),
        ("--deploy-config gone.yaml", "gone.yaml, which cannot be read"),
        ("--deploy-config a --stage-configs-path b", "either"),
    ],
)
def test_a_bad_flag(line, complaint):
    with pytest.raises(LoadError) as refusal:
        launch(line)
    assert complaint in refusal.value.message


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ("dtype:", "dtpye:", "line 9: `dtpye` is not a known key; the nearest is `dtype`."),
        (
            "max_num_seqs: 3",
            "max_num_seq: 3",
            "line 30: `max_num_seq` is not a known key; the nearest is `max_",
        ),
        ("top_k: 7", "topk: 7", "line 25: `topk` is not a known key; the nearest is `top_k`."),
        ("- stage_id: 2", "- stageid: 2", "line 38: `stageid` is not a known key; the nearest is `stage_id`"),
        ("- stage_id: 2", "- devices: 2", "line 38: `devices` is in a stage that has no `stage_id`."),
        ("- stage_id: 2", "- stage_id: 1", "line 38: `stage_id` 1 is given twice."),
        ("cuda:", "cdua:", "line 42: `cdua` is not a known key; the nearest is `cuda`."),
        ("dtype:", "stage_shares:", "line 9: `stage_shares` is not a known key"),
        ("max_num_seqs: 3", "placement: 3", "line 30: `placement` is not a known key"),
        ("fps:", "fsp:", "line 22: `fsp`"),
        ("top_k: 7", "top_p: 7", "line 25: `top_p` must be between 0 and 1, not 7"),
        ("max_num_seqs: 3", "max_num_seqs: few", "line 30: `max_num_seqs` must be a valid integer"),
        ("min_tokens: 20", "ignore_eos: true", "line 36: `ignore_eos` cannot be a default of stage 1"),
        ("max_model_len: 900", "max_num_seqs: 900", "line 31: `max_num_seqs` is given twice."),
        ("bfloat16", "half", "line 9: `dtype` must be 'auto', 'float32' or 'bfloat16', not 'half'."),
        ("dtype: bfloat16", "lora_path: x", "line 9: `lora_path` is not supported: merge"),
        ("dtype: bfloat16", "base_config: bad.yaml", "line 9: `base_config` leads back to"),
        ("dtype: bfloat16", "base_config: gone.yaml", "line 9: `base_config` names"),
        ("  max_sessions", "\tmax_sessions", "line 5: this is not valid YAML"),
        ("Three", "Thr\xe9e", "not text in UTF-8"),
    ],
)
def test_a_bad_file_is_blamed_by_its_line(good, bad, complaint, tmp_path):
    path = tmp_path / "bad.yaml"
    path.write_text((FILES / "speaking.yaml").read_text().replace(good, bad), "latin-1", newline="\r\n")
    with pytest.raises(LoadError) as refusal:
        resolve({"deploy_config": path})
    assert refusal.value.message.startswith(str(path)) and complaint in refusal.value.message
