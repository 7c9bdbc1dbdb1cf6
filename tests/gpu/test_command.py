"""The one GPU command, tried on a CPU."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.gpu.parts import GROUPS
from benchmarks.gpu.runner import FAILED, GROUP_SECONDS, INCOMPLETE, Runner
from benchmarks.gpu.trial import Part

ROOT = Path(__file__).resolve().parents[2]
ABSENT = """aiortc av fastapi llguidance openai piper playwright pydantic ray silero_vad starlette uvicorn
websockets""".split()  # noqa: SIM905
BARE = f"""import os, sys
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path[:] = [path for path in sys.path if not (path.endswith("src") and os.path.isdir(path + "/antiphon"))]
"""
PARTS = [part for parts in GROUPS.values() for part in parts]
PATIENT = "--minutes", "60"  # So that no limit depends on the processor

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def read(path):
    """Each part's results."""
    results = {}
    for result in map(json.loads, path.read_text().splitlines()):
        results.setdefault(result["part"], []).append(result)
    return results


def verdicts(results):
    return {part: {result["verdict"] for result in each} for part, each in results.items()}


def python(*arguments, **environment):
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def dry_run(folder, *flags, **environment):
    output = folder / "results.jsonl"
    status, log = python("benchmarks.gpu", "--dry-run", "--output", output, *PATIENT, *flags, **environment)
    return status, verdicts(read(output)), log


@needs_triton
@pytest.mark.slow
def test_every_part_runs_on_a_bare_machine(request, tmp_path):
    data, source = tmp_path / "data", ROOT.parent / "shared/models"
    if has_data := source.is_dir():
        assert python("benchmarks.gpu", "--pack", data)[0] == 0
        code = (ROOT / name for name in ("src", "tests", "benchmarks", "docs", "examples"))
        files = (path for folder in (data, *code) for path in folder.rglob("*") if path.suffix != ".pyc")
        assert sum(path.stat().st_size for path in files) < 60 * 2**20
    (tmp_path / "sitecustomize.py").write_text(BARE)
    bare = {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    status, found, log = dry_run(tmp_path, "--source", data, "--jobs", 1, **bare)
    assert status == (0 if has_data else INCOMPLETE), log
    for part in PARTS:
        cannot_run = part.name == "piper" or (part.data and not has_data)
        assert found[part.name] <= ({"skipped"} if cannot_run else {"holds", "measured"}), log
    assert "skipped  piper: the part: needs piper" in log
    request.getfixturevalue("shared")  # Says so if the parts that need it were left out.


@needs_triton
def test_the_voice_runs_where_it_is_installed(default_parts, tmp_path):
    status, found, log = dry_run(tmp_path, "--only", "piper")
    assert (status, found["piper"]) == (0, {"holds", "measured"}), log


@needs_triton
@pytest.mark.slow
def test_a_planted_error_fails_the_check_that_is_for_it(request, tmp_path):
    source = ROOT.parent / "shared/models"
    failures = {
        "a_norm_a_little_large": ["qwen3_omni thinker, norm"],
        "one_nan_from_the_experts": ["qwen3_omni thinker, experts"],
        "a_decode_that_attends_to_nothing": ["qwen3_omni thinker, decodes"],
        "a_device_that_draws_otherwise": [
            "top-p",
            "all in one batch, with a mask",
            "all in one batch, with a mask, logprobs",
        ],
    } | ({"nan_that_no_sampler_meets": ["An answer has finite states"]} if source.is_dir() else {})
    output = tmp_path / "results.jsonl"
    status, log = python("tests.gpu.planted", source, output, *failures, TRITON_INTERPRET="1")
    assert status == FAILED, log
    for part, names in failures.items():
        assert [each["name"] for each in read(output)[part] if each["verdict"] == "FAILED"] == names, log
    request.getfixturevalue("shared")


def test_every_family_has_a_part():
    families = {path.parent.name for path in (ROOT / "src/antiphon/models").glob("*/__init__.py")}
    assert {family for part in PARTS for family in part.families} == families


@needs_triton
def test_every_family_with_layers_of_its_own_has_their_sizes_listed():
    from benchmarks.gpu.networks import NETWORKS

    families = {family for part in PARTS for family in part.families}
    assert {network.family for network in NETWORKS} == families - {"transformers_backend", "piper"}


def test_no_part_that_hangs_can_use_up_its_group():
    for parts in GROUPS.values():
        shared = max((part.seconds for part in parts if not part.is_timed), default=0)
        assert shared + sum(part.seconds for part in parts if part.is_timed) < GROUP_SECONDS


def mishap(name, seconds=GROUP_SECONDS, **fields):
    return Part(name, f"tests.gpu.mishaps:{name}", seconds, **fields)


def run(folder, *parts, first=None):
    """As on a card, where each part is a new interpreter."""
    output = folder / "results.jsonl"
    output.unlink(missing_ok=True)
    status = Runner(folder, output, False, GROUP_SECONDS, 2).run(first or mishap("holds"), [parts])
    return status, {
        part: [(each["name"], each["verdict"], each["note"]) for each in results]
        for part, results in read(output).items()
    }


def test_no_mishap_stops_the_rest_or_passes(tmp_path):
    expected = {
        "hangs": [("the part", "FAILED", "it ran out of time (--minutes)")],
        "crashes": [("before", "measured", "1"), ("the part", "FAILED", "its process ended with status -9")],
        "leaves": [("before", "holds", ""), ("the part", "FAILED", "its process ended with status 0")],
        "raises": [("first", "FAILED", "ValueError: no good"), ("second", "measured", "2 ms")],
        "says_nothing": [("the part", "FAILED", "it gave no result")],
        "measures_nan": [("it", "FAILED", "nan")],
        "lacks_a_library": [("the part", "skipped", "needs no_such_library")],
        "lacks_a_module_of_ours": [
            ("the part", "FAILED", "ModuleNotFoundError: No module named 'benchmarks.gone'")
        ],
    }
    parts = [mishap("hangs", 1), *(mishap(name, is_timed=False) for name in [*expected][1:])]
    assert run(tmp_path, *parts) == (FAILED, expected | {"holds": [("it", "holds", "")]})


def test_a_run_that_left_something_out_does_not_pass(tmp_path):
    assert run(tmp_path, mishap("lacks_a_library"))[0] == INCOMPLETE
    assert run(tmp_path, mishap("raises", data="absent"))[0] == INCOMPLETE
    assert run(tmp_path, mishap("lacks_a_library", is_optional=True))[0] == 0
    status, results = run(tmp_path, mishap("holds"), first=mishap("lacks_a_library"))
    assert (status, [*results]) == (INCOMPLETE, ["lacks_a_library"])


def test_a_group_ends_when_its_time_is_up(tmp_path):
    output, parts = tmp_path / "results.jsonl", [mishap("hangs"), mishap("holds")]
    runner = Runner(tmp_path, output, False, 0.2, 1)
    runner.run_group(parts)
    assert verdicts(read(output)) == {"hangs": {"FAILED"}, "holds": {"skipped"}}
