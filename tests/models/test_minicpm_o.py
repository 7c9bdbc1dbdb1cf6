"""MiniCPM-o against its authors' outputs on a tiny checkpoint, and where those say nothing."""

import asyncio
import shutil
import weakref
from collections import defaultdict
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from antiphon.engine.kv import Kv
from antiphon.engine.scope import Scope
from antiphon.engine.span import Span
from antiphon.kernels.reference import TorchBackend, TorchOps
from antiphon.loader import hardware
from antiphon.loader.dummy import RandomTensors
from antiphon.loader.hub import Source, weight_files
from antiphon.models.minicpm_o import features
from antiphon.models.minicpm_o.audio_encoder import StreamEncoder
from antiphon.models.minicpm_o.duplex import Duplex
from antiphon.models.minicpm_o.playing import Manner
from antiphon.models.minicpm_o.shapes import shapes, token2wav_shapes
from antiphon.models.minicpm_o.talker import Speech, settle
from antiphon.models.minicpm_o.talking import TalkerState
from antiphon.models.minicpm_o.token2wav import _Chunk
from antiphon.models.minicpm_o.weights import Pickled
from antiphon.models.minicpm_o.window import Forgetting
from antiphon.nn.checkpoint import Files
from antiphon.nn.whisper_encoder import LogMel
from antiphon.protocol.duplex import DuplexRequest, Unit, Window
from antiphon.protocol.errors import InvalidRequest, LimitExceeded, LoadError
from antiphon.protocol.events import AudioDelta, Finished
from antiphon.protocol.parts import Audio, Message, Picture, Video
from antiphon.protocol.requests import CompletionRequest
from antiphon.protocol.sampling import SamplingParams
from benchmarks.inputs.minicpm_cases import SOUND_TOLERANCE, Cases
from tests.models.served import FLOAT32, Served, chat
from tests.references.media import patches, tones

SILENCE = Unit(np.zeros(16_000, np.float32), is_speech=False)


@pytest.fixture(scope="module")
def cases(shared):
    return Cases(shared / "models/minicpm-o")


@pytest.fixture(scope="module")
def golden(cases):
    """The checkpoint that the goldens were made with."""
    with Served(cases.tiny, **FLOAT32) as served:
        yield served


@pytest.fixture(scope="module")
def served(tiny_minicpm_o):
    with Served(tiny_minicpm_o, **FLOAT32) as served:
        yield served


@pytest.fixture
def spoken(monkeypatch):
    """For each `Speech`'s cache, its groups' conditions and codes."""
    groups, say = defaultdict(list), Speech.say

    async def watched(self, condition, least, most):
        groups[self.kv].append((condition, codes := []))
        async for code in say(self, condition, least, most):
            codes.append(code)
            yield code

    monkeypatch.setattr(Speech, "say", watched)
    return groups


def close(ours, theirs, tolerance):
    torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=tolerance)


def run(served, *scenarios):
    async def scoped(scenario):
        async with Scope() as scope:
            return await scenario(scope)

    async def together():
        return await asyncio.gather(*map(scoped, scenarios))

    results = served._runner.run(together())
    assert served.host.load().pages_held == 0
    return results


class Watched(Duplex):
    """Keeps each unit's reaction, its first logits and the cache's length after it."""

    @classmethod
    def holding(cls, served, request, units):
        async def scenario(scope):
            talker = served.model.talking.talker.scheduler
            self = cls(served.model.thinker, scope, request)
            self.context = await self.open(request.voice_sample)
            self.reactions, self.logits, self.lengths = [], [], []

            async def fed():
                for unit in units:
                    self.logits.append([])
                    yield unit
                    self.lengths.append(len(self.kv))
                    assert self.kv.next_position == len(self.kv)
                    self.speech = next((kv for kv in scope.caches if kv._scheduler is talker), None)

            groups = self.groups(fed())
            if request.speaks:
                params = settle(SamplingParams(temperature=request.temperature), request.seed)
                await served.model.talking(
                    scope, TalkerState(params, Manner(request.voice_sample), True), groups, self
                )
            self.reactions += [group.reaction async for group in groups]
            return self

        return scenario

    async def send(self, reaction):
        self.reactions.append(reaction)

    def _choose(self, logits, tokens):
        self.logits[-1].append(logits)
        return super()._choose(logits, tokens)


def test_every_chat_golden_holds_in_a_batch_and_spoken_ones_alone(golden, cases, spoken):
    requests = [cases.chat_request(case) for case in cases.chat.values()]
    requests = [replace(each, sampling=replace(each.sampling, logprobs=0)) for each in requests]
    together = golden.all(requests)
    for case, request, batched in zip(cases.chat.values(), requests, together, strict=True):
        spoken.clear()
        alone = golden.one(request) if request.voice else batched  # Most of its prompt is cached.
        tensors = load_file(cases.folder / case["tensors"])
        for reply in (alone, batched):
            assert (reply.prompt, reply.tokens) == (case["prompt_ids"], case["output_ids"]), case["name"]
            assert (reply.text, reply[-1].reason) == (case["text"], case["finish_reason"])
        scores = [each.logprob for delta in batched[1:] for each in getattr(delta, "logprobs", ())]
        expected = tensors["logits"].log_softmax(1).max(1).values
        close(scores[:3], expected[:3], 5e-3)
        if request.voice:
            [[(condition, codes)]] = spoken.values()
            close(condition, tensors["tts_condition"], 5e-4)
            assert codes == case["speech_tokens"]
            assert len(alone.samples) == 960 * len(codes)
            assert np.array_equal(alone.samples, batched.samples)


def test_media_rows_match(golden, cases):
    for case in cases.chat.values():
        if (expected := load_file(cases.folder / case["tensors"]).get("media_embeds")) is not None:

            async def rows(scope, case=case):
                spans = golden.model.thinker.render(scope, cases.chat_request(case)).spans
                return torch.cat([await span.embeds.compute() for span in spans if span.embeds])

            close(run(golden, rows)[0], expected, 5e-4)


def test_streamed_audio_rows_match_past_the_slide_and_the_reset(golden, cases):
    case = cases.duplex["long"]

    async def rows(scope):
        encoder = StreamEncoder(golden.model.thinker.audio_encoder, scope)
        return [await encoder.encode(unit.samples) for unit in cases.units(case)]

    tensors = load_file(cases.folder / case["tensors"])
    for index, ours in enumerate(run(golden, rows)[0]):
        close(ours, tensors[f"unit{index}.audio_embeds"], 5e-4)


def test_every_duplex_golden_holds_in_one_batch(golden, cases, spoken):
    held = run(
        golden,
        *(
            Watched.holding(golden, cases.duplex_request(case), cases.units(case))
            for case in cases.duplex.values()
        ),
    )
    for case, ours in zip(cases.duplex.values(), held, strict=True):
        tensors, groups = load_file(cases.folder / case["tensors"]), iter(spoken[ours.speech])
        assert ours.context == case["context_ids"]
        assert ours.lengths == [unit["cache_len"] for unit in case["units"]], case["name"]
        for index, (unit, reaction) in enumerate(zip(case["units"], ours.reactions, strict=True)):
            assert list(reaction.token_ids) == unit["output_ids"][:-1], (case["name"], index)
            assert reaction.decision == ("forced_listen" if unit["forced_listen"] else unit["decision"])
            assert (reaction.text, reaction.ends_turn) == (unit["text"], unit["end_of_turn"])
            if picks := len(unit["picked_ids"]):
                close(np.stack(ours.logits[index][:picks]), tensors[f"unit{index}.logits"], 5e-3)
            if "speech_tokens" in unit:
                condition, codes = next(groups)
                close(condition, tensors[f"unit{index}.tts_condition"], 5e-4)
                assert codes == unit["speech_tokens"]
                made = sum(call["samples"] for call in unit["vocoder_calls"])
                assert len(reaction.samples) == (made if unit["end_of_turn"] else max(made, 24_000))


def test_a_voices_features_match(golden, cases):
    expected, token2wav = (
        load_file(cases.folder / "token2wav_inputs.safetensors"),
        golden.model.talking.playing.token2wav,
    )
    samples, voice = token2wav.voices.default_sample.samples, token2wav.voices.default
    close(LogMel(128)(samples).T, expected["tokenizer_mel"], 1e-3)
    close(features.speaker_bank(torch.tensor(samples)), expected["speaker_fbank"], 5e-3)
    close(voice.speaker, expected["speaker_embedding"], 1e-3)
    close(voice.mel, expected["prompt_mel"], 5e-3)
    assert voice.codes == expected["prompt_tokens"].tolist()


def test_both_token2wav_goldens_hold(golden, cases):
    for name in cases.token2wav:
        assert (
            golden._runner.run(cases.token2wav_error(golden.model.talking.playing.token2wav, name))
            <= SOUND_TOLERANCE
        )


def test_both_token2wav_goldens_hold_on_the_kernels(cases):
    with Served(cases.tiny) as served:
        test_both_token2wav_goldens_hold(served, cases)


def test_the_streamed_golden_holds_when_its_steps_are_replayed(cases, monkeypatch):
    """The tape refuses any wait for the device. Norms are torch's, since interpreting Triton's is slow."""
    pytest.importorskip("triton")
    from antiphon.kernels.gpu import backend, graphs
    from tests.gpu.tape import Tape

    replays, backends = [], [TorchBackend(torch.device("cpu"), torch.float32)]

    class Counting(Tape):
        def record(self, run):
            outputs, replay = super().record(run)
            return outputs, lambda: replays.append(len(outputs)) or replay()

    monkeypatch.setattr(graphs, "Recorder", Counting)
    monkeypatch.setattr(graphs, "_HEIGHTS", [1])
    monkeypatch.setattr(backend, "GpuOps", lambda device, layout, **_: TorchOps(device, layout))
    backends.append(backend.GpuBackend(backends[0].device, torch.float32, records=True))
    monkeypatch.setattr(hardware, "choose_backend", lambda *_: backends.pop(0))  # Token2wav's is the second.
    monkeypatch.setattr("antiphon.models.minicpm_o.token2wav.choose_backend", hardware.choose_backend)
    with Served(cases.tiny, **FLOAT32) as taped:
        assert (
            taped._runner.run(cases.token2wav_error(taped.model.talking.playing.token2wav, "stream"))
            <= SOUND_TOLERANCE
        )
    calls = -(-len(cases.token2wav["stream"]["tokens"]) // 25)
    assert replays.count(3) == 10 * calls and 1 in replays  # The solver's steps, and HiFT's filter


def test_random_weights_have_the_checkpoints_shapes_and_need_none_of_its_files(cases, tmp_path):
    ignored = shutil.ignore_patterns("*.safetensors*", "*.pt", "*.onnx")
    folder = shutil.copytree(cases.tiny, tmp_path / "model", ignore=ignored)
    with Served(folder, load_format="dummy", max_model_len=256, **FLOAT32) as dummy:
        later = (SamplingParams(min_tokens=3, max_tokens=3),)
        request = chat(Audio(cases.stream[0]), voice="default", max_tokens=2, logit_bias={64: 100})
        samples = dummy.one(replace(request, later_stages=later)).samples
    assert len(samples) == 3 * 960 and np.isfinite(samples).all()
    real, assets = Files(weight_files(cases.tiny)), folder / "assets/token2wav"
    random = RandomTensors(
        Source(str(folder)).config, TorchBackend(torch.device("cpu"), torch.float32), shapes
    )
    unused = ("tts.projector_spk", "tts.model.embed_tokens")
    for name in (name for name in real._homes if not name.startswith(unused)):
        assert random.read(name).shape == real.read(name).shape, name
    listed = token2wav_shapes(yaml.load((assets / "flow.yaml").read_bytes(), yaml.BaseLoader)["flow"])
    stored = Pickled(cases.tiny / "assets/token2wav/flow.pt") | Pickled(
        cases.tiny / "assets/token2wav/hift.pt"
    )
    wrong = {name for name in stored if "original0" not in name and listed[name] != stored[name].shape}
    assert all(name.startswith("f0_predictor") for name in wrong)  # The tiny one's alone is narrower.


def test_streams_that_are_vocoded_together_sound_as_they_do_alone(served):
    token2wav, random = served.model.talking.playing.token2wav, np.random.default_rng(0)
    voice = token2wav.voices.default
    voices = [voice, replace(voice, codes=voice.codes[::-1], speaker=-voice.speaker, primed={}), voice]
    memories = [{}] * 3
    for count, last in enumerate([(False, False, False), (False, False, False), (True, True, False)]):
        codes = random.integers(6561, size=(3, 28)).tolist()
        calls = list(map(_Chunk, voices, codes, last, memories, [count] * 3))
        memories, sounds = zip(*token2wav._run_calls(calls), strict=True)
        for call, sound in zip(calls, sounds, strict=True):
            np.testing.assert_allclose(sound, token2wav._run_calls([call])[0][1], rtol=0, atol=5e-3)


def test_the_older_spelling_of_normalised_weights_loads_alike(cases, tmp_path):
    path = cases.tiny / "assets/token2wav/hift.pt"
    renamed = {
        "generator."
        + name.replace("parametrizations.weight.original", "weight_#")
        .replace("#0", "g")
        .replace("#1", "v"): tensor
        for name, tensor in torch.load(path).items()
    }
    torch.save(renamed, tmp_path / "hift.pt")
    assert torch.equal(*(Pickled(each).read("ups.1.weight") for each in (tmp_path / "hift.pt", path)))


def test_streamed_speech_is_made_in_groups_of_ten_tokens(served, spoken):
    request = chat("Hi", voice="default", max_tokens=23, logit_bias={64: 100})
    later = (SamplingParams(temperature=0),)
    reply = served.one(replace(request, is_streamed=True, later_stages=later))
    [groups] = spoken.values()
    assert [len(condition) for condition, _ in groups] == [11, 11, 5]
    assert len(reply.samples) >= 960 * sum(len(codes) for _, codes in groups) > 0
    assert isinstance(reply[-1], Finished) and not reply[-1].speech_was_stopped
    served.all([replace(request, is_streamed=True)], hang_up_after=AudioDelta)


def test_a_voice_comes_from_a_sample_or_else_the_system_message(served):
    other, request = Audio(tones(2, seed=1)), chat("Hi", voice="default")
    request = replace(request, later_stages=(SamplingParams(temperature=0, max_tokens=5),))
    told = replace(request, messages=(Message("system", (other,)), *request.messages))
    default = served.model.talking.playing.token2wav.voices.default_sample
    samples = [None, default, other]
    plain, same, cloned, *after_system = served.all(
        [replace(each, voice_sample=sample) for each in (request, told) for sample in samples]
    )
    assert np.array_equal(plain.samples, same.samples) and not np.array_equal(plain.samples, cloned.samples)
    shown, overruled, named = (reply.samples for reply in after_system)
    assert np.array_equal(shown, named) and not np.array_equal(shown, overruled)


def test_prompts_of_every_kind(golden, cases):
    case, spell = cases.chat["image_first"], golden.model.thinker.tokenizer.encode
    picture, text = cases.chat_request(case).messages[0].parts
    raw = f"<|im_start|>user\n(<image>./</image>){text}<|im_end|>\n<|im_start|>assistant\n"
    raw += "<think>\n\n</think>\n\n"
    sounding = Video((picture.pixels,) * 2, 2, Audio(cases.stream[:2].ravel()))
    clips = [Audio(cases.stream[0, :count]) for count in (1, 1281, 1281, 1281)]
    completion, unmarked, typed, thinking, video, _, _ = replies = golden.all([
        CompletionRequest(prompt=raw, media=(picture,), sampling=SamplingParams(max_tokens=1)),
        CompletionRequest(prompt="No mark", media=(picture,)),
        chat(picture, "<|image_pad|><|audio|><unk><|listen|>", max_tokens=1),
        replace(chat("Hi", max_tokens=1), template_arguments={"enable_thinking": True}),
        chat(sounding, max_tokens=1),
        chat(*clips, max_tokens=1),
        chat(Picture(np.zeros((1, 4096, 3), np.uint8)), max_tokens=1),
    ])  # fmt: skip
    assert completion.prompt == case["prompt_ids"]
    assert [reply for reply in replies if isinstance(reply, Exception)] == [unmarked]
    assert isinstance(unmarked, InvalidRequest)
    assert typed.prompt.count(*spell("<unk>")) == 64 and spell("<|listen|>")[0] not in typed.prompt
    assert spell("</think>")[0] not in thinking.prompt
    assert video.prompt.count(*spell("<unk>")) == 2 * (64 + 10)


@pytest.mark.parametrize("opening", ["", "  ", "Tell me about tea to me.", "请介绍一下茶。"])
def test_an_opening_is_answered_in_silence_and_then_the_model_listens(served, opening):
    request = DuplexRequest(opening=opening, speaks=False, temperature=0, listening_units=1)
    [ours] = run(served, Watched.holding(served, request, [SILENCE] * 12))
    speaking = [reaction for reaction in ours.reactions if reaction.decision == "speak"]
    assert bool("".join(reaction.text for reaction in speaking)) == bool(opening.strip())
    assert [reaction.ends_turn for reaction in reversed(speaking)] == [
        index == 0 for index in range(len(speaking))
    ]
    assert ours.reactions[-1].decision == "forced_listen"


@pytest.mark.parametrize("is_speech", [False, True])
def test_only_speech_lets_a_turn_go_on_past_its_end(served, is_speech):
    script = [*map(served.model.thinker.token, ("<|speak|>", "<|turn_eos|>")), 64]

    class Scripted(Watched):
        def _choose(self, logits, tokens):
            wanted = [*script, self._end_unit][len(tokens)]
            return super()._choose(np.float32(np.arange(len(logits)) == wanted), tokens)

    request = DuplexRequest(opening="Hello", speaks=False, temperature=0)
    [ours] = run(served, Scripted.holding(served, request, [replace(SILENCE, is_speech=is_speech)]))
    [reaction] = ours.reactions
    assert (reaction.decision, reaction.ends_turn, bool(reaction.text)) == ("speak", not is_speech, is_speech)


def test_a_turn_that_is_cut_short_leaves_no_speech_behind(golden, cases):
    case = cases.duplex["seeded"]
    units = [SILENCE, replace(SILENCE, must_listen=True), SILENCE]
    [ours] = run(golden, Watched.holding(golden, cases.duplex_request(case), units))
    assert [reaction.decision for reaction in ours.reactions] == ["speak", "forced_listen", "forced_listen"]
    assert len(ours.speech) == 0


def test_a_long_turn_goes_on_from_its_last_group(served):
    async def scenario(scope):
        talker, lengths = served.model.talking.talker, []
        speech = Speech(talker, scope, SamplingParams(temperature=0))
        for _ in range(3):
            assert len([code async for code in speech.say(torch.ones(1500, 64), 2, 2)]) == 2
            lengths.append(len(speech.kv))
        return lengths

    assert run(served, scenario) == [[1501, 3003, 3003]]


def test_the_native_kernels_serve_it_within_a_small_context(tiny_minicpm_o):
    with Served(tiny_minicpm_o, max_model_len=256) as small:
        request = chat(Picture(patches(60, 80)), "What is this?", voice="default", seed=1)
        alone, batched = small.one(request), small.all([replace(request, cache_salt="new")] * 2)[1]
        assert alone.tokens == batched.tokens and np.array_equal(alone.samples, batched.samples)
        units = [Unit(second) for second in tones(20).reshape(20, -1)]
        windows = Window("basic", 150, 100), Window("context", units=3, memory_tokens=30)
        held = run(
            small,
            *(
                Watched.holding(small, DuplexRequest(speaks=False, temperature=0, window=each), units)
                for each in windows
            ),
        )
        assert all(any(reaction.text for reaction in ours.reactions[-10:]) for ours in held)
        with pytest.raises(LimitExceeded, match="sliding_window_mode"):
            run(small, Watched.holding(small, DuplexRequest(speaks=False), units))


def test_a_long_memory_is_shifted_and_not_computed_again(served, monkeypatch):
    """The first layer's keys follow from tokens and positions alone, so a fresh cache must have the same."""
    scheduler, feed, fed = served.model.thinker.scheduler, Kv.feed, []

    def keys(kv):
        return scheduler.decoder.store.keys[0, kv._sequence.pages].transpose(1, 2).flatten(0, 1)[: len(kv)]

    def counted(kv, *spans, **options):
        fed.append(sum(len(span.tokens) for span in spans))
        return feed(kv, *spans, **options)

    async def scenario(scope):
        kv, fresh, said = Kv(scheduler, scope), Kv(scheduler, scope), []
        await kv.feed(Span([1, 2, 3]))
        forgetting = Forgetting(kv, Window("context", units=1, memory_tokens=100), [3], [4, 5])
        for start in range(10, 220, 7):
            said += (unit := [*range(start, start + 7)])
            await kv.feed(Span([6, *unit]))
            forgetting.add(8, unit)
            await forgetting.evict()
        remembered = len(kv) - 13
        assert 88 <= remembered <= 100 and max(fed) <= 10 and kv.next_position == len(kv)
        await fresh.feed(Span([1, 2, 4, 5, *said[-7 - remembered : -7], 3, 6, *unit]))
        close(keys(kv), keys(fresh), 1e-3)

    monkeypatch.setattr(Kv, "feed", counted)
    run(served, scenario)


def test_a_frame_is_let_go_once_it_is_seen(served):
    async def scenario(scope):
        frame = np.zeros((720, 1280, 3), np.uint8)
        spans, kept = served.model.thinker.vision_encoder.spans(scope, frame, 1), weakref.ref(frame)
        del frame
        await spans[1].embeds.compute()
        return kept()

    assert run(served, scenario)[0] is None


@pytest.mark.parametrize("codec", ["pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le"])
def test_a_default_voice_is_read_in_any_usual_kind_of_wav(codec, tmp_path):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, (1, 2002), np.int16)
    frame = av.AudioFrame.from_ndarray(samples, "s16", "stereo")
    frame.sample_rate = 16_000
    with av.open(tmp_path / "voice.wav", "w") as file:
        stream = file.add_stream(codec, 16_000, layout="stereo")
        file.mux([*stream.encode(frame), *stream.encode()])
    expected = samples.reshape(-1, 2).mean(axis=1) / 2**15
    assert np.array_equal(features.read_wave(tmp_path / "voice.wav").samples, expected)


def test_a_missing_asset_is_named(tiny_minicpm_o, tmp_path):
    shutil.copytree(tiny_minicpm_o, tmp_path / "model", ignore=shutil.ignore_patterns("campplus.onnx"))
    with pytest.raises(LoadError, match=r"campplus\.onnx"):
        Served(tmp_path / "model", **FLOAT32)
