"""A tensor-parallel rank 0 on the interpreted kernels, beside a follower on plain torch."""

from functools import partial

import torch

from antiphon.kernels.gpu.backend import GpuBackend
from antiphon.kernels.reference import TorchBackend
from antiphon.loader.hub import Source, weight_files
from antiphon.nn.checkpoint import Checkpoint, Files
from antiphon.nn.llama import load_decoder
from antiphon.nn.parallel.leader import Leader
from tests.engine.rig import Rig
from tests.engine.test_rows import step
from tests.gpu.running import DEVICE, quick_interpreter  # noqa: F401
from tests.models.test_text_models import EXPERTS
from tests.tiny import save_text_model


def test_split(tmp_path):
    save_text_model(tmp_path, "qwen3_moe", mlp_only_layers=[0], **EXPERTS)
    checkpoint = Checkpoint(Files(weight_files(tmp_path)), GpuBackend(DEVICE, torch.float32), is_split=True)
    unread = load_decoder(checkpoint, "model", Source(str(tmp_path)).config, 64)
    plain = partial(TorchBackend, DEVICE, torch.float32)
    parts, whole = Leader(unread, checkpoint, 4, [-1], plain), Rig(tmp_path, backend=plain()).decoder
    parts.allocate(4)
    for start, tokens in ((0, range(10, 15)), (5, [3])):
        got, expected = (step(decoder, [1], start, tokens) for decoder in (parts, whole))
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)
