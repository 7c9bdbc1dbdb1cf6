"""The one GPU command, tried on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu import goldens

ROOT = Path(__file__).resolve().parents[2]
ABSENT = ["aiortc", "av", "fastapi", "llguidance", "piper", "pydantic", "silero_vad", "uvicorn"]


def test_it_runs_on_a_bare_machine(shared, tmp_path):
    goldens.pack(shared / "models/qwen3-omni", tmp_path / "data")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    flags = "--device cpu --tiny --seconds 1 --rounds 1 --only goldens speed --source".split()  # noqa: SIM905
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *flags, tmp_path / "data"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), "src"]), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("holds") == 3 * 11 and "against transformers" in result.stdout
