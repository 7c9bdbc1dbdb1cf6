"""Every flag of the server is a key of a deploy file, and no flag is lost."""

import pytest
import yaml

from antiphon.cli.flags import build_parser
from antiphon.cli.listening import read_keys
from antiphon.compat.deploy.keys import HONOURED
from antiphon.compat.deploy.resolve import resolve
from antiphon.protocol.errors import LoadError
from tests.compat.test_flags import launch

KEYS = {
    "served_model_name": ["a", "b"],
    "host": "::1",
    "port": 0,
    "omni": True,
    "revision": "v1",
    "api_key": ["one", "two"],
    "allowed_origins": ["https://a.example"],
    "stun_server": "stun.example:3478",
    "turn_model": "smart-turn.onnx",
    "voices_dir": "voices",
    "ssl_certfile": "a.pem",
    "ssl_cert_reqs": 2,
    "enable_ssl_refresh": True,
    "enable_auto_tool_choice": True,
    "max_concurrent_requests": 3,
    "max_step_seconds": 7,
    "shutdown_timeout": 0.5,
    "disable_uvicorn_access_log": True,
}


@pytest.fixture
def with_file(tmp_path):
    def read(text, line=""):
        (tmp_path / "deploy.yaml").write_text(text)
        return launch(f"m --deploy-config {tmp_path}/deploy.yaml {line}")

    return read


def test_every_flag_is_a_key(with_file):
    assert vars(build_parser().parse_args(["serve"])).keys() - {*HONOURED} <= {"command", "stated"}
    assert vars(with_file(yaml.dump(KEYS))).items() >= KEYS.items()
    flags = with_file(yaml.dump(KEYS), "--port 8000 --served-model-name c")
    assert (flags.port, flags.served_model_name, flags.host) == (8000, ["c"], "::1")
    staged = "stages: [{stage_id: 1, engine_args: {served_model_name: a, api_key: b}}]"
    assert (with_file(staged).served_model_name, with_file(staged).api_key) == (["a"], ["b"])


def test_a_script_is_told_that_it_has_no_server(caplog):
    assert resolve({"port": "any", "max_step_seconds": 7}) == {"max_step_seconds": 7}
    assert "port (they are for `antiphon serve`)" in caplog.text


@pytest.mark.parametrize("key", ["", '""', "[]", "[a, null]", "' '", "${KEY}", "$KEY", "31415"])
def test_a_key_that_is_missing_from_a_file_stops_the_start(with_file, key):
    with pytest.raises(LoadError, match=r"empty|not expanded|in quotes") as refusal:
        read_keys(with_file(f"api_key: {key}").api_key)
    assert "31415" not in refusal.value.message


@pytest.mark.parametrize("nothing", ['""', "false", "[]", "null"])
def test_a_file_whose_revision_asks_for_nothing_opens(tmp_path, nothing):
    (tmp_path / "deploy.yaml").write_text(f"revision: {nothing}")
    assert launch(f"m --deploy-config {tmp_path}/deploy.yaml").revision in ("main", None)


def test_the_tokenizers_revision_must_be_the_models():
    assert launch("m --revision v1 --tokenizer-revision v1 --code-revision v1").revision == "v1"
    for line in "--tokenizer-revision v1", "--revision v1 --tokenizer-revision main":
        with pytest.raises(LoadError, match="--tokenizer-revision is not supported"):
            launch(f"m {line}")


@pytest.mark.parametrize("flag", ["api-key", "served-model-name", "allowed-origins", "allowed-media-domains"])
def test_lists_add_up(flag, caplog):
    assert [*getattr(launch(f"m --{flag} a b --{flag} c"), flag.replace("-", "_"))] == ["a", "b", "c"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("line", "name", "value", "note"),
    [
        ("--host 0.0.0.0 --host ::1", "host", "::1", "--host is given twice: ::1 is used, and not 0.0.0.0."),
        ("-tp 2 --tensor_parallel_size=1", "tensor_parallel_size", 1, "1 is used, and not 2"),
        ("--enforce-eager --no-enforce-eager", "enforce_eager", False, "--enforce-eager is given twice"),
        ("a --model b", "model", "b", "MODEL is given twice"),
        (
            "--limit-mm-per-prompt.image 1 --limit-mm-per-prompt.image 2",
            "limit_mm_per_prompt",
            {"image": 2},
            "twice",
        ),
        ("--port 1 --port 1", "port", 1, ""),
    ],
)
def test_of_two_values_the_last_is_used_and_the_log_says_so(line, name, value, note, caplog):
    assert getattr(launch(line), name) == value
    assert note in caplog.text and len(caplog.records) == bool(note)


def test_a_flag_turns_off_what_the_file_turned_on(with_file):
    assert with_file("omni: true").omni and not with_file("omni: true", "--no-omni").omni
