"""Which voices a source has, and where their files are."""

from pathlib import Path
from typing import Any

from antiphon.plugin import LANGUAGES, LoadError, Source, Voices, explaining, read_json

_DEFAULT = "en_US-ljspeech-medium"


def _languages(settings: dict[str, Any]) -> set[str]:
    """A voice's tag, code and English name. One trained at home names only eSpeak's voice."""
    tag = (settings.get("language", {}).get("code") or settings["espeak"]["voice"]).lower().replace("_", "-")
    code = tag.partition("-")[0]
    return {tag, code, settings.get("language", {}).get("name_english", LANGUAGES.get(code, code)).lower()}


def _merit(voice: dict[str, Any]) -> tuple[bool, bool, bool]:
    """A speaker's own voice is clearer than one of many, and `high` is slow on a CPU."""
    return voice.get("num_speakers", 1) == 1, voice.get("quality") == "medium", voice.get("quality") == "high"


class Catalogue:
    """Of a repository or a folder with a voices.json, or of one `.onnx` file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        with explaining(f"The voices of {source.name} could not be read"):
            if source.path.is_file():
                if not (settings := Path(f"{source.path}.json")).is_file():
                    raise LoadError(f"A local voice needs both {source.path} and {settings}.")
                listing = {source.path.stem: read_json(settings) | {"files": [source.path.name]}}
            else:
                listing = source.read("voices.json")
            self._networks = {
                name: file
                for name, voice in listing.items()
                for file in voice["files"]
                if file.endswith(".onnx")
            }
            ranked = sorted(
                self._networks, key=lambda name: (name == _DEFAULT, _merit(listing[name])), reverse=True
            )
            self.voices = Voices(tuple(ranked), {name: _languages(listing[name]) for name in ranked})

    def files(self, name: str) -> tuple[Path, Path]:
        settings = self._source.file(f"{self._networks[name]}.json")
        return self._source.file(self._networks[name]), settings
