"""Takes a model that is on the meta device through every kind of request that it serves."""

import asyncio
from dataclasses import replace

import numpy as np

from antiphon.protocol.config import EngineConfig
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.duplex import UNIT_SAMPLES, DuplexRequest, Unit, Window
from antiphon.protocol.parts import Audio, Message, Picture, Video
from antiphon.protocol.requests import ChatRequest, Grammar
from antiphon.protocol.sampling import SamplingParams
from benchmarks.gpu.driver import ask, converse, running
from tests.references.media import tones

H100_BYTES = 78 * 2**30


def pixels(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def requests(model, speech):
    """Every read from the device gives zeros, so these ask for the tokens and the lengths that they need."""
    info, writer = model.info, getattr(model, "thinker", None) or model.llm or model.vlm
    sampling = SamplingParams(max_tokens=2, min_tokens=2, logit_bias={writer.tokenizer.encode("a")[0]: 100})

    def chat(*parts, **fields):
        usual = {"sampling": sampling, "is_streamed": True, "reasoning_effort": "none"}
        return ChatRequest(messages=(Message("user", parts),), **usual | fields)

    long = "1." * min(300, writer.context // 4)
    yield chat(long)
    varied = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 1}
    yield chat("Hello", sampling=replace(sampling, n=2, logprobs=2, **varied))
    if writer.tokenizer.encode("!") == [0]:  # The token that is read back is 0, which must be allowed.
        yield chat("Hello", sampling=SamplingParams(max_tokens=2), grammar=Grammar("regex", "!+", "regex"))
    media = [speech] if info.hears else []
    if info.sight:
        media.append(Picture(pixels(300, 420), high_detail=False))
        if not info.drawing_side:
            media.append(Video((pixels(40, 60),) * 3, 1.5, speech if info.hears else None))
    yield from (chat(part, "What is this?") for part in media)
    if info.voices:
        talking = (SamplingParams(max_tokens=30, min_tokens=30),)
        spoken = {"voice": info.voices[0], "later_stages": talking}
        yield chat(*media[:2], long, **spoken)
        yield chat("Hello", **spoken, is_streamed=False, voice_sample=speech if info.clones_voices else None)
    if info.drawing_side:
        drawing = Drawing(num_inference_steps=4, partial_images=1, step_cache=0.5)
        yield chat("A tree", drawing=drawing)
        yield chat(*media, "In red", drawing=drawing, options={"cfg_renorm_type": "channel"})


async def _tour(config, speech):
    async with running(config) as model, asyncio.timeout(600):
        for request in requests(model, speech):
            reply = await ask(model, request)
            assert reply.pictures if request.drawing else reply.tokens
            assert bool(reply.sounds) == bool(request.voice)
        if model.info.is_duplex:
            unit = Unit(speech.samples[:UNIT_SAMPLES], (pixels(40, 60),), must_speak=True)
            for window in Window("basic", 60, 30), Window("context", units=1):
                request = DuplexRequest(window=window, seed=0, max_unit_tokens=4)
                assert len([each async for each in converse(model, request, [unit] * 3)]) == 3


def tour(**flags):
    """For the inside of a `meta_card`."""
    asyncio.run(_tour(EngineConfig(**flags), Audio(tones(4))))
