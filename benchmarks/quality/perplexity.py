"""What int8 and int4 cost: the server's perplexity and top tokens against its own float32."""

import argparse
import contextlib
import math
import platform
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from benchmarks.harness.report import print_machine, print_table
from benchmarks.harness.server import connect, serve, served_model
from benchmarks.inputs import texts

WINDOW = 512

Windows = dict[str, list[list[int]]]  # By kind of text.


@dataclass(frozen=True)
class Prediction:
    logprob: float  # Of the token that really came next.
    top_token: str


Predictions = dict[str, list[Prediction]]


def load_windows(model: str, per_kind: int) -> Windows:
    tokenizer = AutoTokenizer.from_pretrained(model)
    sources = {
        "Everyday prose": "\n\n".join(texts.STORIES + texts.PARAGRAPHS + texts.SENTENCES),
        "Python's manual": "\n\n".join(
            topics[name][:2500] for name in ("execmodel", "objects", "calls", "try")
        ),
        "Licence": " ".join((Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8").split()),
        "Python code": Path(argparse.__file__).read_text(encoding="utf-8")[5000:25000],
    }
    windows = {}
    for kind, text in sources.items():
        tokens = tokenizer.encode(text, add_special_tokens=False)[: per_kind * WINDOW]
        windows[kind] = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - 1, WINDOW)]
    return windows


def predict(windows: Windows, *server_args: str) -> Predictions:
    predictions: Predictions = {kind: [] for kind in windows}
    with serve(*server_args) as server, connect(server.url) as client:
        model = served_model(client)
        for kind, prompts in windows.items():
            for prompt in prompts:
                body = {
                    "model": model,
                    "prompt": prompt,
                    "echo": True,
                    "logprobs": 1,
                    "max_tokens": 0,
                    "return_tokens_as_token_ids": True,
                    "cache_salt": uuid.uuid4().hex,
                }
                scores = client.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
                if scores["tokens"] != [f"token_id:{token}" for token in prompt]:
                    raise RuntimeError("The server scored other tokens than the prompt's.")
                # Nothing predicts the first token. The top entries may list the real token beside the best.
                for logprob, top in zip(
                    scores["token_logprobs"][1:], scores["top_logprobs"][1:], strict=True
                ):
                    predictions[kind].append(Prediction(logprob, max(top, key=top.get)))
    return predictions


def predict_in_llama_cpp(windows: Windows, model: str) -> Predictions:
    from benchmarks.peers import (
        convert,
        llama,  # These need the bench extra.
    )

    predictions: Predictions = {kind: [] for kind in windows}
    with (
        contextlib.closing(llama.Model(convert.smollm_q4(model))) as peer,
        contextlib.closing(llama.Context(peer, llama.Settings(), tokens=WINDOW)) as context,
    ):
        for kind, prompts in windows.items():
            for prompt in prompts:
                logprobs = torch.from_numpy(context.logits(prompt)).log_softmax(dim=1)
                predictions[kind] += [
                    Prediction(float(row[token]), f"token_id:{int(row.argmax())}")
                    for row, token in zip(logprobs, prompt[1:], strict=False)
                ]
    return predictions


def perplexity(predictions: Sequence[Prediction]) -> float:
    return math.exp(-sum(one.logprob for one in predictions) / len(predictions))


def compare(exact: Sequence[Prediction], rounded: Sequence[Prediction]) -> list[object]:
    before, after = perplexity(exact), perplexity(rounded)
    same = sum(a.top_token == b.top_token for a, b in zip(exact, rounded, strict=True)) / len(exact)
    return [len(exact), f"{before:.3f}", f"{after:.3f}", f"{after / before - 1:+.2%}", f"{same:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--windows", type=int, default=3, help=f"of {WINDOW} tokens, for each kind of text")
    parser.add_argument("--quantization", nargs="+", choices=("int8", "int4"), default=["int8", "int4"])
    parser.add_argument("--peer", action="store_true", help="score llama.cpp's Q4_0 too")
    args = parser.parse_args()

    windows = load_windows(args.model, args.windows)
    exact = predict(windows, args.model, "--dtype", "float32", "--quantization", "none")
    rounded = {name: predict(windows, args.model, "--quantization", name) for name in args.quantization}
    if args.peer:
        rounded["llama.cpp Q4_0"] = predict_in_llama_cpp(windows, args.model)
    for each in (exact, *rounded.values()):
        each["All"] = [one for some in each.values() for one in some]
    for name, predictions in rounded.items():
        rows = [[kind, *compare(exact[kind], predictions[kind])] for kind in exact]
        print_table(["Text", "Tokens", "float32", name, "Change", "Same top token"], rows)
    print(f"{args.model}, with texts from Python {platform.python_version()}.")
    print_machine("antiphon", "torch", *["llama-cpp-python"] * args.peer)


if __name__ == "__main__":
    main()
