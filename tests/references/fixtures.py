"""Each checkpoint is built once for a run, by the first process that needs it."""

import fcntl
import importlib
import shutil

import pytest

from tests.references import media


@pytest.fixture(scope="session")
def built(request, tmp_path_factory):
    """Returns the folder of a family's checkpoint. Only read it: other tests share it."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if hasattr(request.config, "workerinput") else root) / "built"
    root.mkdir(exist_ok=True)

    def folder_of(family):
        folder, unfinished = root / family, root / f"{family}.unfinished"
        with (root / f"{family}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                shutil.rmtree(unfinished, ignore_errors=True)
                importlib.import_module(f"tests.references.{family.replace('-', '_')}").build(
                    unfinished / "tiny"
                )
                unfinished.rename(folder)
        return folder / "tiny"

    return folder_of


@pytest.fixture(scope="session")
def tiny_qwen3_omni(built):
    return built("qwen3-omni")


@pytest.fixture(scope="session")
def tiny_minicpm_o(built):
    return built("minicpm-o")


@pytest.fixture(scope="session")
def tiny_bagel(built):
    return built("bagel")


@pytest.fixture(scope="session")
def tones_wav():
    return media.wav(media.tones(2.7))


@pytest.fixture(scope="session")
def picture_png():
    return media.png(media.patches(96, 128))
