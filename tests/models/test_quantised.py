"""int4, checkpoints that were published quantised, the choice of precision, and the weights kept on disk."""

import json
import logging
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from antiphon.kernels import packing
from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.reference import TorchBackend
from antiphon.loader import hardware, sizing
from antiphon.loader.footprint import Footprint
from antiphon.loader.hub import Source, weight_files
from antiphon.nn import weight_cache
from antiphon.nn.checkpoint import Checkpoint, Files
from antiphon.nn.llama import load_decoder
from antiphon.nn.prequantised import int4_group, read_stored
from antiphon.protocol.config import EngineConfig, Pins, Placement, Precision
from antiphon.protocol.errors import LoadError
from antiphon.protocol.events import TextDelta
from tests.models.served import Served, chat
from tests.tiny import save_text_model

FLOAT = TorchBackend(torch.device("cpu"), torch.float32)
MIXED = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A dense layer, then one of experts."""
    folder = tmp_path_factory.mktemp("original")
    save_text_model(folder, "qwen3_moe", hidden_size=192, intermediate_size=128, head_dim=32, **MIXED)
    return folder


def load(folder, backend, **names):
    checkpoint = Checkpoint(Files(weight_files(folder)), backend)
    return load_decoder(checkpoint, "model", Source(str(folder)).config, 64, **names)


def linears(weights):
    return [
        each
        for layer in weights.layers
        for each in (layer.attention.qkv, layer.attention.output, layer.mlp.gate_up, layer.mlp.down)
    ]


def matrices(weights):
    """The last expert's, where there are several."""
    return [each.matrix(-1) for each in linears(weights)]


def test_only_the_layers_of_a_text_decoder_take_four_bits(original):
    weights = load(original, CpuBackend(1, bits=4))
    assert [(each.bits, each.group) for each in linears(weights)] == [(4, 32)] * 6 + [(4, 128)] * 2
    assert weights.head.bits == 8
    talker = load(original, CpuBackend(1, bits=4), head="model.embed_tokens")
    assert {each.bits for each in linears(talker)} == {8}


def test_a_seeded_int4_request_is_the_same_alone_batched_and_cached(original):
    requests = [
        chat("Why? " * seed, seed=seed, temperature=1, max_tokens=12, ignore_eos=True, logprobs=2)
        for seed in (1, 4, 30)
    ]
    with Served(original, quantization="int4") as served:
        alone = [served.one(replace(each, cache_salt=str(id(each)))).only(TextDelta) for each in requests]
        for _ in range(2):
            assert [reply.only(TextDelta) for reply in served.all(requests)] == alone


def words(codes, bits, order=None):
    """Each row's codes in int32, from the lowest bits up."""
    each = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % each)).unflatten(1, (-1, each))
    return (codes[:, :, order or range(each)] << torch.arange(each) * bits).sum(2).to(torch.int32)


def in_groups(shape, group, bits=4, is_symmetric=False):
    outputs, inputs = shape
    count = inputs // group if group else 1
    codes, zeros = torch.randint(2**bits, shape), torch.randint(2**bits, (outputs, count))
    scales = ((torch.rand(outputs, count) + 0.5) / 2 ** (bits + 2)).bfloat16()
    scales *= torch.randint(2, scales.shape) * 2 - 1  # AutoRound gives half of them a sign.
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if is_symmetric else zeros
    weight = (codes.view(outputs, count, -1) - zeros[..., None]) * scales[..., None].float()
    return weight.flatten(1), codes, zeros, scales


def awq(shape):
    weight, codes, zeros, scales = in_groups(shape, 64)
    qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return weight, {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}


def packed(shape, group, bits=4, is_symmetric=False, is_shuffled=False):
    weight, codes, zeros, scales = in_groups(shape, group, bits, is_symmetric)
    order = torch.randperm(shape[1]) if is_shuffled else torch.arange(shape[1])
    tensors = {"weight_packed": words(codes[:, order], bits), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(shape)
    if not is_symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    return weight[:, order], tensors | ({"weight_g_idx": (order // group).int()} if is_shuffled else {})


def int8_by_channel(shape):
    weight, codes, _, scales = in_groups(shape, None, 8, is_symmetric=True)
    return weight, {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}


def fp8(shape, block, name):
    values = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand([-(-size // block) for size in shape]) / 8
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: shape[0], : shape[1]]
    return values.float() * spread, {"weight": values, name: scales.squeeze() if block > 128 else scales}


def compressed(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
# How a layer is stored, what config.json says, and the group in which int4 holds it unchanged
FORMATS = {
    "awq": (awq, AWQ, 64),
    "groups": (lambda shape: packed(shape, 32), compressed(group_size=32, symmetric=False), 32),
    "channels": (lambda shape: packed(shape, None, is_symmetric=True), compressed(strategy="channel"), 128),
    "short groups": (lambda shape: packed(shape, 16), compressed(group_size=16), None),
    "reordered": (
        lambda shape: packed(shape, 32, is_shuffled=True),
        compressed(group_size=32, actorder="group"),
        None,
    ),
    "packed int8": (lambda shape: packed(shape, 64, 8), compressed(num_bits=8, group_size=64), None),
    "int8": (int8_by_channel, compressed("int-quantized", num_bits=8, strategy="channel"), None),
    "fp8": (
        lambda shape: fp8(shape, 999, "weight_scale"),
        compressed("float-quantized", num_bits=8, strategy="tensor"),
        None,
    ),
    "fp8 blocks": (
        lambda shape: fp8(shape, 128, "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        None,
    ),
}
SPARED = "model.layers.0.self_attn.o_proj.weight"


def publish(original, folder, kind):
    """Returns a quantised checkpoint, and the float one that it stands for."""
    store, settings, _ = FORMATS[kind]
    quantised, plain = (shutil.copytree(original, folder / name) for name in ("quantised", "plain"))
    floats, tensors = load_file(original / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in floats.items():
        parts = {"weight": weight}
        if name.endswith("_proj.weight") and name != SPARED:
            floats[name], parts = store(weight.shape)
        tensors |= {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
    save_file(floats, plain / "model.safetensors")
    save_file(tensors, quantised / "model.safetensors")
    config = json.loads((original / "config.json").read_bytes()) | {"quantization_config": settings}
    (quantised / "config.json").write_text(json.dumps(config))
    return quantised, plain


@pytest.mark.parametrize("kind", FORMATS)
def test_a_published_checkpoint_gives_the_weights_that_it_stands_for(original, tmp_path, kind):
    (quantised, plain), (_, settings, group) = publish(original, tmp_path, kind), FORMATS[kind]
    assert int4_group("it", settings) == group
    expected = matrices(load(plain, FLOAT))
    torch.testing.assert_close(matrices(load(quantised, FLOAT)), expected, rtol=0, atol=0)
    weights = load(quantised, CpuBackend(1, bits=4 if group else 8))
    assert [each.bits for each in linears(weights)] == ([4, 8, *[4] * 6] if group else [8] * 8)
    for linear, ours, exact in zip(linears(weights), matrices(weights), expected, strict=True):
        assert (ours - exact).abs().max() <= (0 if linear.bits == 4 else exact.abs().max() / 253)


def test_an_awq_checkpoint_is_served_in_int4_or_as_its_floats(original, tmp_path, caplog):
    (quantised, plain), request = publish(original, tmp_path, "awq"), chat("Hi", max_tokens=4, logprobs=0)

    def answer(folder, **flags):
        with Served(folder, **flags) as served:
            return served.one(request).only(TextDelta)

    expected = answer(plain, dtype="float32")
    assert answer(quantised, dtype="float32") == expected
    with caplog.at_level(logging.INFO):
        assert answer(quantised)[0].token_id == expected[0].token_id
    assert "GB in int4" in caplog.text
    with pytest.raises(LoadError, match="already quantised"):
        Served(quantised, model_impl="transformers")


def test_scales_that_do_not_match_their_weights_are_named(original, tmp_path):
    quantised, _ = publish(original, tmp_path, "awq")
    tensors, name = load_file(quantised / "model.safetensors"), "model.layers.1.mlp.experts.1.up_proj.scales"
    save_file(tensors | {name: tensors[name][:, :5].clone()}, quantised / "model.safetensors")
    with pytest.raises(LoadError, match=r"layers\.1\.mlp\.experts.* cannot be used"):
        load(quantised, CpuBackend(1, bits=4))


def test_fp8_experts_in_one_tensor_get_their_scales_or_are_refused(tmp_path):
    weights, layers = zip(*(fp8((256, 160), 128, "scales") for _ in range(2)), strict=True)
    values, scales = (torch.stack([each[part] for each in layers]) for part in ("weight", "scales"))
    tensors = {"up": values, "up_scale_inv": scales, "down": values, "down_factor": scales}
    tensors |= {
        "odd": values,
        "odd_scale_inv": scales.repeat(1, 2, 2),
        "o.weight": values[0].view(torch.int8),
    }
    save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "it")
    floats, narrow = (Checkpoint(Files([tmp_path / "it"]), each) for each in (FLOAT, CpuBackend(1, bits=4)))
    assert torch.equal(floats.stacked_experts("up").weight, torch.stack(weights))
    rounded = narrow.narrowed().stacked_experts("up")
    assert rounded.bits == 4 and (rounded.matrix(1) - weights[1]).norm() < 0.12 * weights[1].norm()
    for name, reason in {
        "down": "not supported",
        "o.weight": "not supported",
        "odd": "blocks of 128",
    }.items():
        with pytest.raises(LoadError, match=f"{name} .*{reason}"):
            floats.read(name)


@pytest.mark.parametrize(("inputs", "group"), [(960, 128), (576, 128), (4304, 128), (200, 64), (1080, 96)])
def test_a_short_last_group_is_refused(inputs, group):
    def read(inputs):
        layer = {"weight": torch.ones(2, inputs), "weight_scale": torch.ones(2, -(-inputs // group))}
        return read_stored(layer, layer.__getitem__)

    with pytest.raises(ValueError, match="whole groups"):
        read(inputs)
    assert set(read(inputs // group * group).groups.bincount().tolist()) == {group}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (compressed("nvfp4-pack-quantized"), "nvfp4"),
        (compressed(num_bits=3), "3 bits"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "rotated"),
        (AWQ | {"group_size": "wide"}, "not valid"),
        ("awq", "not valid"),
    ],
)
def test_other_formats_are_refused(settings, reason):
    with pytest.raises(LoadError, match=f"already quantised, with .*{reason}"):
        int4_group("it", settings)


@pytest.mark.parametrize(
    ("device", "gigabytes", "chosen"),
    [
        ("cpu", 99, "int8"),
        ("cpu", 9, "int4"),
        ("cuda", 22, "bfloat16"),
        ("cuda", 15, "int8"),
        ("cuda", 9, "int4"),
    ],
)
def test_auto_takes_the_best_precision_that_fits(monkeypatch, caplog, device, gigabytes, chosen):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    footprints = [Footprint(10**10, 0, 1000, 4096, int4_parameters=9 * 10**9)]

    def choose(gigabytes, **flags):
        have_memory(monkeypatch, gigabytes)
        return sizing.choose(
            "it", footprints, EngineConfig(device=device, kernels="torch", **flags), 1, [None]
        )

    with caplog.at_level(logging.INFO):
        backend, _ = choose(gigabytes)
    assert (f"int{backend.bits}" if backend.quantized else "bfloat16") == chosen
    assert f"GB in {chosen}" in caplog.text
    with pytest.raises(LoadError, match=r"needs 6\.5 GB of memory in int4"):
        choose(6)
    with pytest.raises(LoadError, match="memory in int8"):
        choose(9, quantization="int8")
    with pytest.raises(LoadError, match="int8 takes the same memory"):
        choose(99, quantization="fp8")


def have_memory(monkeypatch, gigabytes, free=None):
    monkeypatch.setattr(hardware, "total_memory", lambda _: gigabytes * 10**9)
    monkeypatch.setattr(hardware, "free_memory", lambda _: (free or gigabytes) * 10**9)


def test_auto_does_not_go_by_what_happens_to_be_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    footprints = [Footprint(10**10, 0, 1000, 4096, int4_parameters=9 * 10**9)]

    def chosen(total, free, **flags):
        have_memory(monkeypatch, total, free)
        config = EngineConfig(device="cuda", kernels="torch", **flags)
        return sizing.precision_of(*sizing.choose("it", footprints, config, 1, [None])).quantization

    with pytest.raises(LoadError, match=r"in bfloat16 .* 15\.0 GB is free.* give --quantization int8"):
        chosen(30, 15)
    assert (
        chosen(30, 30, placement=Placement(colocated=2))
        == chosen(30, 15, placement=Placement(colocated=2))
        == "int8"
    )
    pins = Pins(precision=Precision("int8"))  # As for a worker that has moved to another node
    assert chosen(99, 99, pins=pins) == "int8"
    with pytest.raises(LoadError, match="began in that precision"):
        chosen(9, 9, pins=pins)


def test_a_part_that_came_in_int4_narrows_the_others_only_if_they_must(original, monkeypatch, caplog):
    footprints = [Footprint(10**10, 0, 1000, 4096, int4_parameters=10**10)] * 2

    def narrowed(gigabytes, **flags):
        have_memory(monkeypatch, gigabytes)
        _, sizes = sizing.choose("it", footprints, EngineConfig(device="cpu", **flags), 1, [128, None])
        return [size.may_narrow for size in sizes]

    assert narrowed(16) == [True, False] and narrowed(16, quantization="int4") == [True, True]
    assert all(record.levelno < logging.WARNING for record in caplog.records)
    assert narrowed(15) == [True, True]
    assert (
        "10.8 GB in int4, since it does not fit: it needs 15.9 GB of memory in int4 and int8" in caplog.text
    )
    spared = Checkpoint(Files(weight_files(original)), CpuBackend(1, bits=4), may_narrow=False)
    assert spared.narrowed().linear(SPARED.removesuffix(".weight")).bits == 8


@pytest.fixture
def kept(original, tmp_path, monkeypatch):
    """Loads a copy of the checkpoint through a cache of its own, and counts the matrices that it rounds."""
    monkeypatch.setenv("ANTIPHON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv(weight_cache.VARIABLE, raising=False)
    monkeypatch.setattr(weight_cache, "_SMALLEST_SOURCE", 0)
    monkeypatch.setattr(weight_cache, "_SPARE_DISK_BYTES", 1)
    folder, fill, filled = shutil.copytree(original, tmp_path / "model"), packing._fill, []
    monkeypatch.setattr(packing, "_fill", lambda *arguments: filled.append(fill(*arguments)))

    def start(bits=4):
        filled.clear()
        return matrices(load(folder, TorchBackend(FLOAT.device, FLOAT.dtype, True, bits))), len(filled)

    return SimpleNamespace(start=start, source=folder / "model.safetensors", root=tmp_path / "cache/weights")


def test_a_second_start_rounds_only_what_is_damaged(kept, caplog):
    expected, rounded = kept.start()
    assert rounded == 13
    files = sorted(kept.root.glob("*/*.safetensors"), key=lambda path: path.stat().st_size)
    assert len(files) == 9 and kept.start()[1] == 0
    whole = [path.read_bytes() for path in files]
    files[0].write_bytes(whole[0][:-1])
    files[1].write_bytes(whole[1][:-9] + bytes([whole[1][-9] ^ 1]) + whole[1][-8:])
    files[2].write_bytes(b"")
    os.utime(files[3].rename(files[3].with_suffix(".1.partial")), (0, 0))
    (being_written := files[3].with_suffix(".2.partial")).touch()
    mended, rounded = kept.start()
    assert 4 <= rounded < 13 and caplog.text.count("is damaged") == 3
    again, rounded = kept.start()
    torch.testing.assert_close([mended, again], [expected, expected], rtol=0, atol=0)
    assert rounded == 0 and list(kept.root.glob("*/*.partial")) == [being_written]


def test_changed_weights_are_rounded_again_and_their_old_copy_goes(kept):
    before, _ = kept.start()
    save_file({name: -each for name, each in load_file(kept.source).items()}, kept.source)
    after, rounded = kept.start()
    assert rounded == 13 and (before[0] * after[0]).sum() < 0
    assert len(list(kept.root.iterdir())) == 1


def test_other_code_rounds_again_and_the_old_copy_goes(kept, monkeypatch):
    kept.start()
    read = weight_cache.Path.read_bytes
    for name in ("rounding.py", "packing.py", "prequantised.py", "checkpoint.py"):
        with monkeypatch.context() as patch:
            patch.setattr(
                weight_cache.Path, "read_bytes", lambda path, n=name: read(path) + b"#" * (path.name == n)
            )
            changed = weight_cache._code_digest.__wrapped__()
        assert changed != weight_cache._code_digest()
    monkeypatch.setattr(weight_cache, "_code_digest", lambda: changed)
    assert kept.start()[1] == 13 and len(list(kept.root.iterdir())) == 1


def test_copies_that_may_be_another_machines_stay(kept):
    kept.start(bits=8)
    notes = json.loads(next(kept.root.glob("*/sources.json")).read_bytes())
    unseen = notes | {"sources": [[str(kept.source.with_name("unseen")), 1, 1, 1]]}
    elsewhere = notes | {"host": "another", "sources": [[str(kept.source), 1, 1, 1]]}
    for index, text in enumerate([json.dumps(unseen), json.dumps(elsewhere), ""]):
        (kept.root / f"int4-{index}").mkdir()
        (kept.root / f"int4-{index}/sources.json").write_text(text)
    kept.start()
    assert len(list(kept.root.iterdir())) == 5


def test_the_cache_keeps_to_its_limit_and_leaves_room_on_the_disk(kept, monkeypatch, caplog):
    kept.start(bits=8)
    monkeypatch.setattr(weight_cache, "_MOST_BYTES", sum(p.stat().st_size for p in kept.root.glob("*/*")))
    kept.start(bits=4)
    assert [folder.name[:4] for folder in kept.root.iterdir()] == ["int4"]
    monkeypatch.setattr(weight_cache, "_SPARE_DISK_BYTES", 2**60)
    assert kept.start(bits=8)[1] == 13
    assert caplog.text.count("its disk would have under") == 1
    assert not list(kept.root.glob("int8*/*.safetensors"))


def test_a_cache_that_is_off_or_cannot_be_written_stops_no_start(kept, monkeypatch, caplog):
    kept.root.parent.mkdir(exist_ok=True)
    kept.root.write_text("A file is in the way.")
    assert kept.start()[1] == 13 and caplog.text.count("No more quantised weights") == 1
    kept.root.unlink()
    monkeypatch.setenv(weight_cache.VARIABLE, "off")
    assert kept.start()[1] == 13 and not kept.root.exists()
