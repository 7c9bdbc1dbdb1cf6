"""Writes a MiniCPM-o checkpoint of the published size, with random weights in the tiny one's layout."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

# By the start of a tensor's name: what each of the tiny sizes becomes. The first match counts.
_SIZES = {
    "llm.": {64: 128, 128: 1024, 256: 4096, 384: 12288, 512: 151_748},
    "vpm.": {48: 1152, 96: 4304},
    "resampler.": {48: 1152, 256: 4096, 768: 12288},
    "apm.": {64: 1024, 256: 4096},
    "audio_projection_layer.": {64: 1024, 256: 4096},
    "tts.": {64: 768, 128: 3072, 256: 4096, 522: 152_064},
    "flow.decoder.": {16: 64, 32: 512, 64: 1024, 128: 2048, 288: 4608},
    "flow.": {2: 8, 16: 64, 32: 512, 64: 2048},
    "hift.": {4: 64, 8: 128, 16: 256, 24: 512, 32: 512},
}
DEPTHS = {
    "llm.model.layers": 36,
    "vpm.encoder.layers": 27,
    "apm.layers": 24,
    "tts.model.layers": 20,
    "flow.encoder.encoders": 6,
    "flow.encoder.up_encoders": 4,
    "flow.decoder.estimator.blocks": 16,
}


def _settings(tiny: dict, depths: dict[str, int]) -> dict:
    def layers(width: int, inner: int, stack: str, heads: int) -> dict[str, int]:
        sizes = {"hidden_size": width, "intermediate_size": inner}
        return sizes | {"num_hidden_layers": depths[stack], "num_attention_heads": heads}

    audio = {"d_model": 1024, "encoder_ffn_dim": 4096, "encoder_attention_heads": 16}
    audio |= dict.fromkeys(("encoder_layers", "num_hidden_layers"), depths["apm.layers"])
    return (tiny | layers(4096, 12288, "llm.model.layers", 32)) | {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_748,
        "vision_config": tiny["vision_config"] | layers(1152, 4304, "vpm.encoder.layers", 16),
        "audio_config": tiny["audio_config"] | audio,
        "tts_config": tiny["tts_config"]
        | layers(768, 3072, "tts.model.layers", 12)
        | {"num_key_value_heads": 12},
    }


def _copies(name: str, small: Tensor, depths: dict[str, int]) -> Iterator[tuple[str, Tensor]]:
    """A stack's layers are all copies of its first."""
    stack, index, rest = (re.split(r"\.(\d+)\.", name, maxsplit=1) + ["", ""])[:3]  # noqa: RUF005
    if stack in depths and index != "0":
        return
    sizes = next(sizes for start, sizes in _SIZES.items() if name.startswith(start))
    tensor = small.new_empty([*(sizes.get(size, size) for size in small.shape[:2]), *small.shape[2:]])
    is_gain = tensor.dim() == 1 and not name.endswith("bias")
    tensor = tensor.fill_(1) if is_gain else tensor.uniform_(-0.03, 0.03)
    for each in [f"{stack}.{index}.{rest}" for index in range(depths[stack])] if stack in depths else [name]:
        yield each, tensor.clone()


def enlarge(tiny: Path, folder: Path, depths: dict[str, int] = DEPTHS) -> None:
    """It takes 20 GB."""
    shutil.copytree(tiny, folder, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("model*"))
    for path in (folder, folder / "assets", folder / "assets/token2wav"):
        path.chmod(0o755)
    (folder / "config.json").write_text(
        json.dumps(_settings(json.loads((tiny / "config.json").read_bytes()), depths))
    )
    homes: dict[str, str] = {}
    for name, small in (pair for path in tiny.glob("*.safetensors") for pair in load_file(path).items()):
        if tensors := dict(_copies(name, small, depths)):
            save_file(tensors, folder / f"{name}.safetensors")
            homes |= dict.fromkeys(tensors, f"{name}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for network in ("flow", "hift"):
        path = folder / f"assets/token2wav/{network}.pt"
        pairs = (
            pair
            for name, small in torch.load(path).items()
            for pair in _copies(f"{network}.{name}", small, depths)
        )
        torch.save({name.removeprefix(f"{network}."): tensor for name, tensor in pairs}, path)
