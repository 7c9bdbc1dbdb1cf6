"""Settings that change nothing about a right answer are accepted."""

import pytest

from tests.realtime.line import Line, said
from tests.realtime.test_events import GREEDY, over_http


@pytest.mark.parametrize(
    "hint",
    [
        {"reasoning": {"effort": "high"}},
        {"tracing": {"workflow_name": "Voice"}},
        {"service_tier": "priority", "verbosity": "low", "prompt_cache_retention": "24h"},
        {"audio": {"input": {"noise_reduction": {"type": "near_field"}}}},
        {"audio": {"input": {"transcription": {"model": "gpt-transcribe", "delay": "low"}}}},
        {"audio": {"input": {"transcription": {"languages": ["en", "fr"]}}}},
        {"audio": {"input": {"transcription": {"languages": ["en", "auto"]}}}},
    ],
)
def test_a_hint_is_accepted_and_changes_no_answer(tiny, hint):
    with Line(tiny) as line:
        line.update(GREEDY, hint)
        line.add("One")
        assert said(line.respond(**hint)) == over_http(tiny, ("user", "One"))
