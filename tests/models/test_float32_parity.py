"""Whisper and SmolVLM against transformers."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import (
    AutoTokenizer,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from antiphon.media.audio import decode_audio
from antiphon.protocol.events import Segment, TextDelta
from antiphon.protocol.parts import Picture
from antiphon.protocol.requests import TranscriptionRequest
from tests.models.served import FLOAT32, Served, chat
from tests.tiny import SIZES

SMOLVLM = "HuggingFaceTB/SmolVLM-500M-Instruct"


@pytest.fixture(scope="module")
def whisper(published):
    folder = published("openai/whisper-base")
    with Served(folder, **FLOAT32) as served:
        yield (
            served,
            WhisperForConditionalGeneration.from_pretrained(folder),
            WhisperProcessor.from_pretrained(folder),
        )


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("jfk.flac", {}, {}),
        ("ami-meeting.wav", {"language": "English"}, {"language": "en"}),
        (
            "common-voice-651325.mp3",
            {"language": "de-AT", "translate": True},
            {"language": "de", "task": "translate"},
        ),
        ("librispeech-2412-153948-0000.flac", {"timestamps": True}, {"return_timestamps": True}),
        ("ami-meeting.wav", {"language": "en", "prompt": "Abigail Claflin"}, {"language": "en"}),
    ],
)
@pytest.mark.slow
def test_whisper(shared, whisper, name, ours, theirs):
    served, oracle, processor = whisper
    audio = decode_audio((shared / "media" / name).read_bytes(), 60)
    features = processor(audio.samples, sampling_rate=16_000, return_tensors="pt").input_features
    if "prompt" in ours:
        theirs = theirs | {"prompt_ids": processor.get_prompt_ids(ours["prompt"], return_tensors="pt")}
    expected = oracle.generate(features, **theirs)[0].tolist()
    segments = served.one(TranscriptionRequest(audio=audio, **ours)).only(Segment)
    assert [token for segment in segments for token in segment.token_ids] == [
        token for token in expected if token < 50_257
    ]
    if "timestamps" in ours:
        times = [(token - 50_364) * 0.02 for token in expected if token >= 50_364]
        assert [time for each in segments for time in (each.start, each.end)] == pytest.approx(
            times, abs=0.05
        )


def assert_answers_alike(folder, pictures, count):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    oracle = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    images = Idefics3ImageProcessorPil.from_pretrained(folder)
    images.do_image_splitting = pictures[0].high_detail
    processor = Idefics3Processor(images, tokenizer, oracle.model.image_seq_len, tokenizer.chat_template)
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(
        text=text, images=[Image.fromarray(each.pixels) for each in pictures], return_tensors="pt"
    )
    expected = oracle.generate(
        **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    with Served(folder, **FLOAT32) as served:
        reply = served.one(chat(*pictures, "What is this?", max_tokens=count, logprobs=0))
    assert reply.prompt + reply.tokens == expected.sequences[0].tolist()
    first = reply.only(TextDelta)[0].logprobs[0].logprob
    assert first == pytest.approx(float(expected.logits[0].log_softmax(-1).max()), abs=1e-4)


@pytest.mark.slow
def test_smolvlm(shared, published):
    pixels = np.array(Image.open(shared / "media/cat.png").convert("RGB"))
    assert_answers_alike(published(SMOLVLM), [Picture(pixels)], 16)


@pytest.mark.skipif(
    getattr(Idefics3ImageProcessorPil, "is_dummy", False),
    reason="in this version of transformers, the reference needs torchvision",
)
@pytest.mark.parametrize("high_detail", [False, True])
def test_tiles_of_any_shape_on_a_tiny_smolvlm(published, tmp_path, high_detail):
    tokenizer = AutoTokenizer.from_pretrained(published(SMOLVLM))
    text = SIZES | {"model_type": "llama", "hidden_size": 54, "vocab_size": len(tokenizer), "pad_token_id": 2}
    vision = {"hidden_size": 30, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 3}
    vision |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
    config = Idefics3Config(
        text_config=text, vision_config=vision, scale_factor=2, image_token_id=49_190, pad_token_id=2
    )
    torch.manual_seed(0)
    Idefics3ForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    Idefics3ImageProcessorPil(
        size={"longest_edge": 128}, max_image_size={"longest_edge": 32}
    ).save_pretrained(tmp_path)
    random = np.random.default_rng(0)
    shapes = [(45, 301), (90, 61), (17, 17), (200, 4)]
    pictures = [
        Picture(random.integers(0, 256, (*shape, 3), dtype=np.uint8), high_detail) for shape in shapes
    ]
    assert_answers_alike(tmp_path, pictures, 6)
