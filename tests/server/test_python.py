"""`Omni` and `AsyncOmni`."""

import asyncio

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from antiphon import AntiphonError, AsyncOmni, Omni, SamplingParams
from tests.media.inputs import picture_file, video_file, wav
from tests.server.served import HELLO, SENTENCE, token, words

FIVE_AS = SamplingParams(max_tokens=5, logit_bias={token("a"): 100})
ENDLESS = SamplingParams(n=32, max_tokens=500, ignore_eos=True)
GREEDY = SamplingParams(temperature=0, max_tokens=12)
BLUE = Image.new("RGB", (64, 64), "blue")


@pytest.fixture(scope="module")
def omni(default_parts):
    with Omni(max_model_len=1024) as omni:
        yield omni


@pytest.fixture(scope="module")
def async_omni(tiny_llama):
    with AsyncOmni(model=tiny_llama) as omni:
        yield omni


def texts(omni, prompts, sampling=GREEDY):
    return omni.generate([prompt | {"modalities": ["text"]} for prompt in prompts], sampling, use_tqdm=False)


def collect(outputs):
    async def read():
        return [output async for output in outputs]

    return asyncio.run(read())


def test_one_output_for_each_prompt_and_modality(omni, cascade):
    outputs = omni.generate([{"messages": HELLO}, "One, two, three,"], [GREEDY], use_tqdm=False)
    kinds = [(each.request_id[:2], each.final_output_type, each.stage_id) for each in outputs]
    assert kinds == [("0_", "text", 0), ("0_", "audio", 1), ("1_", "text", 0), ("1_", "audio", 1)]
    assert all(each.finished and each.error is None for each in outputs)
    text, speech = outputs[2].outputs[0].text, outputs[3].outputs[0].multimodal_output
    assert text.startswith(" four, five")
    assert speech["sr"] == 24_000 and speech["audio"].dtype == torch.float32
    served = np.frombuffer(cascade.say(text, "pcm"), "<i2") / 32768
    assert np.abs(speech["audio"].numpy() - served).max() <= 1 / 32768


def test_every_form_of_prompt(omni):
    (chat,) = texts(omni, [{"messages": HELLO}])
    templated = "<|im_start|>User: Hello<end_of_utterance>\nAssistant:"
    ids = chat.prompt_token_ids
    for output in texts(
        omni, [{"prompt": templated}, {"prompt_token_ids": ids}, {"prompt_token_ids": np.array(ids)}]
    ):
        assert (output.prompt_token_ids, output.outputs[0].token_ids) == (ids, chat.outputs[0].token_ids)


def test_every_form_of_audio(omni, spoken, tmp_path):
    stereo, path = np.stack([0 * spoken, spoken], axis=1), tmp_path / "a.wav"
    path.write_bytes(wav([spoken], 48_000))
    forms = [
        (stereo, 48_000),
        [torch.tensor(spoken), 48_000],
        [((spoken * 32767).astype("i2"), 48_000)],
        str(path),
    ]
    prompts = [{"prompt": "", "multi_modal_data": {"audio": form}} for form in forms]
    typed, *heard = texts(
        omni, [{"messages": [{"role": "user", "content": SENTENCE}]}, *prompts], SamplingParams(max_tokens=1)
    )
    assert [output.prompt_token_ids for output in heard] == [typed.prompt_token_ids] * 4


@pytest.mark.slow
def test_every_form_of_picture_and_video(omni):
    pixels = np.array(BLUE)
    forms = [{"image": form} for form in (BLUE, pixels, pixels / 255, [picture_file(BLUE)])]
    forms += [{"video": form} for form in ([BLUE], pixels[None])]
    for output in texts(
        omni, [{"prompt": "What colour is this?", "multi_modal_data": form} for form in forms]
    ):
        assert "blue" in words(output.outputs[0].text)
    (output,) = texts(omni, [{"prompt": "Hi", "multi_modal_data": {"video": video_file(stamps=range(3))}}])
    assert output.error is None and len(output.prompt_token_ids) > 64


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (5, "string or a dict"),
        ({}, "exactly one"),
        ({"prompt": 5}, "`prompt`"),
        ({"prompt": "x" * 100_000}, "limit of 1024"),
        ({"prompt": "x", "negative_prompt": "y"}, "negative_prompt"),
        ({"prompt": "x", "modalities": ["image"]}, "modalities"),
        ({"prompt": "x", "voice": "nobody"}, "nobody"),
        ({"prompt": "x", "multi_modal_data": {"img2img": BLUE}}, "img2img"),
        ({"prompt": "x", "multi_modal_data": {"image": "gone.png"}}, "gone.png"),
        ({"prompt": "x", "multi_modal_data": {"image": np.zeros((3, 8, 8))}}, "(3, 8, 8)"),
        ({"prompt": "x", "multi_modal_data": {"audio": [0.1, "0.2"]}}, "their rate"),
        ({"prompt": "x", "multi_modal_data": {"video": 5}}, "no frames"),
    ],
)
def test_a_bad_prompt_fails_alone(omni, prompt, cause):
    good = {"messages": HELLO, "modalities": ["text"]}
    bad, fine = omni.generate([prompt, good], SamplingParams(max_tokens=1), use_tqdm=False)
    assert cause in bad.error and (fine.error, len(fine.outputs[0].token_ids)) == (None, 1)


def test_a_generator_gives_outputs_as_they_finish(omni):
    prompts = [{"messages": HELLO, "modalities": kinds} for kinds in (["audio"], ["text"])]
    outputs = omni.generate(prompts, GREEDY, py_generator=True, use_tqdm=False)
    assert iter(outputs) is outputs
    assert {(each.request_id[0], each.final_output_type) for each in outputs} == {
        ("0", "audio"),
        ("1", "text"),
    }


def test_async_outputs_grow(async_omni):
    outputs = collect(async_omni.generate("Hi", FIVE_AS, "mine"))
    assert [each.outputs[0].text for each in outputs] == ["a", "aa", "aaa", "aaaa", "aaaaa", "aaaaa"]
    assert [(each.request_id, each.finished) for each in outputs] == [("mine", False)] * 5 + [("mine", True)]
    assert outputs[-1].outputs[0].finish_reason == "length"


def test_abort_ends_with_what_there_is(async_omni):
    async def aborted():
        async for output in async_omni.generate("Hi", ENDLESS, "mine"):
            await async_omni.abort("mine")
            await async_omni.abort("unknown")
            yield output

    last = collect(aborted())[-1]
    assert last.finished and {each.finish_reason for each in last.outputs} == {"abort"}
    assert collect(async_omni.generate("Hi", FIVE_AS, "mine"))[-1].outputs[0].text == "aaaaa"


def test_async_errors_are_raised(async_omni):
    with pytest.raises(AntiphonError, match="cannot speak"):
        collect(async_omni.generate("Hi", output_modalities=["audio"]))
    with pytest.raises(AntiphonError, match="first stage"):
        collect(async_omni.generate("Hi", sampling_params_list=[FIVE_AS, FIVE_AS]))
    with pytest.raises(AntiphonError, match="SamplingParams"):
        collect(async_omni.generate("Hi", [{"max_tokens": 1}]))
    with pytest.raises(AntiphonError, match="the nearest is `deploy_config`"):
        AsyncOmni(deploy_configs="a.yaml")


@pytest.mark.slow
def test_omni_works_inside_an_event_loop_and_closes(tiny_llama):
    async def notebook():
        with Omni(tiny_llama) as omni:
            assert omni.generate("Hi", FIVE_AS, use_tqdm=False)[0].outputs[0].text == "aaaaa"
        return omni

    before = set(psutil.Process().children())
    omni = asyncio.run(notebook())
    assert set(psutil.Process().children()) == before
    assert "shut down" in omni.generate("Hi", use_tqdm=False)[0].error
