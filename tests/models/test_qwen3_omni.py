"""What of Qwen3-Omni cannot be seen over HTTP."""

import asyncio
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, Qwen3OmniMoeForConditionalGeneration

from antiphon.engine.engine import Engine
from antiphon.generation import loop
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.reference import TorchBackend
from antiphon.loader.materials import Materials
from antiphon.models.qwen3_omni import model as qwen3_omni
from antiphon.models.qwen3_omni.vocoder import Vocoder
from antiphon.nn import checkpoint
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import AudioDelta, TextDelta
from antiphon.protocol.parts import Audio, Picture, Video
from antiphon.protocol.sampling import SamplingParams
from antiphon.text.tokenizer import Tokenizer
from tests.models.served import FLOAT32, Served, chat
from tests.references.qwen3_omni import CODES, LETTERS, published_shapes

ONE_WORD = "Answer in one word: which colour is the busy forest?"
STORY = "Write a long story about the old bridge and the tree."


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "models/qwen3-omni"


@pytest.fixture(scope="module")
def tensors(folder):
    return load_file(folder / "golden/tensors.safetensors")


@pytest.fixture(scope="module")
def golden(folder):
    """The checkpoint that the goldens were made with."""
    with Served(folder / "tiny", **FLOAT32) as served:
        yield served


@pytest.fixture(scope="module")
def omni(tiny_qwen3_omni):
    with Served(tiny_qwen3_omni, **FLOAT32) as served:
        yield served


def spoken(*parts, voice="ethan", talker=None, **sampling):
    return replace(
        chat(*parts, voice=voice, **sampling), later_stages=(SamplingParams(**talker or {"temperature": 0}),)
    )


def test_a_talker_that_must_wait_for_its_thinker_says_the_same(golden, tensors, monkeypatch):
    step = loop.Generation._step

    async def slowly(*arguments):
        await asyncio.sleep(0.05)
        return await step(*arguments)

    monkeypatch.setattr(loop.Generation, "_step", slowly)
    story, *words = golden.all([spoken(STORY), *[spoken(ONE_WORD, voice="chelsie")] * 30])
    for reply, name in [(story, "long"), *((word, "one_token") for word in words)]:
        np.testing.assert_allclose(reply.samples, tensors[f"{name}.waveform"].ravel(), rtol=0, atol=1e-4)
    kinds = list(map(type, story))
    assert kinds[: kinds.index(AudioDelta)].count(TextDelta) < len(story.tokens)  # The stages overlap.


def test_text_alone_never_runs_the_talker(omni):
    talker = omni.engine.schedulers[1]
    before = talker.prefix_queries
    assert len(omni.one(chat(ONE_WORD)).text) == LETTERS
    assert talker.prefix_queries == before


@pytest.mark.parametrize("after", [TextDelta, AudioDelta])
def test_hanging_up_stops_every_stage(omni, after):
    request = spoken(STORY, talker={"min_tokens": 4000}, ignore_eos=True, max_tokens=2000, n=2)
    assert all(len(reply.tokens) < 1000 for reply in omni.all([request] * 3, hang_up_after=after))


@pytest.mark.parametrize("has_kernels", [False, True])
def test_pieces_of_any_size_equal_the_one_piece_decode(tiny_qwen3_omni, has_kernels):
    codes = np.random.default_rng(0).integers(CODES, size=(16, 60 if has_kernels else 306))
    oracle = Qwen3OmniMoeForConditionalGeneration.from_pretrained(
        tiny_qwen3_omni, dtype=torch.float32
    ).code2wav
    with torch.no_grad():
        expected = oracle(torch.tensor(codes, dtype=torch.int64)[None]).flatten().numpy()
    weights = checkpoint.Checkpoint(
        checkpoint.Files(sorted(tiny_qwen3_omni.glob("*.safetensors"))),
        CpuBackend(2).unquantised() if has_kernels else TorchBackend(torch.device("cpu"), torch.float32),
    )
    vocoder = Vocoder(weights / "code2wav", oracle.config)
    pieces = [[], [], []]
    states, random = [vocoder.begin() for _ in pieces], np.random.default_rng(0)
    while unfinished := [index for index, state in enumerate(states) if state.frames < codes.shape[1]]:
        sizes = random.choice([1, 7, 25, 25], len(unfinished))  # Some agree, and so share a batch.
        chunks = [
            (states[at], codes.T[states[at].frames :][:size].tolist())
            for at, size in zip(unfinished, sizes, strict=True)
        ]
        for index, (states[index], samples) in zip(unfinished, vocoder(chunks), strict=True):
            pieces[index].append(samples)
    for each in pieces:
        np.testing.assert_allclose(np.concatenate(each), expected, rtol=0, atol=1e-4)


def media(seed):
    random = np.random.default_rng(seed)

    def pixels(*shape):
        return random.integers(0, 256, (*shape, 3), dtype=np.uint8)

    def sound(samples):
        return Audio(random.normal(0, 0.1, samples).astype(np.float32))

    return [
        sound(1),
        sound(16_000),
        sound(70_001),
        Picture(pixels(1, 1)),
        Picture(pixels(3, 2000)),
        Video((pixels(9, 9),) * 3, 1.7, sound(99)),
    ]


def test_int8_repeats_exactly_with_media_of_odd_sizes(tiny_qwen3_omni):
    requests = [
        spoken(part, "Hi", max_tokens=4, seed=3, talker={"max_tokens": 6, "min_tokens": 6}, min_tokens=4)
        for part in media(0)
    ]
    with Served(tiny_qwen3_omni) as served:
        alone = [served.one(replace(request, cache_salt="alone")) for request in requests]
        for _ in ("computed", "from the prefix cache"):
            for reply, expected in zip(served.all(requests), alone, strict=True):
                assert reply.tokens == expected.tokens
                assert len(reply.samples) == 1920 * 6 - 555
                np.testing.assert_array_equal(reply.samples, expected.samples)


def test_videos_that_differ_only_in_sound_are_different_prompts(omni):
    video = media(0)[-1]
    first, second = (
        omni.one(chat(replace(video, sound=media(seed)[1]), max_tokens=1, logprobs=0)) for seed in (0, 1)
    )
    assert first.prompt == second.prompt
    assert second[-1].cached_tokens < 10
    assert first.only(TextDelta) != second.only(TextDelta)


def test_a_variant_with_no_talker(tiny_qwen3_omni, omni, tmp_path):
    copy = shutil.copytree(tiny_qwen3_omni, tmp_path / "copy", copy_function=shutil.copyfile)
    config = json.loads((copy / "config.json").read_text())
    del config["talker_config"], config["code2wav_config"]
    (copy / "config.json").write_text(json.dumps(config | {"enable_audio_output": False}))
    with Served(copy, **FLOAT32) as served:
        assert (served.one(chat(ONE_WORD)).text, served.model.info.voices) == (
            omni.one(chat(ONE_WORD)).text,
            (),
        )
        with pytest.raises(InvalidRequest, match="no `language`"):
            served.one(replace(chat(ONE_WORD), language="en"))


def test_the_loader_takes_every_tensor_of_the_full_size_checkpoint(folder):
    settings = json.loads((folder / "full-size-config.json").read_bytes())
    config = AutoConfig.for_model(settings.pop("model_type"), **settings)
    shapes = published_shapes(config)
    parameters = sum(map(math.prod, shapes.values()))
    assert (len(shapes), parameters) == (28_010, 35_259_818_545)
    unread = set(shapes)

    class Files:
        __contains__ = shapes.__contains__

        def read(self, name):
            unread.discard(name)
            return torch.empty(shapes[name], dtype=torch.bfloat16, device="meta")

    weights = checkpoint.Checkpoint(Files(), TorchBackend(torch.device("meta"), torch.bfloat16))
    tiny = folder / "tiny"
    qwen3_omni.load(
        Materials(
            "full size",
            tiny,
            config,
            Tokenizer(tiny),
            weights,
            Engine(8, 256),
            65_536,
            65_536,
            EngineConfig(),
        )
    )
    assert not unread
    footprint = qwen3_omni.footprint(config)
    assert footprint.multiplied_parameters + footprint.embedding_parameters == pytest.approx(
        parameters, rel=0.02
    )
