"""The one GPU command, tried on a CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import goldens

ROOT = Path(__file__).resolve().parents[2]
ABSENT = ["aiortc", "av", "fastapi", "llguidance", "piper", "pydantic", "silero_vad", "uvicorn"]


@pytest.mark.slow
def test_it_runs_on_a_bare_machine(shared, tmp_path):
    source = shutil.copytree(shared / "models/qwen3-omni", tmp_path / "source", copy_function=shutil.copyfile)
    cases = json.loads((source / "golden/cases.json").read_bytes())["cases"]
    chosen = [case for case in cases if case["name"] in ("truncated", "mixed")]  # Others test them all.
    (source / "golden/cases.json").write_text(json.dumps({"cases": chosen}))
    goldens.pack(source, tmp_path / "data")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    flags = "--device cpu --tiny --seconds 0.5 --rounds 1 --only goldens speed --source".split()  # noqa: SIM905
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *flags, tmp_path / "data"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), "src"]), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("holds") == 3 * 2 and "against transformers" in result.stdout
