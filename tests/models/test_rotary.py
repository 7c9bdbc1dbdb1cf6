"""Both layouts of M-RoPE against transformers, and the settings of RoPE that are refused."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import Qwen2VLTextModel, Qwen3VLTextModel

from antiphon.kernels.cpu.backend import CpuBackend
from antiphon.kernels.paged import Run, pages_for
from antiphon.kernels.reference import TorchBackend
from antiphon.nn.checkpoint import Checkpoint, Files
from antiphon.nn.decoder import Decoder
from antiphon.nn.llama import load_headless
from antiphon.nn.rotary import Rotary
from antiphon.protocol.errors import LoadError
from tests.tiny import SIZES

CPU, ROWS, WIDTH = torch.device("cpu"), 40, 96
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
SECTIONED = PLAIN | {"mrope_section": [4, 2, 2]}
YARN = PLAIN | {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
BACKENDS = {
    "float": (lambda: TorchBackend(CPU, torch.float32), 1e-4),
    "int8": (lambda: CpuBackend(2), 0.06),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (Qwen2VLTextModel, {}),
        (Qwen2VLTextModel, {"mrope_interleaved": False}),
        (Qwen3VLTextModel, {"mrope_interleaved": True}),
        (Qwen3VLTextModel, {"interleaved": True}),
    ],
)
def test_the_layout_of_mrope_follows_the_configuration(tmp_path, kind, layout, backend):
    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": WIDTH, "head_dim": 16, "bos_token_id": 1}
    config = kind.config_class(**sizes, rope_parameters=SECTIONED | layout)
    oracle = kind(config).eval().requires_grad_(False)
    x, positions = torch.randn(ROWS, WIDTH), torch.randint(64, (ROWS, 3))
    expected = oracle(inputs_embeds=x[None], position_ids=positions.T[:, None]).last_hidden_state[0]
    save_file(oracle.state_dict(), path := tmp_path / "model.safetensors")

    make, tolerance = BACKENDS[backend]
    checkpoint, pages = Checkpoint(Files([path]), make()), pages_for(ROWS)
    decoder = Decoder(load_headless(checkpoint, x, config, 64), checkpoint.backend, pages)
    decoder.attach(torch.zeros(pages, decoder.page_bytes, dtype=torch.uint8))
    seen = np.zeros(ROWS, np.int64), np.arange(1, ROWS + 1)
    states = decoder.forward(x, positions.numpy(), [Run(range(pages), 0, ROWS)], *seen)
    assert (states - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(
    ("rope", "name"),
    [
        (PLAIN | {"rope_type": "longrope"}, "longrope"),
        (PLAIN | {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        (PLAIN | {"factor": 2.0}, "factor=2.0"),
        (PLAIN | {"made_up": 0}, "made_up=0"),
        (PLAIN | {"interleaved": True}, "interleaved=True"),
        (YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "mscale=1.0"),
        (YARN | {"factor": None}, "no factor"),
        (SECTIONED | {"mrope_section": [4, 4]}, "mrope_section"),
        (SECTIONED | {"mrope_section": [4, 4, 4]}, "mrope_section"),
        (SECTIONED | {"mrope_interleaved": False, "interleaved": True}, "opposite"),
        ({"full_attention": PLAIN}, "each type of layer"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(rope, name):
    with pytest.raises(LoadError, match=name):
        Rotary(rope, 16, 8, CPU)


@pytest.mark.parametrize("rope", [PLAIN, YARN])
def test_settings_with_no_effect_are_accepted(rope):
    idle = {"type": rope["rope_type"], "partial_rotary_factor": 1.0, "mscale": None, "factor": 1.0}
    assert torch.equal(Rotary(idle | rope, 16, 8, CPU).table, Rotary(rope, 16, 8, CPU).table)
