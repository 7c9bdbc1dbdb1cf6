"""The tests that the suite runs under Triton's interpreter, on the card: odd sizes, stale pages, NaN."""

import gc
import os
from importlib import import_module
from pathlib import Path

import pytest

from benchmarks.gpu.trial import Trial

_TESTS = Path(__file__).resolve().parents[2] / "tests"
_FILES = ("gpu/running.py", "gpu/alternatives.py")


class _Tally:
    def __init__(self, trial: Trial) -> None:
        self._trial, self.passed = trial, 0

    def pytest_runtest_setup(self) -> None:
        gc.collect()  # Or an earlier test's graph might be freed during a recording, which spoils that.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.passed and report.when == "call"
        if report.failed:
            self._trial.check(report.head_line or report.nodeid, False)


def check(trial: Trial) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import_module("hypothesis")  # So that its lack is told as such
    chosen = trial.sized("not golden", "test_gated_silu")
    tally, files = _Tally(trial), [str(_TESTS / name) for name in _FILES]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    status = pytest.main([*options, f"--basetemp={trial.scratch}/tests", "-k", chosen, *files], [tally])
    trial.check("pytest", status == pytest.ExitCode.OK and tally.passed > 0, f"{tally.passed} passed")
