"""Qwen3-Omni with random weights, and transformers speaking with it."""

import json
import shutil
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

QUESTION = "Describe the small garden, please, and say what is near the old market."


def samples_for(frames: int) -> int:
    return 1920 * frames - 555


def spoken_body(letter: int, tokens: int, frames: int) -> dict[str, Any]:
    """A request for just so much speech."""
    return {
        "messages": [{"role": "user", "content": QUESTION}],
        "audio": {"voice": "ethan", "format": "pcm16"},
        "logit_bias": {letter: 100},  # A random model would choose ids that the small tokenizer lacks.
        "sampling_params_list": [{"min_tokens": count, "max_tokens": count} for count in (tokens, frames)],
        "cache_salt": uuid.uuid4().hex,
    }


def real_settings(source: Path, divisors: Mapping[str, int]) -> dict[str, Any]:
    """The real sizes over their divisors. Token ids are those of the tiny checkpoint's tokenizer."""

    def merge(full: dict[str, Any], tiny: dict[str, Any]) -> dict[str, Any]:
        merged = dict(full)
        for name, value in full.items():
            if name.endswith("_config"):
                merged[name] = merge(value, tiny[name])
            elif name in divisors:
                merged[name] = -(-value // divisors[name])
            elif name.endswith("_token_id") and not name.startswith("codec"):
                merged[name] = tiny[name]
        merged.pop("layer_types", None)
        return merged

    return merge(
        *(json.loads((source / name).read_bytes()) for name in ("full-size-config.json", "tiny/config.json"))
    )


def copy_tokenizer(source: Path, folder: Path) -> None:
    for (
        name
    ) in "tokenizer_config.json vocab.json merges.txt preprocessor_config.json chat_template.json".split():  # noqa: SIM905
        shutil.copyfile(source / "tiny" / name, folder / name)


def random_model(settings: dict[str, Any], device: str = "cpu") -> Any:
    import torch  # Only here, since a server at full size leaves no memory for a client that holds it.
    from transformers import AutoConfig, Qwen3OmniMoeForConditionalGeneration

    torch.manual_seed(0)
    with torch.device(device):
        model = Qwen3OmniMoeForConditionalGeneration._from_config(
            AutoConfig.for_model(**settings), dtype=torch.bfloat16
        )
    for name, parameter in model.named_parameters():
        if "experts" in name or name.endswith("mlp.gate.weight"):  # Not all of them are initialised.
            torch.nn.init.normal_(parameter, std=0.02)
    return model.to(device).eval()


def peer_seconds(model: Any, tokenizer: Any, tokens: int, frames: int) -> float:
    text = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer.encode(text, return_tensors="pt").to(model.device)
    # It never speaks its last token, and it drops its last frame.
    lengths = {"thinker": tokens + 1, "talker": frames + 1}
    options = {
        f"{stage}_{bound}_new_tokens": count for stage, count in lengths.items() for bound in ("min", "max")
    }
    start = time.perf_counter()
    _, sound = model.generate(
        prompt,
        attention_mask=prompt.new_ones(prompt.shape),
        thinker_eos_token_id=model.config.im_end_token_id,
        **options,
    )
    if sound.cpu().numel() != (expected := samples_for(frames) - 555 * ((frames - 1) // 300)):  # Its seams
        raise RuntimeError(f"transformers gave {sound.numel()} samples, not {expected}.")
    return time.perf_counter() - start
