"""One commit serves a whole start, whatever happens on the hub meanwhile."""

import json
import re
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

import antiphon
from antiphon.executor.client import WorkerClient
from antiphon.loader import repository
from antiphon.loader.hub import Source
from antiphon.models.registry import find
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError
from tests.hub import contents, hub  # noqa: F401
from tests.models.served import FLOAT32, Served, chat
from tests.server.served import restarts, wait_until

# ruff: noqa: F811
NAME, VOICES = "some/model", "rhasspy/piper-voices"


@pytest.fixture
def edition(tiny_llama):
    """The files of a checkpoint that is known by its length of context."""

    def files(positions):
        made = contents(tiny_llama)
        config = json.loads(made["config.json"]) | {"max_position_embeddings": positions}
        return made | {"config.json": json.dumps(config).encode()}

    return files


def started(**flags):
    with Served(NAME, **FLOAT32, **flags) as served:
        return served.model.info.max_model_len


def downloaded():
    repository.begin({}, {})
    return Source(NAME).download()


def test_a_push_during_the_start_is_not_mixed_in(hub, edition):
    hub.push(NAME, edition(100))
    hub.after_resolving = lambda: hub.push(NAME, edition(200) | {"model.safetensors": b"other weights"})
    assert started() == 100 and hub.resolved == [NAME]


def test_every_worker_and_restart_has_the_first_workers_commit(hub, edition):
    hub.push(NAME, edition(200))
    hub.after_resolving = lambda: hub.push(NAME, edition(100))
    others = {*psutil.Process().children()}
    with closing(
        WorkerClient(EngineConfig(NAME, device="cpu", num_replicas={0: 2}, kernels="torch"))
    ) as client:
        assert client.ready.result(300).max_model_len == 200  # The least of the replicas'
        for worker in {*psutil.Process().children()} - others:
            worker.kill()
        wait_until(lambda: restarts(client) == 2 and all(each.line for each in client._replicas))
        assert client.info.max_model_len == 200 and hub.resolved == [NAME]


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, edition, tiny_llama, monkeypatch):
    first = hub.push(NAME, edition(100))
    hub.push(NAME, edition(200), "refs/pr/1")
    hub.push(NAME, edition(300))
    for constants.HF_HUB_OFFLINE in False, True:
        assert [started(revision=each) for each in ("main", first, "refs/pr/1")] == [300, 100, 200]
    constants.HF_HUB_OFFLINE = False
    with pytest.raises(LoadError, match="has no branch, tag or commit v9"):
        started(revision="v9")
    with pytest.raises(LoadError, match="is a folder"):
        Served(tiny_llama, revision="v9")
    with pytest.raises(LoadError, match="that of MODEL"):
        antiphon.Omni(revision="v9")


@pytest.mark.parametrize("absence", ["offline", "down"])
@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize("first", ["ours", "another program's"])
@pytest.mark.parametrize("second", ["ours", "another program's"])
def test_a_failed_update_leaves_the_last_complete_snapshot(hub, edition, absence, lost, first, second):
    download = {"ours": downloaded, "another program's": lambda: snapshot_download(NAME, max_workers=1)}
    whole = hub.push(NAME, edition(100))
    download[first]()
    hub.push(NAME, edition(200))
    hub.failing = {lost}
    with pytest.raises((LoadError, OSError)):
        download[second]()
    hub.is_down, constants.HF_HUB_OFFLINE = absence == "down", absence == "offline"
    assert downloaded().name == whole


def test_an_update_that_another_program_finished_is_used_offline(hub, edition):
    hub.push(NAME, edition(100))
    downloaded()
    files = edition(200)
    shards = dict.fromkeys(
        ["model-1-of-2.safetensors", "model-2-of-2.safetensors"], files.pop("model.safetensors")
    )
    index = json.dumps({"weight_map": dict(enumerate(shards))}).encode()
    latest = hub.push(NAME, files | shards | {"model.safetensors.index.json": index})
    snapshot_download(NAME, ignore_patterns=["model-2*"])
    constants.HF_HUB_OFFLINE = True
    assert downloaded().name != latest
    constants.HF_HUB_OFFLINE = False
    snapshot_download(NAME)
    constants.HF_HUB_OFFLINE = True
    assert downloaded().name == latest


def test_other_programs_find_our_download_offline(hub, edition):
    hub.push(NAME, edition(100))
    folder = downloaded()
    assert Path(hf_hub_download(NAME, "config.json", local_files_only=True)).parent == folder


def test_random_weights_do_not_take_the_place_of_a_complete_snapshot(hub, edition):
    hub.push(NAME, edition(100))
    downloaded()
    hub.push(NAME, edition(200))
    assert started(load_format="dummy") == 200
    constants.HF_HUB_OFFLINE = True
    assert started() == 100


def test_voices_come_from_the_commit_that_listed_them(hub):
    def push(content):
        voices = {name: {"files": [f"en/{name}.onnx"], "language": {"code": "en_US"}} for name in "ab"}
        files = {f"en/{name}.onnx{end}": content for name in "ab" for end in ("", ".json")}
        hub.push(VOICES, files | {"voices.json": json.dumps(voices).encode()})

    def listed():
        return find(VOICES, ["tts_model"], EngineConfig()).config

    push(b"[1]")
    catalogue = listed()
    push(b"[2]")
    assert {path.read_bytes() for name in "ab" for path in catalogue.files(name)} == {b"[1]"}
    repository.begin({}, {})
    hub.failing = {"en/a.onnx"}
    with pytest.raises(LoadError):
        listed().files("a")
    repository.begin({}, {})
    constants.HF_HUB_OFFLINE = True
    assert {path.read_bytes() for path in listed().files("a")} == {b"[1]"}


def test_a_gated_or_private_model_says_what_it_needs(hub, edition):
    with pytest.raises(LoadError, match="a private one needs HF_TOKEN"):
        started()
    hub.push(NAME, edition(100))
    hub.gated = {NAME}
    with pytest.raises(LoadError, match=f"accept its licence at {hub.url}/{NAME}, and set HF_TOKEN"):
        started()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cached_file_that_was_cut_short_is_named(hub, edition, name):
    hub.push(NAME, files := edition(100))
    (path := downloaded() / name).resolve().chmod(0o600)
    path.write_bytes(files[name][:-10])
    with pytest.raises(LoadError, match=re.escape(str(path))):
        started()
    hf_hub_download(NAME, name, force_download=True)
    assert started() == 100


def test_named_templates_and_oddly_named_shards_are_downloaded_and_other_copies_are_not(hub, edition):
    files = edition(100)
    files["parts/layers[0].safetensors"] = files.pop("model.safetensors")
    files["model.safetensors.index.json"] = b'{"weight_map": {"all": "parts/layers[0].safetensors"}}'
    files["additional_chat_templates/tool_use.jinja"] = b"With functions"
    unread = dict.fromkeys(["consolidated.safetensors", "onnx/config.json", "original/tokenizer.model"], b"")
    hub.push(NAME, files | unread)
    assert contents(downloaded()) == files
    with Served(NAME, **FLOAT32) as served:
        assert served.one(chat("Hi", max_tokens=1)).tokens


@pytest.mark.parametrize("model", ["qwen3-omni", "minicpm-o", "bagel"])
def test_a_whole_model_downloads_every_file_that_its_folder_offers(hub, built, model):
    hub.push(NAME, files := contents(built(model)))
    found = find(NAME, ["whole"], EngineConfig())
    folder = found.source.download(True, found.assets, found.weights)
    assert contents(folder).keys() == files.keys() and hub.resolved == [NAME]
