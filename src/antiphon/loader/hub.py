"""Finds a checkpoint, in a folder or on the Hugging Face hub, and reads its configuration first."""

import glob
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from antiphon.loader.configs import full_config, plain_config
from antiphon.loader.repository import MAIN, repository
from antiphon.protocol.errors import LoadError

_CONFIG, _UNKNOWN_KIND = "config.json", "unknown"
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


def _shards(folder: Path) -> list[str]:
    return sorted({*read_json(folder / _INDEX).get("weight_map", {}).values()})


class Source:
    """A checkpoint: a folder, a single file, or a repository on the hub."""

    def __init__(self, name: str, markers: Collection[str] = ()) -> None:
        """Its kind is its `model_type`. With none, it is whichever of these files it has, or its suffix."""
        self.name, self.path = name, Path(name).expanduser()
        self.is_local = self.path.exists()
        if self.is_local and repository(name).revision != MAIN:
            raise LoadError(f"--revision is for a model on Hugging Face, and {name} is a folder.")
        self.describe({})
        self.kind = self.path.suffix if self.path.is_file() else self._identify(markers)

    def _identify(self, markers: Collection[str]) -> str:
        failure = None
        # What is on disk spares the hub a question at each start, which it may be slow to answer.
        with self._reaching():
            at_hand = [file for file in (_CONFIG, *markers) if (self.folder / file).exists()]
        if not at_hand or _CONFIG in at_hand:
            try:
                self.describe(self.read(_CONFIG))
            except LoadError as error:
                failure = error
        if "model_type" in self.settings:
            return str(self.settings["model_type"])
        for marker in sorted(markers, key=lambda file: file not in at_hand):
            with suppress(LoadError):
                self.file(marker)
                return marker
        if failure:
            raise failure
        return _UNKNOWN_KIND

    def describe(self, settings: dict[str, Any]) -> None:
        self.settings: dict[str, Any] = settings
        self.quantization = settings.pop("quantization_config", None)

    @cached_property
    def config(self) -> Any:
        with explaining(f"The config.json of {self.name} is not valid"):
            return full_config(self.settings)

    @cached_property
    def plain_config(self) -> Any:
        with explaining(f"The config.json of {self.name} is not valid"):
            return plain_config(self.settings)

    @property
    def folder(self) -> Path:
        """Where its files are, once they have been fetched."""
        if not self.is_local:
            return repository(self.name).snapshot
        return self.path.parent if self.path.is_file() else self.path

    def file(self, name: str) -> Path:
        """One file, which is fetched alone. Fetch a network after its settings."""
        if not self.is_local:
            with self._reaching():
                path = repository(self.name).file(name)
            if path.suffix != ".json":
                repository(self.name).mark(has_weights=True)
        elif not (path := self.folder / name).exists():
            raise LoadError(f"The folder {self.folder} holds no {name}.")
        return path

    def read(self, file: str) -> dict[str, Any]:
        return read_json(self.file(file))

    def download(
        self, weights: bool = True, assets: Sequence[str] = (), named: Sequence[str] | None = ()
    ) -> Path:
        """Of the files in subfolders, only those that match `assets`, which is all if `named` is None."""
        if self.is_local or (named is None and not assets):
            return self.folder
        remote, large = repository(self.name), [*assets]
        with explaining(f"{self.name} could not be downloaded"):
            if named is not None:
                folder = remote.files(_SETTINGS, _IN_SUBFOLDERS)
                large += map(glob.escape, named or _shards(folder) or [_UNSHARDED])
            if weights or assets:
                remote.files(large, [] if weights else ["*.safetensors", "*.pt", "*.onnx"])
        remote.mark(weights)
        return self.folder

    def _reaching(self) -> AbstractContextManager[None]:
        return explaining(f"{self.name} is neither a folder nor a model that Hugging Face lets us download")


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
