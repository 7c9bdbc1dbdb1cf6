"""Recordings that were saved under a name, for a model to imitate.

Each is one file: a line of JSON, then float32 samples. It is named by a hash, so a name is never a path.
"""

import hashlib
import json
import os
import tempfile
import time
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from antiphon.types.errors import AntiphonError, InvalidRequest, LimitExceeded, NotFound
from antiphon.types.parts import INPUT_RATE, Audio
from antiphon.types.voices import MAX_VOICES, VOICES_DIR

_VERSION = 1
_ABANDONED_SECONDS = 3600


def _header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, suppress(ValueError, KeyError, TypeError):
        header = json.loads(file.readline())
        if header["version"] != _VERSION:
            raise InvalidRequest(
                f"This voice was saved in format {header['version']}: save it again.", "voice"
            )
        is_whole = file.tell() + 4 * header["samples"] == os.fstat(file.fileno()).st_size
        if is_whole and isinstance(header["voice"]["name"], str):
            return dict(header["voice"])
    raise InvalidRequest("This voice's file is damaged: save it again.", "voice")


@lru_cache(maxsize=8)
def _sample(path: Path, edition: tuple[int, int]) -> Audio:
    _header(path)
    return Audio(np.frombuffer(path.read_bytes().partition(b"\n")[2], "<f4").copy())


def _write_whole(path: Path, data: bytes) -> None:
    descriptor, part = tempfile.mkstemp(".voice-part", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(part, path)
    finally:
        Path(part).unlink(missing_ok=True)


class SavedVoices:
    def __init__(self, folder: str = VOICES_DIR) -> None:
        self._folder = Path(os.path.expanduser(folder))

    def _path(self, name: str) -> Path:
        key = unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())
        return self._folder / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()}.voice"

    def sample(self, name: str) -> Audio | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = (path := self._path(name)).stat()
            return _sample(path, (status.st_ino, status.st_mtime_ns))
        return None

    def described(self) -> list[dict[str, Any]]:
        """All that can be used."""
        voices = []
        for path in self._folder.glob("*.voice"):
            with suppress(InvalidRequest, OSError):
                voices.append(_header(path))
        return sorted(voices, key=lambda voice: voice["name"].casefold())

    def save(self, voice: dict[str, Any], sample: Audio) -> None:
        """It replaces any of the same name, whole or not at all."""
        path = self._path(voice["name"])
        header = {"version": _VERSION, "rate": INPUT_RATE, "samples": len(sample.samples), "voice": voice}
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if not path.exists() and len(list(self._folder.glob("*.voice"))) >= MAX_VOICES:
                raise LimitExceeded(f"The limit is {MAX_VOICES:,} saved voices: delete some.")
            for part in self._folder.glob("*.voice-part"):  # A crash leaves these behind.
                with suppress(FileNotFoundError):
                    if part.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                        part.unlink()
            _write_whole(path, json.dumps(header).encode() + b"\n" + sample.samples.astype("<f4").tobytes())
        except OSError as error:
            raise AntiphonError(f"The voice could not be saved in --voices-dir: {error.strerror}.") from error

    def delete(self, name: str) -> None:
        try:
            self._path(name).unlink()
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"There is no saved voice {name[:100]!r}.", "name") from None
