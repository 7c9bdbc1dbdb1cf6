"""Gathers the data of every part, for a machine that has neither the data nor PyAV."""

import shutil
import sys
from pathlib import Path

from benchmarks.gpu.goldens import save_decoded
from benchmarks.gpu.parts import GROUPS


def pack(source: Path, target: Path) -> None:
    for folder in sorted({part.data for parts in GROUPS.values() for part in parts if part.data}):
        if not (source / folder).is_dir():
            sys.exit(f"{source} has no {folder}: name the data with --source.")
        for path in filter(Path.is_file, (source / folder).rglob("*")):  # Not their read-only modes
            (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    save_decoded(target / "qwen3-omni")
    size = sum(path.stat().st_size for path in target.rglob("*"))
    print(f"{target} holds {size / 2**20:.0f} MiB.")
