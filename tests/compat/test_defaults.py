"""What a configuration fills into a request."""

import pickle
from argparse import Namespace
from dataclasses import replace

import pytest

from antiphon.cli.flags import values_for
from antiphon.compat.deploy.resolve import resolve
from antiphon.executor.defaults import with_configured
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import LimitExceeded
from antiphon.protocol.info import ModelInfo, Sight
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from tests.compat.test_flags import FILES
from tests.models.served import FLOAT32, Served, chat

INFO = ModelInfo("m", 100, False, None, ("voice",))


def configured(flags):
    return EngineConfig(**values_for(EngineConfig, Namespace(**resolve(flags))))


def filled(flags, **fields):
    return with_configured(ChatRequest(messages=(), **fields), configured(flags), INFO)


def test_nothing_configured_changes_nothing():
    assert filled({}, is_streamed=True) == ChatRequest(messages=(), is_streamed=True)


def test_a_request_outranks_each_stages_defaults():
    flags = {"deploy_config": FILES / "speaking.yaml", "override_generation_config": {"presence_penalty": 1}}
    request = filled(flags, voice="voice", sampling=SamplingParams(top_k=1))
    assert request.sampling == SamplingParams(temperature=0.3, top_k=1, presence_penalty=1)
    assert request.later_stages == (SamplingParams(temperature=0.3, top_k=7, min_tokens=20, max_tokens=700),)
    asked = {"sampling": SamplingParams(presence_penalty=0), "later_stages": (SamplingParams(max_tokens=5),)}
    request = filled(flags, voice="voice", **asked)
    assert (request.sampling.presence_penalty, request.later_stages[0].min_tokens) == (0, 5)
    request = filled(flags | {"default_sampling_params": {"1": {"max_tokens": 4}}}, voice="voice")
    assert request.later_stages[0].min_tokens == 4


def test_a_copy_of_sampling_leaves_open_what_the_original_did():
    defaults = {"presence_penalty": 1, "frequency_penalty": 1}
    for copy in (lambda each: replace(each, seed=1), lambda each: pickle.loads(pickle.dumps(each))):
        settled = copy(SamplingParams(presence_penalty=0)).with_defaults(defaults)
        assert (settled.presence_penalty, settled.frequency_penalty) == (0, 1)
    assert SamplingParams().with_defaults({"min_tokens": 0}).with_defaults({"min_tokens": 5}).min_tokens == 0


def test_defaults_for_pictures():
    flags = {"deploy_config": FILES / "drawing.yaml", "max_generated_image_size": 4096}
    request = filled(flags, drawing=Drawing(num_inference_steps=9))
    assert request.drawing == Drawing(num_inference_steps=9, guidance_scale=2.5)
    assert (request.sampling.seed, filled(flags).sampling.seed) == (11, 3)
    with pytest.raises(LimitExceeded, match="4,096 pixels"):
        filled(flags, drawing=Drawing(width=64, height=80))


def test_switches():
    flags = {"enable_prefix_caching": False, "async_chunk": False}
    first, second = (filled(flags, is_streamed=True) for _ in range(2))
    assert first.cache_salt != second.cache_salt and not first.is_streamed
    flags = {"default_chat_template_kwargs": {"enable_thinking": False, "a": 1}}
    assert filled(flags, template_arguments={"a": 2}).template_arguments == {"enable_thinking": False, "a": 2}
    assert filled(flags, reasoning_effort="high").template_arguments == {"a": 1}
    sight, config = Sight(9, 9, 2.0, 64), configured({"deploy_config": FILES / "speaking.yaml"})
    assert config.narrow(sight) == replace(sight, video_fps=0.5, video_frames=12)


def test_a_thinker_only_pipeline_loads_no_voice(tiny_qwen3_omni):
    with Served(tiny_qwen3_omni, pipeline="qwen3_omni_moe_thinker_only", **FLOAT32) as served:
        assert not served.model.info.voices and len(served.engine.schedulers) == 1
        assert served.one(chat("Hello", max_tokens=2)).tokens
