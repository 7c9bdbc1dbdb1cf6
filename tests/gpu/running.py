"""The kernels' results, on a GPU or under Triton's interpreter. `test_running.py` starts these."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from antiphon.engine.owner import Owner
from antiphon.engine.span import Span
from antiphon.kernels.gpu import graphs
from antiphon.kernels.gpu.backend import GpuBackend
from antiphon.kernels.ops import private_store
from antiphon.kernels.packing import pack
from antiphon.kernels.paged import PAGE, KvStore, Layout, Run, pages_for
from antiphon.kernels.reference import TorchBackend
from antiphon.kernels.weights import Experts, Norm
from antiphon.loader import hardware
from antiphon.protocol.sampling import SamplingParams
from benchmarks.gpu.layouts import bidirectional
from tests.engine.rig import Rig, logits_alone
from tests.gpu.emulation import quickened, true_bfloat16
from tests.gpu.tape import Tape
from tests.kernels import test_kernels
from tests.kernels.test_kernels import assert_matches_reference, randn
from tests.models.served import FLOAT32, Served, chat

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Of the largest value. Each side rounds a few times, and bfloat16 keeps 8 bits.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True, scope="module")
def quick_interpreter():
    with quickened():
        yield


@pytest.fixture
def real_bfloat16():
    with true_bfloat16():
        yield


@pytest.fixture(params=TOLERANCES, ids=str)
def gpu(request, monkeypatch, real_bfloat16):
    monkeypatch.setattr(test_kernels, "TWIN", TorchBackend(DEVICE, request.param))
    return GpuBackend(DEVICE, request.param)


def check(gpu, network, x, layout=None):
    assert_matches_reference(gpu, network, x, layout, TOLERANCES[gpu.dtype])


def weights(gpu, *shape):
    return randn(*shape).to(DEVICE, gpu.dtype)


@pytest.mark.parametrize("width", [1, 70, 2048])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(gpu, width, centred):
    norm = Norm(weights(gpu, width), weights(gpu, 1, width)[0] if centred else None, 1e-2)
    check(gpu, lambda ops, x: ops.norm(x[:, 1:], norm), randn(3, width + 1) + 1)


@pytest.mark.parametrize(("width", "size"), [(1, 1), (70, 300), (1100, 5)])
def test_gated_silu(gpu, width, size):
    check(gpu, lambda ops, x: ops.gated_silu(x), randn(3, 2 * width) * size)


@pytest.mark.parametrize(("heads", "size"), [(1, 2), (3, 10), (5, 72), (4, 128)])
@pytest.mark.parametrize("normed", [False, True])
def test_rotate(gpu, heads, size, normed):
    layout = bidirectional([3], randn(3, size).to(DEVICE))
    norm = Norm(weights(gpu, size), None, 1e-2) if normed else None
    check(gpu, lambda ops, x: ops.rotate(x, 3, heads, size, norm), randn(3, heads * size + 5), layout)


PACKINGS = {"int8": (8, 128), "int4": (4, 32), "int4 in long groups": (4, 128)}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(("rows", "inputs", "outputs", "biased"), [(3, 300, 21, True), (70, 45, 70, False)])
def test_packed_linear(gpu, packing, rows, inputs, outputs, biased):
    bias = randn(outputs) if biased else None
    linear = pack(randn(1, outputs, inputs) / inputs**0.5, 1, bias, gpu.allocate, *PACKINGS[packing])
    check(
        gpu,
        lambda ops, x: ops.linear(x[:, 1:], linear, ops.linear(x[:, 1:], linear)),
        randn(rows, inputs + 1),
    )


@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_experts(gpu, packing):
    experts, x = mixture(gpu, 150, 21, 3, 2, packing=packing), randn(2, 150)
    check(gpu, lambda ops, x: ops.experts(x, experts, x / 8), x)


def mixture(gpu, width, inner, count, top_k, renormalise=True, packing=None):
    """Its router's logits are the first inputs."""
    gate_up, down = randn(count, 2 * inner, width) / width**0.5, randn(count, width, inner) / inner**0.5
    router = torch.eye(count, width, device=DEVICE, dtype=gpu.dtype)
    linears = (
        pack(each, count, None, gpu.allocate, *PACKINGS[packing]) if packing else gpu.linear(each)
        for each in (gate_up, down)
    )
    return Experts(router, *linears, top_k, renormalise)


@pytest.mark.parametrize(
    ("rows", "width", "inner", "count", "top_k", "renormalise"),
    [
        (1, 1100, 21, 20, 3, True),
        (2, 5, 3, 1, 1, False),
        (19, 40, 140, 6, 2, False),
        (75, 70, 70, 4, 3, True),
    ],
)
def test_experts(gpu, rows, width, inner, count, top_k, renormalise):
    experts, x = mixture(gpu, width, inner, count, top_k, renormalise), randn(rows, width)
    x[:, :count] = randn(rows, count).argsort() / 4  # No ties, which torch breaks in no stated order
    x[:, count // 2] = 6  # One expert takes every row.
    check(gpu, lambda ops, x: ops.experts(x, experts, x / 8), x)


def test_more_pairs_than_are_sorted_at_once(gpu):
    experts = mixture(gpu, 20, 8, 16, 16)
    check(gpu, lambda ops, x: ops.experts(x, experts, x / 8), randn(65, 20))


def test_a_row_of_nan_spoils_no_other(gpu):
    experts, x = mixture(gpu, 20, 8, 5, 2), randn(3, 20)
    network = gpu.compile(lambda ops, x: ops.experts(x, experts, x))
    expected = network(x)
    x[1] = expected[1] = torch.nan
    torch.testing.assert_close(network(x), expected, rtol=0, atol=0, equal_nan=True)


def attention(gpu, lengths, rows, heads, size, mode, pages):
    """A network that fills a cache, then attends from the last `rows` of each sequence."""
    (queries, keys), free = heads, iter(np.random.default_rng(0).permutation(pages).tolist())
    tables = [[next(free) for _ in range(pages_for(length))] for length in lengths]

    def layout_of(counts):
        runs = [Run(*each) for each in zip(tables, np.subtract(lengths, counts), counts, strict=True)]
        stop = np.concatenate([np.arange(run.start, run.start + run.rows) + 1 for run in runs])
        return Layout(runs, np.maximum(stop // 3, 1) if "memory" in mode else stop // 3, stop)

    store, width = private_store(gpu, 2, pages, keys, size), (queries + 2 * keys) * size
    fill = test_kernels.TWIN.compile(lambda ops, x: ops.store(x, 0, store, 1))

    def network(ops, x):
        store.keys.fill_(torch.nan)  # What a page's last holder left there must not matter.
        store.values.fill_(torch.nan)
        fill(randn(sum(lengths), 2 * keys * size), layout_of(lengths))
        ops.store(x, queries * size, store, 1)
        return ops.attend(x, queries, store, 1, **mode)

    return network, 2 * randn(sum(rows), width), layout_of(rows)


MODES = [{}, {"window": 5}, {"window": 140}, {"memory": True}]


@pytest.mark.parametrize(
    ("heads", "size", "mode"),
    [((1, 1), 2, {}), ((2, 2), 72, {}), ((7, 1), 128, {}), *(((6, 2), 10, mode) for mode in MODES[1:])],
)
def test_prefill_beside_a_decode(gpu, heads, size, mode):
    check(gpu, *attention(gpu, [3, 170, 40], [3, 70, 1], heads, size, mode, pages=20))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pages", [30, 100], ids=["whole", "split"])
def test_decode(gpu, mode, pages):
    check(gpu, *attention(gpu, [2, 290], [1, 2], (7, 1), 10, mode, pages))


def test_a_decode_with_many_keys_in_each_split(gpu):
    check(gpu, *attention(gpu, [1700], [1], (4, 2), 72, {}, pages=120))


def test_a_page_past_two_to_the_31_values(real_bfloat16):
    gpu, size = GpuBackend(DEVICE, torch.bfloat16), 128
    page = 2**31 // (PAGE * size) + 1
    # Untouched memory costs nothing on a CPU. Values sit one page after their keys.
    memory = torch.empty(1, page + 2, 1, PAGE, size, dtype=gpu.dtype, device=DEVICE)
    store, x = KvStore(memory[:, :-1], memory[:, 1:]), weights(gpu, 1, 3 * size)

    def network(ops, x):
        ops.store(x, size, store, 0)
        return ops.attend(x, 1, store, 0)

    y = gpu.compile(network)(x, Layout([Run([page], 0, 1)], np.array([0]), np.array([1])))
    assert torch.equal(store.keys[0, page, :, 0], x[:, size:-size])
    assert torch.equal(y, x[:, -size:])


@pytest.fixture
def replays(monkeypatch):
    """Counts the replays of graphs. With no GPU, a tape stands in for CUDA's recorder."""
    recorder, heights = graphs.Recorder if DEVICE.type == "cuda" else Tape, []

    class Counting(recorder):
        def record(self, run):
            outputs, replay = super().record(run)
            return outputs, lambda: heights.append(len(outputs[0])) or replay()

    monkeypatch.setattr(graphs, "Recorder", Counting)
    return heights


def test_replayed_decodes_follow_their_batch_and_their_pages(tiny_llama, replays, monkeypatch):
    monkeypatch.setattr(graphs, "_HEIGHTS", [1, 2, 4])
    rig = Rig(tiny_llama, pages=8, backend=GpuBackend(DEVICE, torch.float32, records=True))
    jobs = [(list(range(10, 24)), 4), ([30, 31], 3), (list(range(50, 81)), 2)]  # Two cross into a new page.

    async def write(prompt, steps):
        with rig.kv() as kv:
            await kv.feed(Span(prompt))
            return [(await kv.feed(Span([100 + step]))).logits[0] for step in range(steps)][-1]

    async def together():
        return await asyncio.gather(*(write(*job) for job in jobs))

    results = rig.run(together())
    assert replays == [4, 4, 2, 1]
    whole = ([Span([*prompt, *range(100, 100 + steps)])] for prompt, steps in jobs)
    expected = logits_alone(tiny_llama, *whole, backend=TorchBackend(DEVICE, torch.float32))
    torch.testing.assert_close(results, expected, rtol=0, atol=1e-4)


def test_a_step_never_waits_for_the_device(tiny_llama, replays, monkeypatch):
    monkeypatch.setattr(graphs, "_HEIGHTS", [1])
    rig = Rig(tiny_llama, backend=GpuBackend(DEVICE, torch.float32, records=True))
    on_waiting = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else str

    async def write(mode):
        on_waiting(mode)
        with rig.kv(Owner(cache_salt=mode)) as kv:
            return [await kv.feed(Span(tokens)) for tokens in ([7, 8, 9], [5])][-1].logits

    async def twice():
        try:
            return await write("default"), await write("error")  # Recording a graph does wait.
        finally:
            on_waiting("default")

    torch.testing.assert_close(*rig.run(twice()))
    assert replays == [1, 1]


def test_golden(shared, monkeypatch, replays):
    folder = shared / "models/qwen3-omni"
    cases = json.loads((folder / "golden/cases.json").read_bytes())["cases"]
    [case] = (case for case in cases if case["name"] == "one_token")
    monkeypatch.setattr(graphs, "_HEIGHTS", [1])
    monkeypatch.setattr(
        hardware, "choose_backend", lambda *_: GpuBackend(DEVICE, torch.float32, records=True)
    )
    request = chat(case["messages"][0]["content"], voice=case["voice"], max_tokens=case["max_tokens"])
    # Enough for a second chunk of sound. The vocoder is causal, so the rest would not change these.
    talking = SamplingParams(temperature=0, max_tokens=5)
    flags = FLOAT32 | {"device": DEVICE.type}
    with Served(folder / "tiny", **flags) as served:
        reply = served.one(replace(request, later_stages=(talking,)))
    assert (reply.prompt, reply.tokens) == (case["prompt_ids"], case["thinker_ids"])
    assert len(replays) >= 2 * 5  # The talker's step, and the rest of its frame
    expected = load_file(folder / "golden/tensors.safetensors")["one_token.waveform"].ravel()[
        : 5 * 1920 - 555
    ]
    np.testing.assert_allclose(reply.samples, expected, rtol=0, atol=1e-4)
