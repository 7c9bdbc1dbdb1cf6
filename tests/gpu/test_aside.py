"""Collects the checks that `conftest.py` runs in processes of their own."""

from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def passed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return "skipped" not in result.stdout


@pytest.mark.aside("running.py", "not test_golden", interpreted=True)
def test_each_kernel_matches_its_twin(outcome):
    assert passed(outcome())


@pytest.mark.aside("running.py", "test_golden", interpreted=True)
def test_a_spoken_answer_matches_its_reference(shared, outcome):
    assert passed(outcome())


@pytest.mark.aside("compiling.py")
def test_each_kernel_compiles(outcome):
    assert passed(outcome())


@pytest.mark.aside("command.py")
def test_the_gpu_command_runs(shared, outcome):
    assert passed(outcome())
