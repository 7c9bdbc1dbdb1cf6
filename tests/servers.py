"""Servers that every folder of tests shares."""

import pytest

SERVERS = ("tiny", "cascade", "strict", "tight", "qwen", "painter")


def start(*arguments):
    from tests.server import served  # Only here, since the kernels' tests also run where `openai` is missing.

    return served.start(*arguments)


@pytest.fixture(scope="session")
def default_parts(published):
    published("HuggingFaceTB/SmolVLM-500M-Instruct")


@pytest.fixture(scope="session")
def tiny(tiny_llama, tmp_path_factory):
    with start(tmp_path_factory.mktemp("tiny"), tiny_llama, "--served-model-name", "tiny", "a/b") as served:
        yield served


@pytest.fixture(scope="session")
def cascade(default_parts, tmp_path_factory):
    with start(tmp_path_factory.mktemp("cascade")) as served:
        yield served


@pytest.fixture(scope="session")
def thinker(golden_or_built, default_parts, tmp_path_factory):
    """A tiny model that reasons and makes calls, with real ears and a real voice."""
    parts = "--asr-model openai/whisper-base --tts-voice en_US-ljspeech-medium"
    model = golden_or_built("qwen3-think")
    with start(tmp_path_factory.mktemp("thinker"), model, *parts.split()) as served:
        yield served


@pytest.fixture(scope="session")
def painter(golden_or_built, tmp_path_factory):
    with start(tmp_path_factory.mktemp("painter"), golden_or_built("bagel"), "--dtype", "float32") as served:
        yield served


@pytest.fixture(scope="session")
def talker(golden_or_built, tmp_path_factory):
    """The tiny Qwen3-Omni in float32, with a cache that a crowd overflows."""
    flags = """--dtype float32 --quantization none --device cpu --min-concurrent-requests 64
    --max-model-len 640 --kv-cache-memory-bytes 3400000"""
    model = golden_or_built("qwen3-omni")
    with start(tmp_path_factory.mktemp("talker"), model, *flags.split()) as served:
        yield served


@pytest.fixture(autouse=True)
def idle_and_quiet_afterwards(request):
    """Whatever a client did, the server holds nothing for it and has printed nothing."""
    servers = [request.getfixturevalue(name) for name in SERVERS if name in request.fixturenames]
    yield
    for served in (each for each in servers if hasattr(each, "new_output")):
        served.wait_until_idle()
        assert served.new_output() == ""
