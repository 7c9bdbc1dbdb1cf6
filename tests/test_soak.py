"""The soak's one-minute form, on the model with the most stages."""

import asyncio

import pytest

from benchmarks.load.soak.asking import Answer
from benchmarks.load.soak.models import SMALL
from benchmarks.load.soak.run import Plan, Soak
from tests.server.served import start


@pytest.mark.slow
def test_a_minute_of_mixed_requests_and_faults(shared, tmp_path):
    plan = Plan(requests=300, kills=1, variants=2, patience=120)
    with start(tmp_path, shared / "models/qwen3-omni/tiny", *SMALL.split()) as served:
        outcome = asyncio.run(Soak(served.url, served.process, shared / "media", plan).run())
        assert outcome.problems == [] and "Traceback" not in served.new_output()
    assert outcome.counts["requests"] == 300 and outcome.counts["compared"] > 150
    assert all(
        outcome.counts[each] for each in ("hang-up", "slow reader", "bad input", "random events", "kills")
    )


def test_answers_may_differ_by_rounding_alone():
    solo = Answer({0: "a"}, sound=b"\0\0\1\0", pixels=b"\xff")
    assert solo == Answer({0: "a"}, b"\xff\xff\2\0", b"\xfe")
    for other in ({"texts": {0: "b"}}, {"sound": b"\0\0"}, {"sound": b"\0\0\0\1"}, {"pixels": b"\0"}):
        assert solo != Answer(**vars(solo) | other)
