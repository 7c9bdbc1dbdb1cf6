import inspect
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from antiphon.engine.owner import Owner
from antiphon.engine.sampler import Sampler
from antiphon.loader import hardware
from antiphon.models.bagel import flow, weights
from antiphon.models.bagel.model import footprint
from antiphon.models.bagel.pictures import Resize
from antiphon.models.bagel.prompts import PLAN_FIRST, REASON_FIRST
from antiphon.models.registry import find
from antiphon.protocol.config import EngineConfig, Placement
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.events import Drawn, Finished, Progress, TextDelta
from antiphon.protocol.parts import Message, Picture, Video
from antiphon.protocol.requests import ChatRequest, CompletionRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.worker import loading
from benchmarks.inputs.bagel_cases import Cases, drawing_fields
from tests.engine.rig import without_threads
from tests.models.served import FLOAT32, Served, chat

PICTURE = Picture(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8))
TASKS = [(pictures, draws) for pictures in ((), (PICTURE,)) for draws in (False, True)]


@pytest.fixture(scope="module")
def cases(shared):
    return Cases(shared / "models/bagel")


@pytest.fixture(scope="module")
def golden(cases):
    """The checkpoint that the goldens were made with."""
    with Served(cases.tiny, **FLOAT32) as served:
        yield served


@pytest.fixture(scope="module")
def bagel(tiny_bagel):
    with Served(tiny_bagel, **FLOAT32) as served:
        yield served


def draw(*parts, system=None, think=False, seed=1, n=1, salt="", **drawing):
    return ChatRequest(
        messages=(*([Message("system", (system,))] if system else []), Message("user", parts)),
        sampling=SamplingParams(seed=seed, n=n, max_tokens=40),
        template_arguments={"enable_thinking": think},
        **drawing_fields({"height": 32, "width": 48, "num_inference_steps": 4} | drawing),
        cache_salt=salt,
    )


def found(folder):
    return find(str(folder), ["whole"], EngineConfig())


def pictures(reply):
    finals = sorted((each for each in reply.only(Drawn) if not each.is_preview), key=lambda each: each.choice)
    return np.stack([each.pixels for each in finals])


def spelled(served, reply):
    return b"".join(map(served.model.thinker.tokenizer.piece, reply.prompt)).decode()


def spy(monkeypatch, owner, name):
    """Each call's arguments and result, in the order of their ends."""
    calls, original = [], getattr(owner, name)

    def plain(*arguments):
        calls.append((*arguments, original(*arguments)))
        return calls[-1][-1]

    async def awaited(*arguments):
        result = await original(*arguments)
        calls.append((*arguments, result))
        return result

    def stepped(*arguments):
        result = yield from original(*arguments)
        calls.append((*arguments, result))
        return result

    watcher = awaited if inspect.iscoroutinefunction(original) else plain
    monkeypatch.setattr(owner, name, stepped if inspect.isgeneratorfunction(original) else watcher)
    return calls


def assert_holds(cases, case, reply):
    assert reply.prompt == case["prompt"]["ids"], case["id"]
    assert (reply.tokens, reply.text) == (case.get("output_ids", []), case.get("text", "")), case["id"]
    assert reply[-1].reason == case.get("finish_reason", "stop")
    logprobs = [each.logprob for delta in reply.only(TextDelta) for each in delta.logprobs]
    assert logprobs == pytest.approx(case.get("output_logprobs", [])[: len(logprobs)], abs=1e-3)
    if "image" in case:
        assert cases.pixel_error(case, pictures(reply)[0]) <= 1, case["id"]


def test_every_golden_holds_in_each_of_its_tensors(cases, golden, monkeypatch):
    given, blocks = golden.model.thinker.pictures, golden.model.thinker.blocks
    watched = [(given._see, "_encode"), (blocks.vae, "encode"), (blocks, "velocity"), (blocks.vae, "decode")]
    spies = [spy(monkeypatch, *each) for each in [*watched, (flow.Flow, "guide"), (Sampler, "sample")]]
    seen, encoded, velocities, decoded, guided, sampled = spies
    assert len(cases.all) == 20
    for name, case in cases.all.items():
        for calls in spies:
            calls.clear()
        assert_holds(cases, case, golden.one(replace(cases.request(case), cache_salt=name)))
        ours = {"logits": torch.from_numpy(sampled[0][1])} if sampled else {}
        ours |= {"vit_embeds": seen[0][-1][0][1:-1]} if seen else {}
        if encoded:
            patches = encoded[0][-1].unflatten(2, (2, 2, 16))
            ours["vae_encoded"] = patches.permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2)
        if decoded:
            ours |= {"latent": decoded[0][1], "v0_cond": velocities[0][-1], "v0_guided": velocities[0][-1]}
        if guided and guided[0][0].is_guided(1.0):
            ours |= zip(("v0_cond", "v0_cfg_text", "v0_cfg_img", "v0_guided"), guided[0][1:], strict=True)
        theirs = load_file(cases.golden / case["tensors"])
        assert theirs.keys() - ours.keys() <= {"noise", *(() if sampled else ["logits"])}
        for key in theirs.keys() & ours.keys():
            error = (ours[key].reshape(theirs[key].shape) - theirs[key]).abs().max()
            assert error <= (2e-3 if key == "latent" else 1e-3), (name, key)


def test_the_vae_holds_its_goldens_on_the_kernels(cases, golden):
    drawn = [case for case in cases.all.values() if "image" in case][:3]
    with Served(cases.tiny) as served:
        vae = served.model.thinker.blocks.vae
        for case in drawn:
            latent = load_file(cases.golden / case["tensors"])["latent"]
            rows = cases.pixels(case["image"]).shape[0] // 16
            pixels = served._runner.run(vae.decode(Owner(), latent.reshape(rows, -1, 64)))
            assert cases.pixel_error(case, pixels) <= 1
        encoded = served._runner.run(vae.encode(Owner(), pixels))
    expected = golden._runner.run(golden.model.thinker.blocks.vae.encode(Owner(), pixels))
    torch.testing.assert_close(encoded, expected, rtol=0, atol=1e-4)


def test_the_goldens_hold_together_in_a_cache_that_holds_few(cases):
    with Served(cases.tiny, **FLOAT32, max_model_len=800, kv_cache_memory_bytes=1200 * 1536) as served:
        replies = served.all([cases.request(case) for case in cases.all.values()])
        assert served.host.load().preemptions
    for case, reply in zip(cases.all.values(), replies, strict=True):
        assert_holds(cases, case, reply)


def test_int8_draws_exactly_the_same_alone_in_a_batch_and_from_the_cache(tiny_bagel):
    requests = [
        draw(PICTURE, "Add a fox."),
        draw("A fox", think=True, cfg_img_scale=2),
        chat("Hi", max_tokens=40, logprobs=0),
    ]
    with Served(tiny_bagel) as served:
        alone = [served.one(each) for each in requests]
        cached = [served.one(each) for each in requests]
        batched = served.all([replace(each, cache_salt="apart") for each in requests])
    for replies in (cached, batched):
        assert [each.only(TextDelta) for each in replies] == [each.only(TextDelta) for each in alone]
        assert all((pictures(a) == pictures(b)).all() for a, b in zip(replies[:2], alone, strict=False))


def test_branches_and_requests_share_a_batch_and_each_choice_has_its_own_seed(bagel, monkeypatch):
    without_threads(monkeypatch)
    apart = [pictures(bagel.one(draw("A fox", seed=seed)))[0] for seed in (5, 6)]
    steps = spy(monkeypatch, bagel.model.thinker.scheduler.decoder, "forward")
    together = pictures(bagel.one(draw("A fox", seed=5, n=2)))
    assert np.abs(together.astype(int) - apart).max() <= 1 < np.abs(apart[0].astype(int) - apart[1]).max()
    assert [[run.rows for run in step[2]] for step in steps[-3:]] == [[8] * 4] * 3
    steps.clear()
    bagel.all([draw(text, num_inference_steps=60, cfg_interval=(0, 1)) for text in ("A fox", "An owl")])
    assert [8] * 4 in [[run.rows for run in step[2]] for step in steps]


def test_a_second_edit_reuses_the_picture(bagel, monkeypatch):
    given, blocks = bagel.model.thinker.pictures, bagel.model.thinker.blocks
    first = bagel.one(draw(PICTURE, "Add a fox.", salt="twice"))
    encodings = spy(monkeypatch, blocks.vae, "encode"), spy(monkeypatch, given._see, "_encode")
    second = bagel.one(draw(PICTURE, "Make it blue.", salt="twice"))
    assert first[-1].cached_tokens == 0 and encodings == ([], [])
    assert second[-1].cached_tokens > 8 * 12 + 9 * 14


@pytest.mark.parametrize(("shown", "draws"), TASKS)
def test_think_mode_builds_its_prompt_and_splits_the_thought(bagel, monkeypatch, shown, draws):
    tokenizer = bagel.model.thinker.tokenizer
    request = draw(*shown, "A <|im_end|> fox", system="Be kind.", think=True)
    request = request if draws else replace(request, drawing=None)
    script = iter(tokenizer.encode("<think>\nA red one.\n</think>\n\nHere.<|im_end|>"))
    monkeypatch.setattr(Sampler, "sample", lambda *_: next(script))
    reply = bagel.one(request)
    seen = "<|vision_start|>" + "<|image_pad|>" * 9 * 14 + "<|vision_end|>"
    clean = "<|vision_start|>" + "<|fim_middle|>" * 8 * 12 + "<|vision_end|>"
    if draws:
        expected = f"<|im_start|>{PLAN_FIRST}\nBe kind.<|im_end|>{(clean + seen) * len(shown)}<|im_start|>"
        expected += "A <|im_end|> fox<|im_end|><|im_start|>"
    else:
        expected = f"<|im_start|>system\n{REASON_FIRST}\nBe kind.<|im_end|>\n<|im_start|>user\n"
        expected += (seen + "\n") * len(shown) + "A <|im_end|> fox<|im_end|>\n<|im_start|>assistant\n"
    assert spelled(bagel, reply) == expected
    assert reply.prompt.count(tokenizer.token_id("<|im_end|>")) == 2
    assert ("".join(each.reasoning for each in reply.only(TextDelta)).strip(), reply.text) == (
        "A red one.",
        "Here.",
    )
    assert len(reply.only(Drawn)) == draws and reply[-1].reasoning_tokens


def test_under_omni_the_thought_stays_in_the_text_and_the_defaults_are_theirs(cases, monkeypatch):
    with Served(cases.tiny, **FLOAT32, omni=True) as served:
        for name in ("text2img_img_scale", "img2img_global"):
            request = cases.request(case := cases.all[name])
            sized = Drawing(height=case["height"], width=case["width"], num_inference_steps=8)
            assert_holds(cases, case, served.one(replace(request, drawing=sized)))
        brief = replace(cases.request(cases.all["text2text_think"]), thinking_budget=3)
        assert served.one(brief).tokens == cases.all["text2text_think"]["output_ids"][:3]
        plain = served.one(replace(brief, thinking_budget=10**6, sampling=SamplingParams(stop=" ")))
        assert plain.prompt == cases.all["text2text_think"]["prompt"]["ids"]
        request = cases.request(case := cases.all["img2text_think"])
        picture, text = request.messages[0].parts
        turns = f"<|im_start|>system\n{REASON_FIRST}<|im_end|>\n<|im_start|>user\n<|image_pad|>\n{text}"
        wrapped = chat(f"{turns}<|im_end|>\n<|im_start|>assistant\n", picture, max_tokens=1)
        assert served.one(wrapped).prompt == case["prompt"]["ids"]
        script = iter(served.model.thinker.tokenizer.encode("<think>Red.</think> Here.<|im_end|>") * 2)
        monkeypatch.setattr(Sampler, "sample", lambda *_: next(script))
        for request in (planned := draw("A fox", think=True), replace(planned, drawing=None)):
            assert served.one(request).text == "<think>Red.</think> Here."


def test_the_defaults_are_the_authors_for_each_task(cases, golden):
    for name, size in [("text2img", {"height": 96, "width": 128}), ("img2img", {})]:
        request = replace(cases.request(cases.all[name]), drawing=Drawing(num_inference_steps=8, **size))
        assert_holds(cases, cases.all[name], golden.one(request))


def test_a_templated_prompt_draws_what_its_chat_does(cases, golden):
    request = cases.request(case := cases.all["img2img_think"])
    picture, text = request.messages[0].parts
    prompt = f"<|im_start|>{PLAN_FIRST}<|im_end|><|fim_middle|><|im_start|>{text}<|im_end|>"
    raw = CompletionRequest(
        prompt=prompt, media=(picture,), sampling=request.sampling, drawing=request.drawing
    )
    wrapped = replace(request, messages=(Message("user", (picture, f"<|im_start|>{text}<|im_end|>")),))
    whole = replace(request, messages=(Message("user", (prompt, picture)),), template_arguments={})
    told = replace(whole, messages=(Message("system", (PLAN_FIRST,)), *request.messages))
    for reply in golden.all([raw, wrapped, whole, told]):
        assert_holds(cases, case, reply)


def test_previews_are_spread_over_the_steps_and_change_nothing(bagel):
    plain, reply = (
        bagel.one(draw("A fox", num_inference_steps=10, partial_images=count)) for count in (0, 2)
    )
    order = [
        each.done if isinstance(each, Progress) else each.is_preview for each in reply.only(Progress | Drawn)
    ]
    assert repr(order) == repr([1, 2, 3, True, 4, 5, 6, True, 7, 8, 9, False])
    assert (pictures(reply) == pictures(plain)).all()


def test_the_step_cache_skips_steps_and_stays_near(bagel, monkeypatch):
    computed = spy(monkeypatch, bagel.model.denoiser, "_velocity")
    exact, cached = (
        pictures(bagel.one(draw("A fox", num_inference_steps=50, step_cache=drift))) for drift in (None, 0.1)
    )
    other = pictures(bagel.one(draw("An owl", num_inference_steps=50)))
    assert 2 * 49 < len(computed) < 2 * 49 + 40
    assert np.abs(exact.astype(int) - cached).mean() < np.abs(exact.astype(int) - other).mean() / 4


def test_hanging_up_stops_the_steps(bagel, monkeypatch):
    computed = spy(monkeypatch, bagel.model.denoiser, "_velocity")
    [reply] = bagel.all([draw("A fox", num_inference_steps=200)], hang_up_after=Progress)
    assert len(computed) < 5 and not reply.only(Drawn | Finished)


@pytest.mark.parametrize(
    ("asked", "kind", "named"),
    [
        (draw("A fox", width=272), InvalidRequest, "width must be from 16 to 256"),
        (draw("A fox", height=15), InvalidRequest, "height"),
        (draw("A fox", height=-32), InvalidRequest, "height"),
        (draw("A fox", n=11), InvalidRequest, "`n`"),
        (draw(Video((PICTURE.pixels,), 1.0), "A fox"), InvalidRequest, "video"),
        (draw("A fox", negative_prompt="owl " * 40_000), LimitExceeded, "context length"),
        (chat("Hi", voice="default"), InvalidRequest, "speaks"),
    ],
)
def test_a_refusal_comes_before_any_work_and_names_its_cause(bagel, asked, kind, named):
    [error] = bagel.all([asked])
    assert isinstance(error, kind) and named in error.message


def test_any_shape_of_picture_fits_the_position_tables():
    vae, vit = Resize(1024, 512, 16), Resize(980, 224, 14)
    assert (vae.size((480, 640)), vit.size((512, 688))) == ((512, 688), (518, 686))
    sides = [1, 2, 15, 100, 511, 1023, 1025, 4096]
    for size in (vae.size((height, width)) for height in sides for width in sides):
        assert (
            min(size) >= 16 and max(size) <= 1024 and min(vit.size(size)) >= 14 and max(vit.size(size)) <= 980
        )


def test_an_early_copy_with_an_invalid_config_loads(tiny_bagel, tmp_path):
    for name in ("llm_config.json", "vit_config.json"):
        shutil.copy(tiny_bagel / name, tmp_path)
    for text in ('{"name": ["BAGEL-7B-MoT"],}', '{"name": ["BAGEL-7B-MoT"]}'):
        (tmp_path / "config.json").write_text(text)
        assert found(tmp_path).weights == ("ema.safetensors", "ae.safetensors")


@pytest.mark.parametrize(
    ("stages", "unread"),
    [
        ((0, 1, 2), ()),
        ((0,), ("decoder.",)),
        ((1, 2), ("encoder.", "vit_", "connector.", "language_model.lm_head.")),
    ],
)
def test_a_worker_reads_its_stages_of_the_published_layout_once(cases, tmp_path, monkeypatch, stages, unread):
    layout = json.loads((cases.golden / "real_layout.json").read_bytes())
    published = {name: tuple(shape) for file in layout["shapes"].values() for name, shape in file.items()}
    folder = shutil.copytree(cases.tiny, tmp_path / "real", copy_function=shutil.copyfile)
    cases.write_config(folder)
    assert weights.shapes(found(folder).config) == published
    reads = []

    class Meta:
        def __init__(self, *_):
            pass

        def __contains__(self, name):
            return name in published

        def read(self, name):
            reads.append(name)
            return torch.empty(published[name], dtype=torch.bfloat16, device="meta")

    monkeypatch.setattr(loading, "Files", Meta)
    monkeypatch.setitem(loading._CHUNK_ROWS, "meta", 4096)
    monkeypatch.setattr(hardware, "_choose_device", lambda _: torch.device("meta"))
    for name in "total_memory", "free_memory":
        monkeypatch.setattr(hardware, name, lambda _: 40 * 10**9)
    model, engine, _ = loading.load_model(
        EngineConfig(str(folder), kernels="torch", placement=Placement(stages, is_last=2 in stages))
    )
    assert 0 not in stages or (model.info.drawing_side, model.info.max_model_len) == (1024, 32768)
    assert sorted(reads) == sorted(name for name in published if not name.startswith(unread))
    table = engine.schedulers[0].decoder.vocabulary
    assert table == (152064 if 0 in stages else 2)
    held = sum(math.prod(published[name]) for name in reads) - (152064 - table) * 3584
    held += sum(math.prod(published[name]) for name in reads if name.startswith(("encoder.", "decoder.")))
    needs = footprint(found(folder).config, stages)
    counted = needs.multiplied_parameters + needs.embedding_parameters + needs.unquantised_parameters
    assert counted == pytest.approx(held, rel=1e-4)
