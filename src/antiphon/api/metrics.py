"""Prometheus metrics, under the names that vLLM's and vLLM-Omni's dashboards read."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from antiphon.types.config import Load
from antiphon.types.errors import AntiphonError
from antiphon.types.events import AudioDelta, Event, Finished, Started, TextDelta

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._registry = registry = CollectorRegistry()
        self._name = model_name

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, ["model_name"], registry=registry).labels(model_name)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, ["model_name"], registry=registry).labels(model_name)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model_name"], registry=registry, buckets=_SECONDS).labels(
                model_name
            )

        self._running = gauge("vllm:num_requests_running", "Requests under way")
        self._waiting = gauge("vllm:num_requests_waiting", "Requests that wait for a place in a batch")
        self._cache_usage = gauge("vllm:kv_cache_usage_perc", "Share of cache pages that requests hold")
        self._streams = gauge("antiphon:open_streams", "Streams between stages that have not ended")
        self._conversations = gauge("antiphon:conversations", "Live conversations that are open")
        self._totals = {
            "prefix_queries": counter("vllm:prefix_cache_queries", "Rows looked up in the prefix cache"),
            "prefix_hits": counter("vllm:prefix_cache_hits", "Rows found in the prefix cache"),
            "preemptions": counter("vllm:num_preemptions", "Times that a sequence gave up its pages"),
        }
        self._counted = dict.fromkeys(self._totals, 0)
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens")
        self._generated_tokens = counter("vllm:generation_tokens", "Generated tokens")
        self._failures = counter("vllm_omni:requests_failed", "Requests that the model refused or failed")
        self._stopped_speech = counter(
            "antiphon:speech_stopped", "Speech that ran on past its text and was stopped"
        )
        self._successes = Counter(
            "vllm:request_success", "Finished choices", ["model_name", "finished_reason"], registry=registry
        )
        self._first_token = seconds("vllm:time_to_first_token_seconds", "Time to the first token")
        self._between_tokens = seconds("vllm:inter_token_latency_seconds", "Time between tokens")
        self._whole = seconds("vllm:e2e_request_latency_seconds", "Time for a whole request")
        self._first_audio = seconds("vllm_omni:audio_ttfp_s", "Time to the first audio")

    async def watch(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        began, has_spoken = time.monotonic(), False
        last_token: dict[int, float] = {}
        try:
            async with aclosing(events):
                async for event in events:
                    now = time.monotonic()
                    match event:
                        case Started():
                            self._prompt_tokens.inc(len(event.prompt_token_ids))
                        case TextDelta(choice):
                            self._generated_tokens.inc()
                            histogram = self._between_tokens if choice in last_token else self._first_token
                            histogram.observe(now - last_token.get(choice, began))
                            last_token[choice] = now
                        case AudioDelta() if not has_spoken:
                            has_spoken = True
                            self._first_audio.observe(now - began)
                        case Finished():
                            self._successes.labels(self._name, event.reason).inc()
                            self._stopped_speech.inc(event.speech_was_stopped)
                    yield event
        except AntiphonError:
            self._failures.inc()
            raise
        self._whole.observe(time.monotonic() - began)

    def render(self, load: Load, conversations: int) -> bytes:
        self._conversations.set(conversations)
        self._running.set(load.requests - load.waiting)
        self._waiting.set(load.waiting)
        self._cache_usage.set(load.pages_held / max(load.pages, 1))
        self._streams.set(load.open_streams)
        for name, counter in self._totals.items():
            growth = max(0, getattr(load, name) - self._counted[name])
            counter.inc(growth)
            self._counted[name] += growth
        return generate_latest(self._registry)
