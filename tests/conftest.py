import gc
import json
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from antiphon.loader.hub import Source
from antiphon.protocol.errors import LoadError
from tests.tiny import save_text_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # Imports make little garbage, and looking for it takes a tenth of their time.

# A shell's background job ignores Ctrl-C, and the servers that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.references.fixtures", "tests.servers"]

SHARED = Path(__file__).resolve().parents[2] / "shared"
_GROUPS = {"cascade": "default", "strict": "default"}
_GROUPS |= {name: name for name in ("thinker", "painter", "talker")}
_LONGEST = """test_duplex_endurance default test_soak test_running test_cluster test_tensor_parallel talker
thinker test_stages test_compiling test_full_size""".split()  # noqa: SIM905


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a server stay in one process. Long groups go first, so that both end together.

    `--random-order` comes after this, and so shuffles the groups and the tests in them, but splits none.
    """
    if config.pluginmanager.hasplugin("xdist"):
        groups = {
            item: next((_GROUPS[name] for name in _GROUPS if name in item.fixturenames), item.path.stem)
            for item in items
        }
        items.sort(key=lambda item: [*_LONGEST, groups[item]].index(groups[item]))
        for item in items:
            item.add_marker(pytest.mark.xdist_group(groups[item]))


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks torch and transformers.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports leaks at exit.


def _missing(reason):
    if os.environ.get("ANTIPHON_REQUIRE_DATA"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    """The folder of real recordings and reference checkpoints that sits beside the checkout."""
    if not (SHARED / "media").is_dir():
        _missing("needs the recordings and checkpoints in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def golden_or_built(built):
    """A family's tiny checkpoint for a server that also answers its goldens, where there are any.

    One server so does for both kinds of test. Those that take no golden must pass on either checkpoint.
    """
    return lambda family: (
        SHARED / "models" / family / "tiny" if (SHARED / "media").is_dir() else built(family)
    )


@pytest.fixture(scope="session")
def think_cases(golden_or_built):
    """What the tiny Qwen3 has learnt to answer, by name."""
    listed = json.loads((golden_or_built("qwen3-think").parent / "golden/cases.json").read_bytes())
    return {case["name"]: case for case in listed}


@pytest.fixture(scope="session")
def published():
    """Downloads a real checkpoint, and returns its folder."""

    def download(name):
        try:
            return Source(name).download()
        except LoadError as error:
            _missing(f"needs a model from Hugging Face: {error}")

    return download


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    save_text_model(folder)
    return folder
