"""A spoken answer from Qwen3-Omni: Antiphon over HTTP against transformers in this process.

The weights are random, and every part has about a 32nd of its real parameters. Both sides are held to
the same numbers of tokens and frames, and take turns. The figures are medians.
"""

import argparse
import base64
import statistics
import time
from functools import partial
from pathlib import Path

import httpx
import torch
from transformers import AutoTokenizer, Qwen3OmniMoeForConditionalGeneration

from benchmarks.harness.cache import cached
from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import PeakMemory, connect, serve
from benchmarks.peers.omni import (
    copy_tokenizer,
    peer_seconds,
    random_model,
    real_settings,
    samples_for,
    spoken_body,
)
from benchmarks.speed.turns import take_turns

TOKENS, FRAMES = 20, 63  # Five seconds, at an ordinary pace
SAMPLES = samples_for(FRAMES)
# Half the width, and a quarter of the depth and of the inner width. Heads keep their size.
DIVISORS = {
    2: "hidden_size d_model output_dim out_hidden_size thinker_hidden_size",
    4: """num_hidden_layers depth encoder_layers accept_hidden_layer intermediate_size moe_intermediate_size
    shared_expert_intermediate_size encoder_ffn_dim downsample_hidden_size num_attention_heads
    num_key_value_heads num_heads encoder_attention_heads""",
    6: "decoder_dim",
}


def write_checkpoint(source: Path, folder: Path) -> None:
    divisors = {name: divisor for divisor, names in DIVISORS.items() for name in names.split()}
    settings = real_settings(source, divisors)
    settings["thinker_config"]["text_config"]["vocab_size"] //= 16
    settings["thinker_config"]["vision_config"]["deepstack_visual_indexes"] = [2, 4, 6]
    random_model(settings).save_pretrained(folder)
    copy_tokenizer(source, folder)


def our_seconds(client: httpx.Client, letter: int) -> float:
    body = spoken_body(letter, TOKENS, FRAMES)
    start = time.perf_counter()
    reply = client.post("/v1/chat/completions", json=body).json()
    if (count := len(base64.b64decode(reply["choices"][0]["message"]["audio"]["data"])) // 2) != SAMPLES:
        raise RuntimeError(f"The server gave {count} samples, not {SAMPLES}.")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("../shared/models/qwen3-omni"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    folder = cached("qwen3-omni-1b", partial(write_checkpoint, args.source))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = []
    with serve(str(folder), "--max-model-len", "4096") as server, connect(server.url) as client:
        ours = partial(our_seconds, client, tokenizer.convert_tokens_to_ids("a"))
        for dtype in (torch.float32, torch.bfloat16):
            progress(f"transformers in {dtype}")
            model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=dtype)
            with PeakMemory(server.process) as memory:
                timings = take_turns(
                    partial(peer_seconds, model, tokenizer, TOKENS, FRAMES), ours, [()] * (args.rounds + 1)
                )
            mine, theirs = statistics.median(timings.ours), statistics.median(timings.peer)
            rows.append(
                [
                    str(dtype).removeprefix("torch."),
                    f"{mine:.2f} s",
                    f"{theirs:.2f} s",
                    f"{theirs / mine:.2f}×",
                ]
            )
    print_table(["transformers' dtype", "Antiphon, int8", "transformers", "Ratio"], rows)
    print(
        f"{model.num_parameters() / 1e9:.2f} billion parameters; the server held {memory.bytes / 1e9:.2f} GB."
    )
    print_machine("antiphon", "transformers", "torch")


if __name__ == "__main__":
    main()
