"""Runs `running.py` in a process of its own, since Triton chooses its interpreter once, at import."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.conftest import SHARED

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def run(selection, file="running.py"):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name(file), "-k", selection]
    environment = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


@pytest.mark.slow
def test_each_kernel_matches_its_reference_and_a_spoken_answer_its_reference(request):
    run("" if SHARED.is_dir() else "not test_golden")
    request.getfixturevalue("shared")  # Says so if the answer was left out.


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks meet on the CPU")
def test_the_kernels_run_a_tensor_parallel_shard():
    run("test_split", "splitting.py")
