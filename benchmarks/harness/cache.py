"""Converted models, clips and reference transcripts, made once and kept outside the checkout."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "antiphon" / "benchmarks"


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The cache's file or folder `name`, which `write` makes if it is missing."""
    path = FOLDER / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted run must not leave something that looks finished.
        partial = path.with_name(f"partial-{os.getpid()}-{path.name}")
        write(partial)
        partial.replace(path)
    return path


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
