import json
from itertools import pairwise

import psutil
import pytest

from antiphon.engine import trace
from antiphon.protocol.errors import LoadError
from tests.models.served import Served, chat


def test_a_trace_shows_each_step_and_is_valid_without_being_closed(tiny_llama, tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("An older file")
    with Served(tiny_llama, trace=str(path)) as served:
        replies = served.all([chat(text, max_tokens=4, ignore_eos=True) for text in ("Hello", "Good day")])
        events = json.loads(path.read_text())
    [track] = [event for event in events if event["name"] == "thread_name"]
    steps = [event for event in events if event["ph"] == "X"]
    assert track["args"]["name"] == "language model"
    assert {(step["name"], step["tid"]) for step in steps} == {
        ("prefill", track["tid"]),
        ("decode", track["tid"]),
    }
    assert sum(step["args"]["rows"] for step in steps) == sum(len(reply.prompt) + 3 for reply in replies)
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(steps))


def test_a_step_that_checks_guesses_is_still_decoding(tiny_llama, tmp_path):
    path = tmp_path / "trace.json"
    with Served(tiny_llama, trace=str(path)) as served:
        served.model.llm._guesses = True
        served.one(chat("aaaaaa", max_tokens=12, logit_bias={67: 100.0}))
    first, *later = (event for event in json.loads(path.read_text()) if event["ph"] == "X")
    assert (first["name"], {step["name"] for step in later}) == ("prefill", {"decode"})
    assert max(step["args"]["rows"] for step in later) > 1


def test_a_restarted_worker_carries_on_until_the_file_is_full(tmp_path, monkeypatch):
    path = tmp_path / "trace.json"
    monkeypatch.setattr(trace, "MAX_BYTES", 2000)
    trace.Trace(str(path)).request(0, "before", 0.0)
    again = trace.Trace(str(path))
    for moment in range(100):
        again.step("track", "after", moment, moment + 1)
    assert {"before", "after"} <= {event["name"] for event in json.loads(path.read_text())}
    assert path.stat().st_size <= 2000


def test_a_trace_leaves_no_file_open(tmp_path):
    traced = trace.Trace(str(tmp_path / "trace.json"))
    traced.step("track", "step", 0, 1)
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


def test_a_trace_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(LoadError, match="cannot be written"):
        trace.Trace(str(tmp_path / "missing/trace.json"))
