"""Finds a checkpoint, in a folder or on the Hugging Face hub, and reads its configuration first."""

import glob
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from antiphon.loader.configs import full_config, plain_config
from antiphon.loader.repository import MAIN, repository
from antiphon.protocol.errors import LoadError

UNKNOWN_KIND = "unknown"
_SETTINGS = ["*.json", "*.txt", "*.jinja", "*.model", "tokenizer.model.*"]
# A star also matches a slash. Only templates have a folder of their own.
_IN_SUBFOLDERS = ["*/*.json", "*/*.txt", "*/*.model"]
_UNSHARDED, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """The hub and transformers raise many kinds of error, all with pages of advice."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        cause = re.split(r"\n|\. ", str(error).strip())[0].rstrip(".") or type(error).__name__
        raise LoadError(f"{failure} ({cause}).") from error


def _unwrap_float(fields: dict[str, Any]) -> Any:
    """transformers saves an infinity as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if "__float__" in fields else fields


def read_json(path: Path) -> dict[str, Any]:
    """A checkpoint's optional settings file."""
    with explaining(f"{path} is not valid JSON"):
        return json.loads(path.read_bytes(), object_hook=_unwrap_float) if path.exists() else {}


def _is_whole(path: Path) -> bool:
    """Quick, and enough to notice a file that was cut short."""
    if path.suffix == ".safetensors":
        with suppress(SafetensorError), safe_open(path, "numpy"):
            return True
        return False
    if path.suffix != ".json":
        return True
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1024))
        return file.read().rstrip().endswith((b"}", b"]"))


def _mend(name: str, file: str, path: Path) -> Path:
    if _is_whole(path):
        return path
    logging.getLogger(__name__).warning("%s is damaged, and is being downloaded again", path)
    with explaining(f"{path} is damaged, and could not be downloaded again"):
        return repository(name).file(file, again=True)


def download_file(name: str, file: str) -> Path:
    """From a repository that is used a file at a time. A network should come after its settings."""
    path = _mend(name, file, repository(name).file(file))
    if path.suffix != ".json":
        repository(name).mark(has_weights=True)
    return path


def _shards(folder: Path) -> list[str]:
    return sorted({*read_json(folder / _INDEX).get("weight_map", {}).values()})


class Source:
    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = Path(name).expanduser()
        self.is_local = self._folder.is_dir()
        if self.is_local and repository(name).revision != MAIN:
            raise LoadError(f"--revision is for a model on Hugging Face, and {name} is a folder.")
        self.kind, self.settings = self._describe()
        self.quantization = self.settings.pop("quantization_config", None)

    def _describe(self) -> tuple[str, dict[str, Any]]:
        settings = self.read("config.json")
        return str(settings.get("model_type", UNKNOWN_KIND)), settings

    @cached_property
    def config(self) -> Any:
        with explaining(f"The config.json of {self.name} is not valid"):
            return full_config(self.settings)

    @cached_property
    def plain_config(self) -> Any:
        with explaining(f"The config.json of {self.name} is not valid"):
            return plain_config(self.settings)

    def read(self, file: str) -> dict[str, Any]:
        """One JSON file, which is fetched alone."""
        path = self._folder / file
        if not self.is_local:
            with explaining(
                f"{self.name} is neither a folder nor a model that Hugging Face lets us download"
            ):
                path = _mend(self.name, file, repository(self.name).file(file))
        if not path.exists():
            raise LoadError(f"The folder {self.name} holds no {file}.")
        return read_json(path)

    def download(self, weights: bool = True, assets: Sequence[str] = (), named: Sequence[str] = ()) -> Path:
        """Of the files in subfolders, only those that match `assets`. Weights may be `named` unusually."""
        if self.is_local:
            return self._folder
        remote = repository(self.name)
        with explaining(f"{self.name} could not be downloaded"):
            folder = remote.files(_SETTINGS, _IN_SUBFOLDERS)
            self._check(folder, _SETTINGS)
            large = [*assets, *map(glob.escape, named or _shards(folder) or [_UNSHARDED])]
            if weights or assets:
                remote.files(large, [] if weights else ["*.safetensors", "*.pt", "*.onnx"])
                self._check(folder, large)
        remote.mark(weights)
        return folder

    def _check(self, folder: Path, patterns: Sequence[str]) -> None:
        for path in {path for pattern in patterns for path in folder.glob(pattern)}:
            _mend(self.name, path.relative_to(folder).as_posix(), path)


def weight_files(folder: Path, named: Sequence[str] = ()) -> list[Path]:
    shards = _shards(folder)
    paths = [folder / name for name in named or shards or [_UNSHARDED]]
    for path in paths:
        if not path.exists():
            if not (shards or named) and any(folder.glob("model-*-of-*.safetensors")):
                raise LoadError(f"{folder} has no {_INDEX}; its download is incomplete.")
            cause = "its download is incomplete" if shards else "only safetensors weights are supported"
            raise LoadError(f"{folder} has no {path.name}; {cause}.")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise LoadError(f"{path} is only a pointer to the weights: run `git lfs pull` in its folder.")
    return paths
