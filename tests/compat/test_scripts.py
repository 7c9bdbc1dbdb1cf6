"""Offline scripts in vLLM-Omni's manner, with deploy files, on the tiny checkpoints."""

import argparse
import asyncio

import numpy as np
import pytest
import torch
from PIL import Image

from antiphon import AntiphonError, compat
from antiphon.compat import (
    GEN_THINK_SYSTEM_PROMPT,
    AsyncOmni,
    Omni,
    OmniDiffusionSamplingParams,
    RequestOutputKind,
    SamplingParams,
    nullify_stage_engine_defaults,
)
from tests.compat.test_flags import FILES

PICTURE = Image.new("RGB", (64, 48), "blue")
CAT, PLAN = "<|im_start|>a cat<|im_end|>", f"<|im_start|>{GEN_THINK_SYSTEM_PROMPT}<|im_end|>"
SMALL = {"height": 32, "width": 48}


def turn(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def bagel(tiny_bagel):
    parser = argparse.ArgumentParser()
    parser.add_argument("--pipeline", default="bagel_single_stage")
    parser.add_argument("--steps", default=50)
    nullify_stage_engine_defaults(parser)
    flags = {
        "model": tiny_bagel,
        "deploy_config": FILES / "drawing.yaml",
        "dtype": "float32",
    }
    with Omni.from_cli_args(parser.parse_args([]), **flags) as omni:
        yield omni


def test_all_four_tasks_show_their_thought(bagel, capsys):
    stages = bagel.default_sampling_params_list
    assert stages == [
        SamplingParams(top_k=1, seed=3),
        OmniDiffusionSamplingParams(num_inference_steps=3, seed=11),
    ]
    prompts = [
        {"prompt": PLAN + CAT, "modalities": ["image"], **SMALL},
        {
            "prompt": f"{PLAN}<|fim_middle|>{CAT}",
            "multi_modal_data": {"img2img": PICTURE},
            "modalities": ["img2img"],
        },
        {
            "prompt": turn("<|image_pad|>\nwhat"),
            "multi_modal_data": {"image": PICTURE},
            "modalities": ["text"],
        },
        {"prompt": f"{CAT}<|im_start|>", "modalities": ["text"]},
    ]
    outputs = bagel.generate(prompts, stages)
    assert [(each.final_output_type, each.stage_id, len(each.images)) for each in outputs] == [
        *[("image", 1, 1)] * 2,
        *[("text", 0, 0)] * 2,
    ]
    assert [each.prompt for each in outputs] == [each["prompt"] for each in prompts]
    assert all(each.outputs[0].text and len(each.outputs[0].token_ids) <= 6 for each in outputs)
    assert outputs[0].custom_output == {"think_text": outputs[0].outputs[0].text}
    assert (outputs[0].images[0].size, outputs[0].progress) == ((48, 32), (2, 2))
    assert "step 2/2" in capsys.readouterr().err


def test_the_stage_that_draws_takes_its_settings(bagel):
    def drawn(prompt=CAT, **settings):
        (output,) = bagel.generate(prompt, OmniDiffusionSamplingParams(**SMALL, **settings), use_tqdm=False)
        return output.error or [image.tobytes() for image in output.images]

    usual = drawn()
    assert usual == drawn(generator=torch.Generator().manual_seed(11), extra_args={"cfg_text_scale": 2.5})
    assert usual != drawn(guidance_scale=5) and usual != drawn(seed=12)
    assert drawn(seed=10, num_outputs_per_prompt=2)[1] != drawn(seed=10)[0]
    assert drawn(extra_args={"think": True}) == drawn(PLAN + CAT) != usual
    assert "cfg_txt_scale" in drawn(extra_args={"cfg_txt_scale": 1})


def test_the_helpers_of_scripts_for_any_model(bagel):
    def drawn(prompt, stage):
        outputs = bagel.generate(prompt, stage, use_tqdm=False)
        assert not outputs[0].error
        return [(image.size, image.tobytes()) for image in compat.extract_images_from_outputs(outputs)]

    name = compat.get_model_class_name(bagel)
    stage = OmniDiffusionSamplingParams(guidance_scale=1, true_cfg_scale=4, guidance_scale_2=1, layers=4)
    offered = {"cfg_text_scale": 3, "cfg_schedule": "constant", "negative_prompt": None}
    compat.apply_declared_extra_args(stage, compat.get_extra_body_params(name), offered)
    plain = OmniDiffusionSamplingParams(extra_args=None)
    compat.apply_declared_extra_args(plain, {"guidance_scale"}, {"guidance_scale": 3})
    targets = {"mm_processor_kwargs": {"target_h": 32, "target_w": 48, "modalities": ["image"]}}
    [picture] = drawn(compat.build_text_to_image_prompt(name, {"prompt": "a cat"}, **SMALL), stage)
    assert picture[0] == (48, 32) and [picture] == drawn({"prompt": PLAN + CAT, **targets}, plain)
    edit = {"prompt": f"{PLAN}<|fim_middle|>{CAT}", "multi_modal_data": {"img2img": PICTURE}, **targets}
    built = compat.build_image_to_image_prompt(name, "a cat", None, PICTURE, **SMALL)
    assert drawn(built, stage) == drawn(edit, plain) != [picture]
    question, _ = compat.build_x_to_text_prompt(compat.get_x_to_text_model_family("m"), "m", "what", False)
    assert bagel.generate(question, use_tqdm=False)[0].outputs[0].text


@pytest.fixture(scope="module")
def qwen(tiny_qwen3_omni):
    lengths = {"0": {"max_tokens": 5, "ignore_eos": True}, "1": {"min_tokens": 6, "max_tokens": 6, "seed": 1}}
    flags = {"default_sampling_params": lengths, "limit_mm_per_prompt": {"image": 0}, "async_chunk": False}
    with AsyncOmni(tiny_qwen3_omni, dtype="float32", **flags) as omni:
        yield omni


def outputs_of(omni, *arguments):
    async def read():
        return [output async for output in omni.generate(*arguments)]

    return asyncio.run(read())


def test_deltas_join_to_the_whole(qwen):
    prompt = {"prompt": turn("Hello"), "additional_information": {"speaker": ["chelsie"]}}
    text, speech = outputs_of(qwen, prompt, SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY))
    whole = torch.cat(speech.multimodal_output["audio"])
    assert (qwen.num_stages, speech.stage_id, len(text.outputs[0].token_ids)) == (3, 2, 5)
    assert round(len(whole) / 1920) == 6  # Frames
    deltas = outputs_of(qwen, prompt)
    assert [each.final_output_type for each in deltas[:6]] == ["text"] * 5 + ["audio"]
    assert "".join(each.outputs[0].text for each in deltas if each.stage_id == 0) == text.outputs[0].text
    assert torch.allclose(
        torch.cat([each.multimodal_output["audio"] for each in deltas if each.stage_id]), whole, atol=1e-4
    )


def test_frames_take_their_sound_track(qwen):
    media = {
        "video": (np.zeros((2, 32, 32, 3), np.uint8), {"duration": 1}),
        "audio": np.zeros(8000, np.float32),
    }
    prompt = {"prompt": turn("<|vision_start|><|video_pad|><|vision_end|>"), "modalities": ["text"]}
    silent = outputs_of(qwen, prompt | {"multi_modal_data": {"video": media["video"]}})[-1]
    heard = outputs_of(
        qwen, prompt | {"multi_modal_data": media, "mm_processor_kwargs": {"use_audio_in_video": True}}
    )
    assert len(heard[-1].prompt_token_ids) > len(silent.prompt_token_ids)
    with pytest.raises(AntiphonError, match="--limit-mm-per-prompt"):
        outputs_of(qwen, prompt | {"multi_modal_data": {"image": PICTURE}})
