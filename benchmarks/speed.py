"""Antiphon over HTTP against llama.cpp, faster-whisper and Piper in this process.

Whole uncached requests, the same for both sides, taken in turns. The figures are medians.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from benchmarks import convert, llama_peer, texts
from benchmarks.audio import synthesise
from benchmarks.cascade_peer import CascadePeer
from benchmarks.report import print_machine, print_table, progress
from benchmarks.server import connect, serve
from benchmarks.timed_requests import TimedRequests

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PAUSE_SECONDS = 0.5  # Idle thread pools spin for a while before they sleep.
MANNERS = [
    "Helpfully", "Kindly", "Politely", "Calmly", "Patiently", "Warmly",
    "Honestly", "Clearly", "Carefully", "Plainly", "Simply", "Directly",
]  # fmt: skip


@dataclass(frozen=True)
class TextWork:
    title: str
    streams: int
    prompt_tokens: int
    new_tokens: int
    target: float

    @property
    def counted_tokens(self) -> int:
        return self.streams * (self.prompt_tokens if self.new_tokens == 1 else self.new_tokens)


TEXT_WORK = {
    "one": TextWork("SmolLM2-360M, one stream", 1, 16, 128, target=1.0),
    "eight": TextWork("Eight streams", 8, 16, 128, target=2.0),
    "prefill": TextWork("Prefill of 500 tokens", 1, 500, 1, target=2.0),
}
SPEECH_TARGET = 1.5
# The default model's answers differ from the peer's, so one row gives both sides the same words to speak.
SPEECH_WORK = {
    "speech": ("Spoken question to first audible speech", ()),
    "same-speech": ("The same, with the peer's LLM on both sides", ("--text-model", MODEL)),
}
ROWS = [*TEXT_WORK, *SPEECH_WORK]


@dataclass(frozen=True)
class Timings:
    peer: list[float]
    ours: list[float]  # Empty without a server.

    def cells(self, figure: Callable[[float], float], unit: str, target: float) -> list[str]:
        def show(seconds: list[float]) -> str:
            values = [figure(value) for value in seconds]
            return f"{statistics.median(values):,.1f} {unit} ({min(values):,.0f}-{max(values):,.0f})"

        if not self.ours:
            return ["", show(self.peer), "", f"{target}×"]
        ratio = statistics.median(self.peer) / statistics.median(self.ours)
        return [show(self.ours), show(self.peer), f"{ratio:.2f}×", f"{target}×"]


def take_turns(
    peer: Callable[..., float], ours: Callable[..., float] | None, rounds: Sequence[tuple[Any, ...]]
) -> Timings:
    """Time both sides on each round's arguments. The first round only warms them up."""
    timings = Timings([], [])
    sides = [(peer, timings.peer), (ours, timings.ours)] if ours else [(peer, timings.peer)]
    for number, arguments in enumerate(rounds):
        for run, results in sides:
            time.sleep(PAUSE_SECONDS)
            seconds = run(*arguments)
            if number:
                results.append(seconds)
        sides.reverse()
    return timings


def distinct_prompts(tokenizer: PreTrainedTokenizerBase, length: int) -> Iterator[list[int]]:
    """Stretches of prose, no two with the same first token."""
    tokens = tokenizer.encode(" ".join(texts.STORIES + texts.PARAGRAPHS), add_special_tokens=False)
    for start in {token: index for index, token in enumerate(tokens)}.values():
        yield (tokens[start:] + tokens[:start])[:length]


def spoken_question(number: int) -> tuple[str, np.ndarray]:
    """A system message and a recording. When the questions run out, they return a little faster."""
    lap, index = divmod(number, len(texts.QUESTIONS))
    system = f"{MANNERS[number % len(MANNERS)]} answer the user's questions in full sentences."
    return system, synthesise(texts.QUESTIONS[index], "en_US-john-medium", speed=1 + 0.02 * lap)


def text_row(
    work: TextWork,
    model: llama_peer.Model,
    tokenizer: PreTrainedTokenizerBase,
    ours: TimedRequests | None,
    rounds: int,
) -> list[str]:
    progress(work.title)
    source = distinct_prompts(tokenizer, work.prompt_tokens)
    inputs = [([next(source) for _ in range(work.streams)], work.new_tokens) for _ in range(rounds + 1)]
    with contextlib.closing(llama_peer.fastest_context(model, *inputs[0])) as peer:
        timings = take_turns(peer.seconds, ours.seconds if ours else None, inputs)
    cells = timings.cells(lambda seconds: work.counted_tokens / seconds, "tokens/s", work.target)
    return [work.title, *cells, str(peer.settings)]


def speech_row(
    title: str,
    model: llama_peer.Model,
    tokenizer: PreTrainedTokenizerBase,
    ours: TimedRequests | None,
    rounds: int,
) -> list[str]:
    progress(title)
    inputs = [spoken_question(number) for number in range(rounds + 1)]
    typical_prompt = next(distinct_prompts(tokenizer, 36))
    with contextlib.closing(llama_peer.fastest_context(model, [typical_prompt], 10)) as context:
        peer = CascadePeer(context, tokenizer)
        timings = take_turns(peer.seconds_to_speech, ours.seconds_to_speech if ours else None, inputs)
    return [title, *timings.cells(lambda seconds: 1000 * seconds, "ms", SPEECH_TARGET), str(context.settings)]


@contextlib.contextmanager
def our_side(*args: str, skip: bool) -> Iterator[TimedRequests | None]:
    if skip:
        yield None
        return
    with serve(*args) as server, connect(server.url) as client:
        yield TimedRequests(client)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds, after one to warm up")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--peers-only", action="store_true", help="start no server")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = []
    with contextlib.closing(llama_peer.Model(convert.smollm_q8(MODEL))) as model:
        if chosen := [work for name, work in TEXT_WORK.items() if name in args.only]:
            with our_side(MODEL, skip=args.peers_only) as ours:
                rows += [text_row(work, model, tokenizer, ours, args.rounds) for work in chosen]
        for title, flags in (work for name, work in SPEECH_WORK.items() if name in args.only):
            with our_side(*flags, skip=args.peers_only) as ours:
                rows.append(speech_row(title, model, tokenizer, ours, args.rounds))

    print_table(["Work", "Antiphon", "Peer", "Ratio", "Target", "llama.cpp's fastest settings"], rows)
    print(f"Median (range) of {args.rounds} rounds. llama.cpp Q8_0, built for {llama_peer.build_features()}.")
    print_machine("antiphon", "llama-cpp-python", "faster-whisper", "ctranslate2", "piper-tts")


if __name__ == "__main__":
    main()
