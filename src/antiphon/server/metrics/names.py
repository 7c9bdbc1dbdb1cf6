"""The names and labels that vLLM's and vLLM-Omni's dashboards read, and a few of our own."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 2.5, 5, 10, 20, 30, 60, 120, 300)
_RATIOS = (0.1, 0.25, 0.5, 0.75, 0.9, 1, 1.25, 1.5, 2, 5, 10)
_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
# Stages are numbered as in vLLM-Omni, whatever the model. A worker goes by the first that it holds.
_TEXT, _IMAGE, _AUDIO, _ANY = ({"stage": stage, "replica": None} for stage in ("0", "1", "2", None))
_OWN: dict[str, str] = {}

# A kind or a histogram's buckets; labels, with None for a value that varies; and names with their meanings
METRICS: list[tuple[Any, Mapping[str, str | None], dict[str, str]]] = [
    (Gauge, _ANY, {
        "vllm:num_requests_running": "Requests under way",
        "vllm:num_requests_waiting": "Requests that wait for a place in a batch",
        "vllm:kv_cache_usage_perc": "Share of cache pages that requests hold",
        "vllm_omni:stage_waiting_requests": "Sequences that wait for a stage",
        "antiphon:replica_up": "1 while this copy of a stage is serving",
    }),
    (Counter, _ANY, {
        "vllm:prefix_cache_queries": "Rows looked up in the prefix cache",
        "vllm:prefix_cache_hits": "Rows found in the prefix cache",
        "vllm:num_preemptions": "Times that a sequence gave up its pages",
        "antiphon:worker_restarts": "Times that a worker was started again",
    }),
    (Counter, _TEXT, {
        "vllm:prompt_tokens": "Prompt tokens",
        "vllm:generation_tokens": "Generated tokens",
    }),
    (Counter, _TEXT | {"finished_reason": None}, {"vllm:request_success": "Finished choices"}),
    (_SECONDS, _TEXT, {
        "vllm:time_to_first_token_seconds": "Time to the first token",
        "vllm:inter_token_latency_seconds": "Time between tokens",
        "vllm:request_time_per_output_token_seconds": "A choice's mean time between tokens",
        "vllm:e2e_request_latency_seconds": "Time for a whole request",
        "vllm:request_queue_time_seconds": "Time before a first place in a batch",
        "vllm:request_prefill_time_seconds": "Time from that place to the first token",
        "vllm:request_decode_time_seconds": "Time from the first token to the last",
    }),
    (_COUNTS, _TEXT, {
        "vllm:request_prompt_tokens": "Tokens in a prompt",
        "vllm:request_generation_tokens": "Tokens in a choice",
    }),
    (Gauge, _OWN, {
        "vllm_omni:num_requests_running": "Requests under way",
        "vllm_omni:num_requests_waiting": "Requests that wait for a place in a batch",
        "antiphon:open_streams": "Streams between stages that have not ended",
        "antiphon:conversations": "Live conversations that are open",
    }),
    (Counter, _OWN, {
        "vllm_omni:prompt_tokens": "Prompt tokens",
        "vllm_omni:generation_tokens": "Generated tokens of text",
        "vllm_omni:image_count": "Pictures drawn",
        "antiphon:speech_stopped": "Speech that ran on past its text and was stopped",
        "antiphon:requests_refused": "Requests turned away under overload",
        "antiphon:answers_ahead": "Answers that were begun in a pause, before the turn had ended",
        "antiphon:answers_ahead_used": "Those of them that became a response",
    }),
    (Counter, {"finished_reason": None}, {"vllm_omni:requests_success": "Requests that ended with no error"}),
    (Counter, {"reason": None}, {"vllm_omni:requests_failed": "Requests that the model refused or failed"}),
    (_SECONDS, _OWN, {
        "vllm_omni:e2e_request_latency_s": "Time for a whole request",
        "vllm_omni:request_queue_wait_s": "Time before a first place in a batch",
    }),
    (_SECONDS, _ANY | {"stage_type": None}, {"vllm_omni:stage_gen_time_s": "Time to a stage's end"}),
    (_SECONDS, _AUDIO, {
        "vllm_omni:audio_ttfp_s": "Time to the first audio",
        "vllm_omni:audio_duration_s": "Length of a choice's audio",
        "vllm_omni:audio_underrun_s": "The most that audio fell behind a player that began at once",
    }),
    (_RATIOS, _AUDIO, {"vllm_omni:audio_rtf": "Time to the last audio, over the audio's length"}),
    (Counter, _AUDIO, {"vllm_omni:audio_frames": "Samples of audio, at the model's rate"}),
    (Counter, _AUDIO | {"threshold_ms": "100"}, {"vllm_omni:audio_continuity_ok": "Audio with no gap"}),
    (_SECONDS, _IMAGE, {
        "vllm_omni:image_ttfp_s": "Time to a finished picture",
        "vllm_omni:denoise_step_latency_s": "Time between a picture's steps",
    }),
]  # fmt: skip
