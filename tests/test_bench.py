import asyncio
import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from antiphon.bench.load import Traffic, apply, arrivals
from antiphon.bench.metrics import measure, summarise
from antiphon.bench.questions import Questions
from antiphon.bench.workloads import TimedReply
from antiphon.cli.main import main
from tests.server.served import start, token
from tests.test_check import chunk, encoded, mock_server

BRIEF = ("--num-warmups", 0, "--random-input-len", 2, "--random-output-len", 3, "--seed", 0)


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs `antiphon bench`, and returns what it exits with, prints and saves."""

    def run(url, *flags):
        monkeypatch.setattr(sys, "argv", ["antiphon", "bench", "--base-url", url, *map(str, BRIEF + flags)])
        monkeypatch.chdir(tmp_path)
        code = 0
        try:
            main()
        except SystemExit as stop:
            code = stop.code
        saved = [run for path in tmp_path.glob("*/*/results.json") for run in json.loads(path.read_text())]
        return code, "".join(capsys.readouterr()), saved

    return run


def test_a_sweep_is_printed_saved_and_plotted(bench, tiny, tmp_path):
    letters = json.dumps({"logit_bias": {token("a"): 100}})  # Random bytes might show no text at all.
    code, output, runs = bench(
        f"{tiny.url}/v1",
        "--max-concurrency",
        1,
        3,
        "--num-prompts",
        4,
        "--ignore-eos",
        "--extra-body",
        letters,
    )
    assert code == 0 and "3 at once: 4 completed, 0 failed" in output and "ttft_ms" in output
    assert [(run["max_concurrency"], run["total_output_tokens"]) for run in runs] == [(1, 12), (3, 12)]
    assert all(0 < run["median_ttft_ms"] <= run["p99_ttft_ms"] <= run["p99_e2el_ms"] for run in runs)
    [plot] = map(ElementTree.parse, tmp_path.glob("*/*/latency.svg"))
    assert {"Time to first token, ms", "1 at once", "3 at once"} <= {*plot.getroot().itertext()}
    assert {len(line.get("points").split()) for line in plot.iterfind(".//{*}polyline")} == {2}


@pytest.mark.parametrize(
    ("workload", "is_spoken", "metrics"),
    [
        ("audio", False, {"ttft_ms", "audio_ttfp_ms", "audio_rtf", "audio_underrun_s"}),
        ("vision", False, {"ttft_ms"}),
        ("speech", False, {"audio_ttfp_ms", "audio_duration_s"}),
        ("transcription", True, {"e2el_ms"}),
        ("realtime", True, {"ttft_ms", "audio_ttfp_ms"}),
    ],
)
def test_each_workload_runs_on_the_default_model(bench, cascade, tmp_path, workload, is_spoken, metrics):
    if is_spoken:
        (tmp_path / "question.wav").write_bytes(cascade.say("Who are you?"))
    flags = ("--audio", "question.wav") * is_spoken
    code, output, [run] = bench(f"{cascade.url}/v1", "--workload", workload, "--num-prompts", 1, *flags)
    assert (code, run["completed"]) == (0, 1), output
    assert all(run[f"mean_{name}"] >= 0 for name in metrics)


@pytest.mark.slow
def test_realtime_turns_are_in_ga_where_the_duplex_protocol_is_the_default(bench, tiny_llama, tmp_path):
    """That protocol would keep each one's place after its socket has closed."""
    (deploy := tmp_path / "deploy.yaml").write_text("session_mode: duplex")
    with start(tmp_path, tiny_llama, "--deploy-config", deploy, "--max-conversations", "2") as served:
        code, output, [run] = bench(f"{served.url}/v1", "--workload", "realtime", "--num-prompts", 4)
    assert (code, run["completed"]) == (0, 4), output


def test_pictures_are_counted(bench, painter):
    steps = json.dumps({"num_inference_steps": 2})
    flags = "--workload", "image", "--image-size", "64x32", "--extra-body", steps, "--num-prompts", 2
    code, output, [run] = bench(f"{painter.url}/v1", *flags)
    assert (code, run["total_images"], run["average_pixels_per_image"]) == (0, 2, 64 * 32), output


def test_figures_follow_their_definitions():
    reply, second = TimedReply(sent=10.0, ended=14.0), encoded(bytes(48_000))
    reply.add(chunk({"role": "assistant", "content": ""}), 10.1)
    for arrival in (10.5, 10.6, 10.9):
        reply.add(
            chunk({"content": "a"}, "text") | {"usage": {"prompt_tokens": 7, "completion_tokens": 5}}, arrival
        )
    for arrival in (11.0, 12.25):
        reply.add(chunk({"content": second}, "audio") | {"usage": {"completion_tokens": 900}}, arrival)
    result = summarise([measure(reply), measure(TimedReply(error="HTTP 429"))], 5.0, [99.5])
    assert result.pop("errors") == {"HTTP 429": 1}
    expected = {
        "completed": 1, "failed": 1, "request_throughput": 0.2, "output_throughput": 1,
        "total_input_tokens": 7, "mean_ttft_ms": 500, "mean_tpot_ms": 100, "median_itl_ms": 200,
        "p99.5_itl_ms": 299, "mean_e2el_ms": 4000, "mean_audio_ttfp_ms": 1000, "median_audio_rtf": 1.125,
        "mean_audio_underrun_s": 0.25, "audio_continuity_ok_rate": 0, "audio_throughput": 0.4,
    }  # fmt: skip
    assert {name: result[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("arrivals", [[1.0], [1.0, 1.1]])
def test_tokens_that_show_no_text_take_time_too(arrivals):
    reply = TimedReply(text_arrivals=arrivals, output_tokens=4, ended=1.3)
    assert measure(reply).values["tpot_ms"] == pytest.approx([100])


def test_tokens_that_come_together_share_their_gap():
    reply = TimedReply()
    for arrival, tokens in ((1.0, 1), (1.3, 4), (1.5, 5)):
        reply.add(chunk({"content": "a"}) | {"usage": {"completion_tokens": tokens}}, arrival)
    assert measure(reply).values["itl_ms"] == pytest.approx([100, 100, 100, 200])


@pytest.mark.parametrize(("load", "peak"), [(Traffic(3, None), 3), (Traffic(None, float("inf")), 10)])
def test_the_concurrency_is_reached_and_never_passed(load, peak):
    running = []

    async def request():
        running.append(None)
        seen = len(running)
        for _ in range(50):
            await asyncio.sleep(0)
        running.pop()
        return seen

    seen, _ = asyncio.run(apply(load, 10, 0, request))
    assert (len(seen), max(seen)) == (10, peak)


def test_arrivals_are_random_at_the_rate():
    gaps = np.diff(arrivals(2000, 4.0, seed=0))
    assert (gaps.mean(), gaps.std()) == (pytest.approx(0.25, rel=0.01), pytest.approx(0.25, rel=0.1))


def test_no_question_is_asked_twice():
    questions = Questions(12, np.zeros(160, np.float32), seed=0)
    first, second = questions.make(), questions.make()
    assert first.text != second.text and first.wav() != second.wav()
    assert first.picture_url((32, 32)) != second.picture_url((32, 32))


def test_failures_are_counted_and_explained(bench):
    with mock_server([], picture_status=429) as (url, requests):
        code, output, [run] = bench(url, "--num-prompts", 3, "--request-rate", "inf", "--api-key", "k")
        assert (code, run["completed"], requests[0]["key"]) == (
            "antiphon: 3 of 3 requests failed.",
            0,
            "Bearer k",
        )
        assert r"3 failed: HTTP 429: No pictures\x1b[2J" in output and "\x1b" not in output
        assert (
            "The first request failed: the socket failed"
            in bench(url, "--workload", "realtime", "--num-warmups", 1)[0]
        )
        assert "needs a recording" in bench(url, "--workload", "transcription")[0]
        assert "not above 0" in bench(url, "--request-rate", "nan")[1]
