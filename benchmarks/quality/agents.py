"""Which LLM makes a usable voice agent? Each one's score on forty conversations, its memory and its speed.

The checks only look for patterns, so read the answers too.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from antiphon.models.defaults import PARTS
from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import Server, connect, resident_bytes, serve
from benchmarks.quality.agent_cases import CASES, RECEPTIONIST, Case, Message

MODELS = [
    PARTS["vision_model"],
    *(f"HuggingFaceTB/{name}" for name in ("SmolLM2-360M-Instruct", "SmolLM2-1.7B-Instruct", "SmolLM3-3B")),
]
KINDS = list(dict.fromkeys(case.kind for case in CASES))
AT_ONCE, MAX_TOKENS = 10, 48
CLAUSE_TOKENS, LONG_TOKENS = 8, 24
TIMED = (
    "Tell me about the clinic, please.",
    "Describe what happens at a visit.",
    "Explain how I should floss.",
)


def ask(client: httpx.Client, body: dict[str, Any], **options: Any) -> Message:
    fixed = {"temperature": 0, "reasoning_effort": "none"}
    return client.post("/v1/chat/completions", json=body | fixed | options).json()["choices"][0]["message"]


def answer_all(client: httpx.Client) -> list[Message]:
    for case in {case.system: case for case in CASES}.values():  # Fills the prefix cache.
        ask(client, case.body(), max_tokens=1)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(lambda case: ask(client, case.body(), max_tokens=MAX_TOKENS), CASES))


def time_turns(server: Server, client: httpx.Client) -> dict[str, float]:
    """Medians for a new question after cached instructions, by the workers' CPU time and by the clock."""
    workers = psutil.Process(server.process.pid).children(recursive=True)

    def clocks() -> tuple[float, float]:
        return sum(sum(worker.cpu_times()[:2]) for worker in workers), time.perf_counter()

    def cost(question: str, tokens: int) -> list[float]:
        before = clocks()
        ask(client, Case("", RECEPTIONIST, (question,)).body(), max_tokens=tokens, ignore_eos=True)
        return [1000 * (end - start) for start, end in zip(before, clocks(), strict=True)]

    cost("Hello.", 1)
    # The second request finds its whole prompt cached, so it pays only for its tokens.
    runs = [
        (*cost(question, CLAUSE_TOKENS), *(spent / LONG_TOKENS for spent in cost(question, LONG_TOKENS)))
        for question in TIMED
    ]
    names = "First clause, CPU ms", "First clause, ms", "A token, CPU ms", "A token, ms"
    return dict(zip(names, map(statistics.median, zip(*runs, strict=True)), strict=True))


def measure(model: str, speed_only: bool) -> dict[str, Any]:
    progress(f"Asking {model}")
    with serve(model, "--max-model-len", "4096") as server, connect(server.url) as client:
        answers = [] if speed_only else answer_all(client)
        costs = time_turns(server, client) | {"Resident MB": resident_bytes(server.process) / 1e6}
        return {"answers": answers, "costs": costs}


def shown(case: Case, answer: Message) -> str:
    calls = [
        f"{call['function']['name']}{call['function']['arguments']}"
        for call in answer.get("tool_calls") or ()
    ]
    return " ".join(["✓" if case.passes(answer) else "✗", answer.get("content") or "", *calls])


def print_scores(answers: dict[str, list[Message]]) -> None:
    rows = [
        [
            " / ".join(turn for turn in case.turns if isinstance(turn, str)),
            *(shown(case, each) for each in given),
        ]
        for case, *given in zip(CASES, *answers.values(), strict=True)
    ]
    print_table(["Conversation", *answers], rows)
    scores = []
    for model, given in answers.items():
        passed = [case.kind for case, answer in zip(CASES, given, strict=True) if case.passes(answer)]
        scores.append([model, *map(passed.count, KINDS), len(passed)])
    kinds = [f"{kind} ({sum(case.kind == kind for case in CASES)})" for kind in KINDS]
    print_table(["Model", *kinds, f"All ({len(CASES)})"], scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--saved", type=Path, help="a folder of results: a model found there is only rescored")
    mode.add_argument("--speed-only", action="store_true")
    args = parser.parse_args()

    results = {}
    for model in args.models:
        name = Path(model).name
        file = args.saved and args.saved / f"{name}.json"
        results[name] = (
            json.loads(file.read_text()) if file and file.exists() else measure(model, args.speed_only)
        )
        if file:
            args.saved.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(results[name]))

    if not args.speed_only:
        print_scores({name: result["answers"] for name, result in results.items()})
    costs = {name: result["costs"] for name, result in results.items()}
    rows = [[name, *(f"{value:.0f}" for value in each.values())] for name, each in costs.items()]
    print_table(["Model", *next(iter(costs.values()))], rows)
    print_machine("torch")


if __name__ == "__main__":
    main()
