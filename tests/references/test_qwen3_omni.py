"""Qwen3-Omni gives the prompts, tokens, codes and sound that transformers gives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, Qwen3OmniMoeForConditionalGeneration, WhisperFeatureExtractor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from antiphon.models.qwen3_omni.vocoder import Vocoder
from antiphon.protocol.events import TextDelta
from antiphon.protocol.parts import Audio, Message, Picture, Video
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from tests.models.served import FLOAT32, Served
from tests.models.spread import Spread
from tests.references.media import patches, tones
from tests.references.qwen3_omni import FRAMES, LETTERS, TEMPLATE

VIDEO_AREAS = {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32}
CLIP = Video(tuple(patches(90, 120, seed) for seed in range(4)), 2.0)

pytestmark = pytest.mark.filterwarnings("ignore:Passing `repetition_penalty` with `inputs_embeds`")


def asking(*parts, before=(), voice="ethan", max_tokens=20):
    return ChatRequest(
        messages=(*before, Message("user", parts)),
        sampling=SamplingParams(temperature=0, logprobs=0, max_tokens=max_tokens),
        later_stages=(SamplingParams(temperature=0),),
        voice=voice,
    )


HISTORY = Message("system", ("Be brief.",)), Message("user", ("Hi",)), Message("assistant", ("Hello!",))
CASES = {
    "text": asking("How far is the sea?"),
    "one token": asking("Yes or no?", voice="chelsie", max_tokens=1),
    "history": asking("And now?", before=HISTORY, voice="aiden"),
    "short sound": asking(Audio(tones(0.73))),
    "sound of several windows": asking(Audio(tones(4.37, 1)), "Which tune is it?"),
    "picture": asking(Picture(patches(96, 128)), "What is this?"),
    "resized pictures": asking(Picture(patches(75, 141)), " or ", Picture(patches(20, 31, 1))),
    "video": asking(CLIP, "What moves?"),
    "video with sound": asking(replace(CLIP, sound=Audio(tones(2, 2))), "What happens?"),
    "picture and sound": asking(Picture(patches(64, 64, 2)), Audio(tones(1.2, 3)), "Do they match?"),
}


class Reference:
    """Its own processor cannot be made without torchvision, so this joins the processor's parts."""

    def __init__(self, folder):
        self.model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        # With both a picture and a sound, its talker looks for these in its own settings.
        self.model.talker.config.audio_config = self.model.thinker.config.audio_config
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.sounds = WhisperFeatureExtractor.from_pretrained(folder)
        self.pictures = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def _hear(self, audio, inputs):
        made = self.sounds(
            audio.samples, sampling_rate=16_000, padding=True, return_attention_mask=True, return_tensors="pt"
        )
        inputs |= {"input_features": made.input_features, "feature_attention_mask": made.attention_mask}
        seconds, rest = divmod(int(made.attention_mask.sum()), 100)
        return ["<|audio_pad|>"] * (13 * seconds + -(-rest // 8))

    def _see(self, picture, inputs):
        made = self.pictures(picture.pixels, return_tensors="pt")
        for name, tensor in made.items():
            inputs[name] = torch.cat([inputs[name], tensor]) if name in inputs else tensor
        return ["<|image_pad|>"] * (len(made.pixel_values) // 4)

    def _watch(self, video, inputs):
        """A picture's patch holds it twice, where a video's holds two frames. Each pair lasts a second."""
        made, pairs = self.pictures(list(video.frames), size=VIDEO_AREAS), len(video.frames) // 2
        twice = torch.as_tensor(made.pixel_values).view(pairs, 2, -1, 3, 2, 256)
        inputs["pixel_values_videos"] = twice[..., 0, :].permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
        inputs["video_grid_thw"] = torch.tensor([[pairs, *made.image_grid_thw[0][1:]]])
        inputs["video_second_per_grid"] = torch.ones(1)
        pads = ["<|video_pad|>"] * (twice.shape[2] // 4)
        if not video.sound:
            return pads * pairs
        inputs["use_audio_in_video"], heard = True, self._hear(video.sound, inputs)
        mixed = [pad for pair in range(pairs) for pad in pads + heard[13 * pair :][:13]]
        return ["<|audio_start|>", *mixed, "<|audio_end|>"]

    def _prepare(self, request):
        inputs, rows = {}, []
        kinds = {Audio: ("audio", self._hear), Picture: ("image", self._see), Video: ("video", self._watch)}

        def shown(part):
            if isinstance(part, str):
                return {"type": "text", "text": part}
            kind, read = kinds[type(part)]
            rows.append((f"<|{kind}_pad|>", "".join(read(part, inputs))))
            return {"type": kind}

        messages = [{"role": each.role, "content": [*map(shown, each.parts)]} for each in request.messages]
        text, rest = (
            "",
            self.tokenizer.apply_chat_template(
                messages, chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True
            ),
        )
        for mark, pads in rows:
            before, _, rest = rest.partition(mark)
            text += before + pads
        return inputs | dict(self.tokenizer(text + rest, return_tensors="pt"))

    def __call__(self, request):
        inputs, logits, codes = self._prepare(request), [], []
        with (
            self.model.thinker.lm_head.register_forward_hook(lambda *call: logits.append(call[2][0, -1])),
            self.model.code2wav.register_forward_pre_hook(
                lambda _, given: codes.extend(given[0][0].T.tolist())
            ),
        ):
            tokens, sound = self.model.generate(
                **inputs,
                speaker=request.voice,
                thinker_max_new_tokens=request.sampling.max_tokens + 1,  # It never speaks its last token.
                thinker_eos_token_id=self.model.config.im_end_token_id,
                talker_do_sample=False,
            )
        prompt = inputs["input_ids"][0].tolist()
        answer = tokens[0, len(prompt) :][: request.sampling.max_tokens].tolist()
        scores = torch.stack(logits).log_softmax(1)[range(len(answer)), answer].tolist()
        return {"prompt": prompt, "tokens": answer, "scores": scores, "codes": codes, "sound": sound.ravel()}


@pytest.fixture(scope="module")
def expected(tiny_qwen3_omni):
    reference = Reference(tiny_qwen3_omni)
    return {name: reference(request) for name, request in CASES.items()}


@pytest.fixture(scope="module")
def served(tiny_qwen3_omni):
    with Served(tiny_qwen3_omni, **FLOAT32) as served:
        yield served


def assert_agrees(reply, expected):
    assert (reply.prompt, reply.tokens) == (expected["prompt"], expected["tokens"])
    scores = [each.logprob for delta in reply.only(TextDelta) for each in delta.logprobs]
    assert scores == pytest.approx(expected["scores"][: max(len(scores), 1)], abs=1e-4)
    np.testing.assert_allclose(reply.samples, expected["sound"], rtol=0, atol=1e-4)


def test_the_checkpoint_tells_the_cases_apart(expected):
    assert (len(expected["text"]["tokens"]), len(expected["text"]["codes"])) == (LETTERS + 1, FRAMES)
    assert len({str(each["codes"]) for each in expected.values()}) == len(CASES)
    assert all(each["sound"].std() > 0.02 and each["sound"].abs().max() < 1 for each in expected.values())


@pytest.mark.parametrize("name", CASES)
def test_alone_and_then_streamed_from_the_prefix_cache(served, expected, monkeypatch, name):
    codes, decode = [], Vocoder.__call__

    def watched(self, chunks):
        codes.extend(list(frame) for _, frames in chunks for frame in frames)
        return decode(self, chunks)

    monkeypatch.setattr(Vocoder, "__call__", watched)
    request = replace(CASES[name], cache_salt=name)
    assert_agrees(served.one(request), expected[name])
    assert codes == expected[name]["codes"]
    assert_agrees(again := served.one(replace(request, is_streamed=True)), expected[name])
    assert again[-1].cached_tokens == len(again.prompt) - 1


def test_all_in_one_batch(served, expected):
    for name, reply in zip(CASES, served.all(CASES.values()), strict=True):
        assert_agrees(reply, expected[name])


def test_with_each_stage_on_a_worker_of_its_own(tiny_qwen3_omni, expected):
    names = "text", "one token", "history", "picture and sound"
    with Spread(tiny_qwen3_omni, devices={0: (0,), 1: (1,), 2: (2,)}, **FLOAT32) as spread:
        for name, reply in zip(names, spread.all(map(CASES.get, names)), strict=True):
            assert_agrees(reply, expected[name])
