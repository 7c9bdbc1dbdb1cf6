"""Recordings that were saved under a name, for a model to imitate.

Each is one file: a line of JSON, then float32 samples. It is named by a hash, so a name is never a path.
Each tenant saves in a folder of its own. Those at the top were saved with no key, and are for all.
"""

import hashlib
import json
import os
import tempfile
import threading
import time
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from antiphon.protocol.caller import TENANT
from antiphon.protocol.config import VOICES_DIR
from antiphon.protocol.errors import AntiphonError, Forbidden, InvalidRequest, LimitExceeded, NotFound
from antiphon.protocol.limits import MAX_VOICES
from antiphon.protocol.parts import INPUT_RATE, Audio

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


@contextmanager
def _naming_the_cause(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AntiphonError(f"The voice could not be {action} in --voices-dir: {error.strerror}.") from error


class SavedVoices:
    def __init__(self, folder: str = VOICES_DIR) -> None:
        self._shared = Path(os.path.expanduser(folder))
        self._saving = threading.Lock()  # Or saves that count together would all fit.

    def _paths(self, name: str) -> tuple[Path, Path]:
        """The caller's own, and the shared one that it would hide."""
        key = unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())
        file = f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()}.voice"
        return self._shared / TENANT.get() / file, self._shared / file

    def sample(self, name: str) -> Audio | None:
        with _naming_the_cause("read"):
            for path in self._paths(name):
                with suppress(FileNotFoundError, NotADirectoryError):
                    status = path.stat()
                    return _sample(path, (status.st_ino, status.st_mtime_ns))
        return None

    def described(self) -> list[dict[str, Any]]:
        """All that the caller can use."""
        folders, voices = (self._shared, self._shared / TENANT.get()), []
        for path in {path.name: path for folder in folders for path in folder.glob("*.voice")}.values():
            with suppress(InvalidRequest, OSError):
                voices.append(_header(path))
        return sorted(voices, key=lambda voice: voice["name"].casefold())

    def save(self, voice: dict[str, Any], sample: Audio) -> None:
        """It replaces any of the caller's with the same name, whole or not at all."""
        path, _ = self._paths(voice["name"])
        header = {"version": _VERSION, "rate": INPUT_RATE, "samples": len(sample.samples), "voice": voice}
        with self._saving, _naming_the_cause("saved"):
            self._shared.mkdir(0o700, parents=True, exist_ok=True)
            (folder := path.parent).mkdir(0o700, exist_ok=True)
            if not path.exists() and len(list(folder.glob("*.voice"))) >= MAX_VOICES:
                raise LimitExceeded(f"The limit is {MAX_VOICES:,} saved voices: delete some.")
            for part in folder.glob("*.voice-part"):  # A crash leaves these behind.
                with suppress(FileNotFoundError):
                    if part.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                        part.unlink()
            _write_whole(path, json.dumps(header).encode() + b"\n" + sample.samples.astype("<f4").tobytes())

    def delete(self, name: str, may_delete_shared: bool = True) -> None:
        """The one that the name now means to the caller."""
        own, shared = self._paths(name)
        with _naming_the_cause("deleted"):
            for path in own, shared:
                with suppress(FileNotFoundError, NotADirectoryError):
                    if path != own and path.stat() and not may_delete_shared:
                        raise Forbidden(
                            "Every key shares this voice, so only the first may delete it.", "name"
                        )
                    return path.unlink()
        raise NotFound(f"There is no saved voice {name[:100]!r}.", "name")

    def strays(self, tenants: Collection[str]) -> list[Path]:
        """Folders whose voices none of these tenants can reach."""
        folders = {path.parent for path in self._shared.glob("*/*.voice")}
        return sorted(folder for folder in folders if folder.name not in tenants)
