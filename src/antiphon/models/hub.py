"""Finds a checkpoint, in a folder or on the Hugging Face hub, and reads its configuration first."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from transformers import CONFIG_MAPPING, AutoConfig

from antiphon.types.errors import LoadError

_WANTED = ["*.json", "*.txt", "*.jinja", "*.model"]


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


class Source:
    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = Path(name).expanduser()
        self._is_local = self._folder.is_dir()
        settings = self._configuration()
        self.kind: str = settings.pop("model_type", "unknown")
        if settings.get("quantization_config"):
            raise LoadError(
                f"{name} is already quantised, which is not supported: use the original checkpoint."
            )
        with explaining(f"The config.json of {name} is not valid"):
            # None if only the checkpoint's own code, which is never run, knows this kind
            self.config: Any = (
                AutoConfig.for_model(self.kind, **settings) if self.kind in CONFIG_MAPPING else None
            )
        self.kind = settings.get("family", self.kind)

    def _settings(self, file: str) -> dict[str, Any]:
        path = self._folder / file
        if not self._is_local:
            with explaining(
                f"{self.name} is neither a folder nor a model that Hugging Face lets us download"
            ):
                path = Path(hf_hub_download(self.name, file))
        if not path.exists():
            raise LoadError(f"The folder {self.name} holds no {file}.")
        return read_json(path)

    def _configuration(self) -> dict[str, Any]:
        """BAGEL's is in two other files. Its config.json is misleading, and in early copies not even JSON."""
        try:
            settings = self._settings("config.json")
        except LoadError:
            with suppress(LoadError):
                return self._split_configuration()
            raise
        return self._split_configuration() if settings.get("model_type") == "bagel" else settings

    def _split_configuration(self) -> dict[str, Any]:
        decoder, vision = self._settings("llm_config.json"), self._settings("vit_config.json")
        return decoder | {"vit_config": vision, "family": "bagel"}

    def download(self, weights: bool = True, assets: Sequence[str] = (), named: Sequence[str] = ()) -> Path:
        """Of the files in subfolders, only those that match `assets`. Weights may be `named` unusually."""
        if self._is_local:
            return self._folder
        wanted = [*_WANTED, "model*.safetensors", *named] if weights else _WANTED
        with explaining(f"{self.name} could not be downloaded"):
            if assets:
                snapshot_download(self.name, allow_patterns=list(assets))
            return Path(snapshot_download(self.name, allow_patterns=wanted, ignore_patterns=["*/*"]))


def weight_files(folder: Path, named: Sequence[str] = ()) -> list[Path]:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    paths = [folder / name for name in named or sorted(set(shards)) or ["model.safetensors"]]
    for path in paths:
        if not path.exists():
            raise LoadError(f"{folder} has no {path.name}; only safetensors weights are supported.")
    return paths
