"""Where there is a ../shared, the servers take its Qwen3, and only this test builds ours."""

import json

import pytest

from antiphon.protocol.requests import CompletionRequest
from antiphon.protocol.sampling import SamplingParams
from tests.models.served import Served


@pytest.mark.slow
def test_the_trained_qwen3_gives_the_tokens_of_transformers(built):
    folder = built("qwen3-think")
    cases = json.loads((folder.parent / "golden/cases.json").read_bytes())
    with Served(folder) as served:
        replies = served.all(
            CompletionRequest(
                prompt=tuple(case["prompt_token_ids"]),
                sampling=SamplingParams(temperature=0, max_tokens=len(case["output_token_ids"])),
            )
            for case in cases
        )
    assert [reply.tokens for reply in replies] == [case["output_token_ids"] for case in cases]
