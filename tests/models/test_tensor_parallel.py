"""A decoder that is split among processes, against the same one whole."""

import json
import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from transformers import AutoConfig

from antiphon.engine.engine import Engine
from antiphon.generation import language_model
from antiphon.kernels.paged import Run
from antiphon.kernels.reference import TorchBackend
from antiphon.loader import hardware, ranks, sizing
from antiphon.loader.hub import Source, weight_files
from antiphon.loader.materials import Materials
from antiphon.models.qwen3_omni import model as qwen3_omni
from antiphon.nn.checkpoint import Checkpoint, Files
from antiphon.nn.llama import load_decoder
from antiphon.nn.parallel.group import RankGroup
from antiphon.nn.parallel.shard import Shard
from antiphon.plugin import decoder_footprint
from antiphon.protocol.config import EngineConfig, Placement
from antiphon.protocol.errors import LoadError, OutOfMemory
from antiphon.protocol.events import TextDelta
from antiphon.protocol.parts import Picture
from antiphon.text.tokenizer import Tokenizer
from tests.engine.test_rows import step
from tests.models import test_bagel, test_minicpm_o, test_quantised
from tests.models.served import FLOAT32, Served, chat
from tests.models.shortage import set_short
from tests.models.spread import Spread
from tests.models.test_minicpm_o import spoken  # noqa: F401
from tests.models.test_quantised import kept, original  # noqa: F401
from tests.models.test_qwen3_omni import published_shapes
from tests.models.test_text_models import EXPERTS, prompt_logprobs
from tests.tiny import save_text_model

slow = pytest.mark.slow
ONE_KV_HEAD = {"num_attention_heads": 4, "num_key_value_heads": 1}
UNEVEN = {"num_attention_heads": 9, "num_key_value_heads": 3}


@contextmanager
def split(folder, size=2, **flags):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    with (
        mock.patch.dict(os.environ, PYTHONPATH=path),
        Served(folder, tensor_parallel_size=size, **flags) as served,
    ):
        try:
            yield served
        finally:
            decoder_of(served).followers.dismiss()


def decoder_of(served):
    return served.engine.schedulers[0].decoder


@pytest.fixture(scope="module", params=["dense and uneven", "experts and one KV head"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "dense and uneven":
        save_text_model(folder, "llama", attention_bias=True, mlp_bias=True, **UNEVEN)
    else:
        save_text_model(folder, "qwen3_moe", **EXPERTS | ONE_KV_HEAD)
    with Served(folder, **FLOAT32) as whole, split(folder, **FLOAT32) as parts:
        yield whole, parts


def test_two_ranks_give_the_logits_and_tokens_of_one(pair):
    torch.testing.assert_close(*map(prompt_logprobs, pair), rtol=0, atol=1e-4)
    # Their choices and their prefixes part in the middle of a page, which is then copied.
    requests = [chat("The same start, " + end, max_tokens=20, n=2) for end in ("then this", "and that")]
    for request in requests:
        expected, got = (served.one(request) for served in pair)
        assert got.tokens == expected.tokens
    assert got[-1].cached_tokens % 16


def test_the_ranks_listen_on_loopback_only(pair):
    [follower] = decoder_of(pair[1]).followers.processes
    hosts = {link.laddr.ip for link in psutil.Process(follower.pid).net_connections()}
    assert hosts and hosts <= {"127.0.0.1", "::1"}


def test_every_rank_edits_gives_and_takes_its_rows(pair):
    results, last = [], min(served.engine.schedulers[0].pool.size for served in pair) - 1
    here, there = [last, last - 1, last - 2], [last - 3, last - 4]  # Far from the prefix cache's
    for decoder in map(decoder_of, pair):
        step(decoder, here, 0, range(10, 47))
        decoder.move(here, range(9, 37), 3)
        decoder.turn(here, range(3, 31), -6)
        rows = decoder.read_rows(here, 31)
        decoder.write_rows(there, *rows)
        results.append((rows, step(decoder, there, 31, [8])))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@contextmanager
def short_of_memory(served, rank):
    def switch(is_short):
        ours, theirs = (partial(set_short, is_short and rank == each) for each in (0, 1))
        decoder_of(served).followers.alongside(theirs, ours)

    switch(True)
    try:
        yield
    finally:
        switch(False)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_step_that_fails_on_one_rank_fails_only_its_request(pair, rank):
    (whole, parts), short = pair, chat("Hi", max_tokens=8, cache_salt=str(rank))
    long = chat("Hi" * 100, max_tokens=8, cache_salt=str(rank))
    with short_of_memory(parts, rank):
        before, failed, after = parts.all([short, long, short])
    assert isinstance(failed, OutOfMemory)
    assert before.tokens == after.tokens == whole.one(short).tokens
    assert parts.one(long).tokens == whole.one(long).tokens


def test_a_step_that_fails_leaves_its_rows_for_another_try(pair):
    decoder, places = decoder_of(pair[1]), np.arange(101)
    rows, last = torch.ones(101, decoder.width), pair[1].engine.schedulers[0].pool.size
    with short_of_memory(pair[1], 0), pytest.raises(RuntimeError, match="out of memory"):
        decoder.forward(rows, places, [Run(range(last - 7, last), 0, 101)], 0 * places, places + 1)
    assert (rows == 1).all()


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (2, {"quantization": "int8"}),
        pytest.param(4, {"quantization": "int8"}, marks=slow),
        pytest.param(2, {"quantization": "int4"}, marks=slow),
        pytest.param(2, {"dtype": "bfloat16"}, marks=slow),
    ],
)
def test_fewer_bits_lose_no_more_when_split_and_integers_repeat_exactly(tmp_path, size, flags):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    save_text_model(tmp_path, "qwen3_moe", mlp_only_layers=[0], **EXPERTS | heads)
    with (
        Served(tmp_path, **FLOAT32) as exact,
        Served(tmp_path, **flags) as whole,
        split(tmp_path, size, **flags) as parts,
    ):
        truth = prompt_logprobs(exact)
        unsplit, ours = ((prompt_logprobs(each) - truth).abs().median() for each in (whole, parts))
        assert ours < 1.25 * unsplit
        if "quantization" in flags:
            requests = [chat("Go on" * count, max_tokens=6, logprobs=0) for count in (1, 4, 30)]
            alone = [parts.one(replace(each, cache_salt="alone")).only(TextDelta) for each in requests]
            assert [reply.only(TextDelta) for reply in parts.all(requests)] == alone


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_give_the_logits_and_tokens_of_one(tmp_path):
    save_text_model(tmp_path, "qwen3_moe", mlp_only_layers=[0], **EXPERTS)
    flags = FLOAT32 | {"device": "cuda"}
    with Served(tmp_path, **flags) as whole, split(tmp_path, **flags) as parts:
        test_two_ranks_give_the_logits_and_tokens_of_one((whole, parts))


def shards(folder, bits, size=2):
    backend = TorchBackend(torch.device("cpu"), torch.float32, True, bits)
    checkpoint = Checkpoint(Files(weight_files(folder)), backend, is_split=True)
    unread = load_decoder(checkpoint, "model", Source(str(folder)).config, 64)
    return [
        Shard(unread, checkpoint.opener()(backend), RankGroup(rank, size))._weights for rank in range(size)
    ]


def test_published_int4_weights_are_cut_without_loss(original, tmp_path):  # noqa: F811
    """The experts' cut goes through a group."""
    quantised, plain = test_quantised.publish(original, tmp_path, "awq")
    whole = test_quantised.load(plain, test_quantised.FLOAT).layers
    for index, parts in enumerate(zip(*(each.layers for each in shards(quantised, 4)), strict=True)):
        down = torch.cat([part.mlp.down.matrix(-1) for part in parts], dim=1)
        gate_up = torch.cat([part.mlp.gate_up.matrix(-1).unflatten(0, (2, -1)) for part in parts], dim=1)
        assert torch.equal(down, whole[index].mlp.down.matrix(-1))
        assert torch.equal(gate_up.flatten(0, 1), whole[index].mlp.gate_up.matrix(-1))


def test_the_weight_cache_keeps_each_ranks_cut_apart(kept, monkeypatch):  # noqa: F811
    def start():
        return [test_quantised.matrices(each) for each in shards(kept.source.parent, 4)]

    whole, _ = kept.start()
    written, read = start(), start()
    assert len(list(kept.root.glob("*/*.safetensors"))) == 9 + 2 * 8
    torch.testing.assert_close(kept.start()[0], whole, rtol=0, atol=0)
    monkeypatch.setenv("ANTIPHON_WEIGHT_CACHE", "off")
    torch.testing.assert_close([written, read], [start()] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("queries", "keys", "expected"),
    [(15, 5, [(9, 3), (6, 2)]), (15, 5, [(6, 2), *[(3, 1)] * 3]), (8, 2, [(2, 1)] * 4), (8, 4, [(4, 2)] * 2)],
)
def test_sizing_counts_the_heads_that_each_rank_holds(tmp_path, queries, keys, expected):
    heads = {"num_attention_heads": queries, "num_key_value_heads": keys}
    save_text_model(tmp_path, "qwen3", intermediate_size=128, **heads)
    size, config = len(expected), Source(str(tmp_path)).config
    layers = [each.layers for each in shards(tmp_path, 8, size)]
    assert [(first.heads.queries, first.heads.keys) for first, _ in layers] == expected
    for device, held in ("cuda", layers[0]), ("cpu", [*chain(*layers)]):
        whole, flags = decoder_footprint(config), EngineConfig(tensor_parallel_size=size)
        [share] = ranks.shares([whole], flags, torch.device(device))
        linears = [(x.attention.qkv, x.attention.output, x.mlp.gate_up, x.mlp.down) for x in held]
        assert share.int4_parameters == sum(each.inputs * each.outputs for each in chain(*linears))
        assert share.cache_values_per_token == sum(2 * each.heads.keys * each.heads.size for each in held)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"tensor_parallel_size": 4}, "4 does not divide 6 heads and 2 KV heads: use one of 1, 2, 6"),
        ({"tensor_parallel_size": 2, "model_impl": "transformers"}, "cannot split a model that transformers"),
    ],
)
def test_what_cannot_be_split_is_refused(tiny_llama, flags, complaint):
    with pytest.raises(LoadError, match=complaint):
        Served(tiny_llama, **flags)


@pytest.mark.parametrize(
    ("devices", "complaint"),
    [((), r"needs the GPUs \[1, 2\], but torch finds only 2"), ((1, 1), "needs 2 different GPUs")],
)
def test_too_few_gpus_are_refused(monkeypatch, devices, complaint):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(LoadError, match=complaint):
        ranks.devices(
            EngineConfig(tensor_parallel_size=2, placement=Placement(devices=devices)), torch.device("cuda:1")
        )


@pytest.fixture
def full_size(shared):
    settings = json.loads((shared / "models/qwen3-omni/full-size-config.json").read_bytes())
    return AutoConfig.for_model(settings.pop("model_type"), **settings)


def sized_for_48_gb(config, size, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in "total_memory", "free_memory":
        monkeypatch.setattr(hardware, name, lambda _: 47 * 10**9)
    flags = EngineConfig(device="cuda", kernels="torch", tensor_parallel_size=size)
    return sizing.choose("it", [qwen3_omni.footprint(config)], flags, 1, [None])


def test_full_size_qwen3_omni_keeps_bfloat16_on_two_cards_of_48_gb(full_size, monkeypatch):
    assert sized_for_48_gb(full_size, 1, monkeypatch)[0].quantized
    backend, [size] = sized_for_48_gb(full_size, 2, monkeypatch)
    assert (backend.quantized, backend.dtype) == (False, torch.bfloat16)
    assert size.context > 20_000


@slow
def test_a_rank_of_full_size_qwen3_omni_holds_what_sizing_counts(shared, full_size, monkeypatch):
    shapes, held = published_shapes(full_size), []

    class Empty:
        __contains__ = shapes.__contains__

        def read(self, name):
            return torch.empty(shapes[name], dtype=torch.bfloat16, device="meta")

    def to(tensor, *arguments, move=torch.Tensor.to, **options):
        held.append(
            tensor.nbytes * options.get("copy", False)
        )  # Every weight is copied out of its file once.
        return move(tensor, *arguments, **options)

    def first_shard(materials, weights):
        return Shard(weights, materials.checkpoint.opener()(backend), RankGroup(0, 2))

    backend, tiny = TorchBackend(torch.device("meta"), torch.bfloat16), shared / "models/qwen3-omni/tiny"
    checkpoint, flags = Checkpoint(Empty(), backend, is_split=True), EngineConfig(tensor_parallel_size=2)
    monkeypatch.setattr(language_model, "decoder_of", first_shard)
    monkeypatch.setattr(torch.Tensor, "to", to)
    qwen3_omni.load(
        Materials("it", tiny, full_size, Tokenizer(tiny), checkpoint, Engine(8, 256), 512, 512, flags)
    )
    [share] = ranks.shares([qwen3_omni.footprint(full_size)], flags, backend.device)
    assert sum(held) == pytest.approx(sizing.weight_bytes(share, backend), rel=0.03)


@slow
def test_minicpm_o_keeps_its_goldens(shared, spoken):  # noqa: F811
    cases = test_minicpm_o.Cases(shared / "models/minicpm-o")
    with split(cases.tiny, **FLOAT32) as served:
        test_minicpm_o.test_every_chat_golden_holds_in_a_batch_and_spoken_ones_alone(served, cases, spoken)
        test_minicpm_o.test_every_duplex_golden_holds_in_one_batch(served, cases, spoken)


@slow
def test_bagel_keeps_its_goldens_even_after_a_drawing_step_has_failed(shared):
    cases = test_bagel.Cases(shared / "models/bagel")
    with split(cases.tiny, **FLOAT32) as served:
        with short_of_memory(served, 1), pytest.raises(OutOfMemory):
            served.one(test_bagel.draw("A cat", height=192, width=192))
        for case in cases.all.values():
            test_bagel.assert_holds(cases, case, served.one(cases.request(case)))


@slow
def test_bagels_split_cache_moves_to_a_denoiser_that_is_whole(shared):
    cases = test_bagel.Cases(shared / "models/bagel")
    drawn = [case for case in cases.all.values() if "image" in case]
    with Spread(cases.tiny, tensor_parallel_size=2, devices={0: (0, 1), 1: (2,)}, **FLOAT32) as spread:
        replies = spread.all(map(cases.request, drawn))
        spread.engines[0].schedulers[0].decoder.followers.dismiss()
    for case, reply in zip(drawn, replies, strict=True):
        assert cases.pixel_error(case, test_bagel.pictures(reply)[0]) <= 1, case["id"]


@slow
def test_smolvlm_sees_the_same(published, shared):
    folder = published("HuggingFaceTB/SmolVLM-500M-Instruct")
    picture = Picture(np.array(Image.open(shared / "media/cat.png").convert("RGB").resize((256, 256))))
    request, tokens = chat(picture, "Which animal is this?", max_tokens=8), []
    for serve in (Served, split):  # Of its five KV heads, one rank has three.
        with serve(folder, max_model_len=2048) as served:
            tokens.append(served.one(request).tokens)
    assert tokens[0] == tokens[1]


@slow
def test_random_weights_can_be_split(tiny_llama):
    with split(tiny_llama, load_format="dummy") as served:
        assert len(served.one(chat("Hi", max_tokens=3, ignore_eos=True)).tokens) == 3
