"""Keeps on disk what is slow to work out and the same at every start. The folder may be deleted at will."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("ANTIPHON_CACHE_DIR") or f"{home}/antiphon"))


def remembered(kind: str, inputs: Iterable[str | Path], make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which may depend only on `inputs`. A path stands for its name and content."""
    key = hashlib.sha256()
    for each in inputs:
        if isinstance(each, Path):
            with each.open("rb") as file:
                each = each.name + hashlib.file_digest(file, "sha256").hexdigest()
        key.update(ascii(each).encode())
    path = cache_folder() / kind / key.hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(content := stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return content
    content, draft = make(), path.with_suffix(f".{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    except OSError:  # A home that cannot be written costs only time.
        with contextlib.suppress(OSError):
            draft.unlink()
    return content
