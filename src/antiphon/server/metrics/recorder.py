"""Prometheus metrics, measured on each request's events and read from the workers."""

import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

from antiphon.executor.client import SOURCE, WorkerReport
from antiphon.protocol.config import Placement
from antiphon.protocol.duplex import Reaction
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import AudioDelta, Drawn, Event, Finished, Progress, Started, TextDelta
from antiphon.protocol.parts import OUTPUT_RATE
from antiphon.server.metrics.names import METRICS

_AUDIBLE_GAP = 0.1  # Seconds, as in the label threshold_ms
_LABELLED_STAGES = 3  # vLLM-Omni's dashboards expect so many, of any model.


@dataclass
class _Timings:
    """Times are in seconds since the request began."""

    tokens: int = 0
    first_token: float = 0.0
    last_token: float = 0.0
    first_audio: float = 0.0
    last_audio: float = 0.0
    audio_seconds: float = 0.0
    underrun: float = 0.0
    last_step: float = 0.0
    speaker: Placement | None = None


class Metrics:
    def __init__(self, model_name: str, placements: Sequence[Placement]) -> None:
        self._placements = placements
        self._stages = range(max([_LABELLED_STAGES, *(each.stages[-1] + 1 for each in placements)]))
        self._queues: defaultdict[Placement, int] = defaultdict(int)  # They show as empty while it is away.
        self._registry = CollectorRegistry()
        self._families: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._totals: defaultdict[tuple[str, ...], float] = defaultdict(float)
        self._adders = cache(self._find_adders)  # Finding a series costs more than adding to it.
        for kind, labels, meanings in METRICS:
            labels = {"model_name": model_name, **labels}
            make: Any = partial(Histogram, buckets=kind) if isinstance(kind, tuple) else kind
            for name, meaning in meanings.items():
                family = make(name, meaning, list(labels), registry=self._registry)
                self._families[name] = family, labels
                for placement in self._holders(int(stage)) if (stage := labels.get("stage")) else [None]:
                    if None not in (known := self._placed(labels, placement)).values():
                        family.labels(**known)  # A rate needs the series to begin at 0.

    def _holders(self, stage: int) -> list[Placement]:
        return [each for each in self._placements if each.holds(stage)]

    def _labels(self, stage: int, placement: Placement) -> dict[str, str]:
        holders = self._holders(stage)
        return {
            "stage": str(stage),
            "replica": str(holders.index(placement) if placement in holders else placement.replica),
        }

    def _placed(self, labels: dict[str, Any], placement: Placement | None) -> dict[str, Any]:
        if labels.get("stage") and not labels["replica"]:
            return labels | self._labels(int(labels["stage"]), placement or Placement())
        return labels

    def _add(
        self, names: str, value: float = 1, placement: Placement | None = None, /, **labels: str
    ) -> None:
        """By default, for the replica that made the latest event."""
        for add in self._adders(names, placement or SOURCE.get(), **labels):
            add(value)

    def _find_adders(
        self, names: str, placement: Placement | None, /, **labels: str
    ) -> list[Callable[[float], None]]:
        families = map(self._families.__getitem__, names.split())
        series = (family.labels(**self._placed(fixed | labels, placement)) for family, fixed in families)
        return [each.observe if isinstance(each, Histogram) else each.inc for each in series]

    async def watch(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        began, reason, choices = time.monotonic(), "stop", defaultdict[int, _Timings](_Timings)
        try:
            async with aclosing(events):
                async for event in events:
                    if isinstance(event, Started):
                        self._count_prompt(len(event.prompt_token_ids))
                    elif isinstance(event, Finished):
                        reason = event.reason
                        self._finish(event, choices[event.choice])
                    elif isinstance(event, TextDelta | AudioDelta | Progress | Drawn):
                        self._count(event, choices[event.choice], time.monotonic() - began)
                    yield event
        except Exception as error:
            reason = "refused" if isinstance(error, InvalidRequest) else "stage_error"
            self._add("vllm_omni:requests_failed", reason=reason)
            raise
        except BaseException:
            self._add("vllm_omni:requests_success", finished_reason="abort")  # Where vLLM-Omni counts it
            raise
        self._add("vllm_omni:requests_success", finished_reason=reason)
        self._add(
            "vllm:e2e_request_latency_seconds vllm_omni:e2e_request_latency_s", time.monotonic() - began
        )

    def count_unit(self, reaction: Reaction | None, seconds: float) -> None:
        """Each unit of a duplex conversation counts as a request. None is one that failed."""
        if not reaction:
            return self._add("vllm_omni:requests_failed", reason="stage_error")
        self._add("vllm:request_success vllm_omni:requests_success", finished_reason="stop")
        self._add("vllm:e2e_request_latency_seconds vllm_omni:e2e_request_latency_s", seconds)
        self._add("vllm:prompt_tokens vllm_omni:prompt_tokens", reaction.input_tokens)
        self._add("vllm:generation_tokens vllm_omni:generation_tokens", len(reaction.token_ids))
        if count := len(reaction.samples):
            self._add("vllm_omni:audio_frames", count)
            self._add("vllm_omni:audio_rtf", seconds * OUTPUT_RATE / count)

    def count_ahead(self, is_used: bool) -> None:
        self._add("antiphon:answers_ahead_used" if is_used else "antiphon:answers_ahead")

    def _count_prompt(self, tokens: int) -> None:
        if tokens:
            self._add("vllm:prompt_tokens vllm_omni:prompt_tokens vllm:request_prompt_tokens", tokens)

    def _count(self, event: Event, choice: _Timings, now: float) -> None:
        match event:
            case TextDelta():
                self._add("vllm:generation_tokens vllm_omni:generation_tokens")
                if choice.tokens:
                    self._add("vllm:inter_token_latency_seconds", now - choice.last_token)
                else:
                    self._add("vllm:time_to_first_token_seconds", now)
                    choice.first_token = now
                choice.tokens += 1
                choice.last_token = now
            case AudioDelta():
                if not choice.first_audio:
                    self._add("vllm_omni:audio_ttfp_s", now)
                    choice.speaker = SOURCE.get()
                choice.first_audio, choice.last_audio = choice.first_audio or now, now
                choice.underrun = max(choice.underrun, now - choice.first_audio - choice.audio_seconds)
                choice.audio_seconds += len(event.samples) / event.rate
                self._add("vllm_omni:audio_frames", len(event.samples))
            case Progress():
                if choice.last_step:
                    self._add("vllm_omni:denoise_step_latency_s", now - choice.last_step)
                choice.last_step = now
            case Drawn(is_preview=False):
                self._add("vllm_omni:image_count")
                self._add("vllm_omni:image_ttfp_s", now)
                self._add(
                    "vllm_omni:stage_gen_time_s", now - choice.last_token, stage="1", stage_type="diffusion"
                )

    def _finish(self, event: Finished, choice: _Timings) -> None:
        self._count_prompt(event.unseen_prompt_tokens)
        self._add("vllm:generation_tokens vllm_omni:generation_tokens", max(0, event.unseen_tokens))
        choice.tokens += event.unseen_tokens
        self._add("vllm:request_success", finished_reason=event.reason)
        self._add("antiphon:speech_stopped", event.speech_was_stopped)
        self._add("vllm:request_queue_time_seconds vllm_omni:request_queue_wait_s", event.queued_seconds)
        if choice.tokens:
            decoding = choice.last_token - choice.first_token
            self._add("vllm:request_generation_tokens", choice.tokens)
            self._add("vllm:request_prefill_time_seconds", max(0, choice.first_token - event.queued_seconds))
            self._add("vllm:request_decode_time_seconds", decoding)
            self._add("vllm:request_time_per_output_token_seconds", decoding / max(1, choice.tokens - 1))
            self._add("vllm_omni:stage_gen_time_s", choice.last_token, stage="0", stage_type="llm")
        if choice.audio_seconds:
            self._add("vllm_omni:audio_duration_s", choice.audio_seconds, choice.speaker)
            self._add("vllm_omni:audio_rtf", choice.last_audio / choice.audio_seconds, choice.speaker)
            self._add("vllm_omni:audio_underrun_s", choice.underrun, choice.speaker)
            self._add("vllm_omni:audio_continuity_ok", choice.underrun < _AUDIBLE_GAP, choice.speaker)
            self._add(
                "vllm_omni:stage_gen_time_s", choice.last_audio, choice.speaker, stage="2", stage_type="llm"
            )

    def _set(self, names: str, value: float, **labels: str) -> None:
        """For a level, or for a total that is kept elsewhere."""
        for name in names.split():
            family, fixed = self._families[name]
            if isinstance(family, Gauge):
                family.labels(**fixed | labels).set(value)
            else:
                key = name, *labels.values()
                self._add(name, max(0, value - self._totals[key]), **labels)
                self._totals[key] = value

    def _report(self, report: WorkerReport) -> None:
        placement, load = report.placement, report.load
        labels = self._labels(placement.stages[0], placement)
        self._set("vllm:num_requests_running", load.requests - load.waiting, **labels)
        self._set("vllm:num_requests_waiting", load.waiting, **labels)
        self._set("vllm:kv_cache_usage_perc", load.pages_held / max(load.pages, 1), **labels)
        queues = self._queues[placement] = max(self._queues[placement], len(load.waiting_by_stage))
        for stage, waiting in enumerate(
            (*load.waiting_by_stage, *[0] * queues)[:queues], placement.stages[0]
        ):
            self._set("vllm_omni:stage_waiting_requests", waiting, **self._labels(stage, placement))
        for stage in filter(placement.holds, self._stages):
            self._set("antiphon:replica_up", report.is_up, **self._labels(stage, placement))
        for name, total in (
            ("vllm:prefix_cache_queries", load.prefix_queries),
            ("vllm:prefix_cache_hits", load.prefix_hits),
            ("vllm:num_preemptions", load.preemptions),
        ):
            if report.restarts != self._totals["antiphon:worker_restarts", *labels.values()]:
                self._totals[name, *labels.values()] = 0  # Each worker counts from 0.
            self._set(name, total, **labels)
        self._set("antiphon:worker_restarts", report.restarts, **labels)

    def render(self, reports: Sequence[WorkerReport], conversations: int, refusals: int) -> bytes:
        for report in reports:
            self._report(report)
        fronts = [report.load for report in reports if 0 in report.placement.stages]
        self._set("vllm_omni:num_requests_running", sum(load.requests - load.waiting for load in fronts))
        self._set("vllm_omni:num_requests_waiting", sum(load.waiting for load in fronts))
        self._set("antiphon:open_streams", sum(report.load.open_streams for report in reports))
        self._set("antiphon:conversations", conversations)
        self._set("antiphon:requests_refused", refusals)
        return generate_latest(self._registry)
