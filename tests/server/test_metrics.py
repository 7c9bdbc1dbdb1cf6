"""The metrics' names and values, from events on a clock of the test's own."""

import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from antiphon.executor.client import SOURCE, WorkerReport
from antiphon.protocol.config import Load, Placement
from antiphon.protocol.errors import Unavailable
from antiphon.protocol.events import AudioDelta, Drawn, Finished, Progress, Started, TextDelta
from antiphon.server.metrics import recorder as module

DOCS = Path(__file__).parents[2] / "docs"
WORD, SECOND = TextDelta(0, 1, "a", ()), AudioDelta(0, np.zeros(24_000, np.float32), 24_000)
SPOKEN = {
    0: Started((1, 2, 3)),
    1: WORD,
    2: WORD,
    3: SECOND,
    4.5: SECOND,
    5: Finished(0, "length", queued_seconds=0.25),
}
DRAWN = {0: Started(), 1: Progress(0, 1, 2), 3: Progress(0, 2, 2), 4: Drawn(0, None), 5: Finished(0, "stop")}


def report(placement=Placement(), preemptions=0, restarts=0):  # noqa: B008
    if preemptions is None:
        return WorkerReport(placement, Load(0, 0, 0, 0, 0, 0, 0, 0), False, restarts)
    queues = (0, 1) if 0 in placement.stages else (2,)
    return WorkerReport(placement, Load(3, 1, 0, 1, 4, 0, 0, preemptions, queues), True, restarts)


class Rig:
    def __init__(self, monkeypatch, placements=(Placement(),)):  # noqa: B008
        self.now, self.metrics = 0, module.Metrics("m", placements)
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))

    def play(self, timeline, hang_up=False, source=lambda event: Placement()):
        async def events():
            for now, event in timeline.items():
                self.now = now
                if isinstance(event, Exception):
                    raise event
                SOURCE.set(source(event))
                yield event

        async def read():
            async for _ in (watched := self.metrics.watch(events())):
                if hang_up:
                    await watched.aclose()

        self.now = 0
        asyncio.run(read())

    def scrape(self, *reports):
        text = self.metrics.render(reports or [report()], conversations=0, refusals=0)
        return [
            sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples
        ]


def value(samples, name, **labels):
    (found,) = (each for each in samples if each.name == name and each.labels.items() >= labels.items())
    return found.value


@pytest.fixture
def rig(monkeypatch):
    rig = Rig(monkeypatch)
    rig.play(SPOKEN)
    rig.play(DRAWN)
    rig.play(SPOKEN, hang_up=True)
    with pytest.raises(Unavailable):
        rig.play({0: Unavailable("Lost")})
    return rig


def test_what_is_measured(rig):
    samples = rig.scrape()
    expected = {
        "vllm_omni:num_requests_running": 2,
        "vllm_omni:prompt_tokens_total": 6,
        "vllm_omni:generation_tokens_total": 2,
        "vllm_omni:e2e_request_latency_s_sum": 10,
        "vllm_omni:request_queue_wait_s_sum": 0.25,
        "vllm_omni:audio_ttfp_s_sum": 3,
        "vllm_omni:audio_duration_s_sum": 2,
        "vllm_omni:audio_frames_total": 48_000,
        "vllm_omni:audio_rtf_sum": 2.25,
        "vllm_omni:audio_underrun_s_sum": 0.5,
        "vllm_omni:audio_continuity_ok_total": 0,
        "vllm_omni:image_count_total": 1,
        "vllm_omni:denoise_step_latency_s_sum": 2,
        "vllm:request_prefill_time_seconds_sum": 0.75,
        "vllm:request_decode_time_seconds_sum": 1,
        "vllm:kv_cache_usage_perc": 0.25,
    }
    assert {name: value(samples, name, model_name="m") for name in expected} == expected
    for reason in "length", "stop", "abort":
        assert value(samples, "vllm_omni:requests_success_total", finished_reason=reason) == 1
    assert value(samples, "vllm_omni:requests_failed_total", reason="stage_error") == 1
    assert [value(samples, "vllm_omni:stage_gen_time_s_sum", stage=stage) for stage in "012"] == [2, 4, 4.5]
    assert value(samples, "vllm_omni:stage_waiting_requests", stage="1") == 1


def test_totals_outlive_a_worker(rig):
    lives = (5, 0), (7, 0), (None, 0), (None, 1), (1, 1), (4, 2)  # No scrape saw the second loss.
    scrapes = [rig.scrape(report(Placement(), *life)) for life in lives]
    assert [value(each, "vllm:num_preemptions_total") for each in scrapes] == [5, 7, 7, 7, 8, 12]
    assert [value(each, "antiphon:replica_up", stage="2") for each in scrapes] == [1, 1, 0, 0, 1, 1]
    assert value(scrapes[2], "vllm_omni:stage_waiting_requests", stage="1") == 0


def test_each_replica_has_series_of_its_own(monkeypatch):
    thinkers = [Placement((0,), replica=replica, is_last=False) for replica in range(2)]
    talkers = [Placement((1, 2), replica=replica) for replica in range(2)]
    rig = Rig(monkeypatch, thinkers + talkers)
    rig.play(SPOKEN, source=lambda event: talkers[1] if isinstance(event, AudioDelta) else thinkers[0])
    samples = rig.scrape(*map(report, thinkers), report(talkers[0], None, 1), report(talkers[1], 6))

    def by_replica(name, stage):
        return [value(samples, name, stage=stage, replica=replica) for replica in "01"]

    assert by_replica("vllm:generation_tokens_total", "0") == [2, 0]
    assert by_replica("vllm_omni:audio_duration_s_sum", "2") == [0, 2]
    assert by_replica("vllm:num_preemptions_total", "1") == [0, 6]
    assert by_replica("antiphon:worker_restarts_total", "1") == [1, 0]
    assert by_replica("antiphon:replica_up", "2") == [0, 1]
    assert value(samples, "vllm_omni:num_requests_running") == 4


def test_the_dashboard_queries_only_what_exists(rig):
    samples, dashboard = rig.scrape(), json.loads((DOCS / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries.append(dashboard["templating"]["list"][1]["query"])
    for query in queries:
        names, labels = (
            re.findall(r"\w+:\w+", query),
            {"model_name", *re.findall(r"(\w+)(?=[\w, ]*\) \()", query)},
        )
        assert names, query
        for name in names:
            assert any(each.name == name and labels <= each.labels.keys() for each in samples), query
    assert len(queries) > 20
