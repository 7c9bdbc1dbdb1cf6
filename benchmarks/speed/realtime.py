"""Live conversation with the default model: the wait for an answer, a long talk, and many talks at once."""

import argparse
import asyncio
import itertools
import time
from statistics import median

import numpy as np

from benchmarks.harness.caller import Turn, call
from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import Server, connect, resident_bytes, serve
from benchmarks.inputs import texts
from benchmarks.inputs.audio import synthesise
from benchmarks.speed.timed_requests import TimedRequests

INSTRUCTIONS = "Answer the user's questions in full sentences."
MAX_TOKENS = 48
CYCLE = 8  # Questions come round again, so that turn 50 asks what turn 2 did.
MAX_GAP = 0.1


def question(number: int) -> np.ndarray:
    return synthesise(texts.QUESTIONS[number % len(texts.QUESTIONS)], "en_US-john-medium")


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms"


async def wait(server: Server, args: argparse.Namespace) -> None:
    """Each question is asked both ways, in alternating order. The first round only warms up."""
    with connect(server.url) as client:
        requests, turns, over_http = TimedRequests(client), [], []

        async def live(number: int) -> None:
            async with call(server.url, INSTRUCTIONS, MAX_TOKENS) as caller:
                turns.append(await caller.ask(question(number)))
            progress(f"  live: {ms(turns[-1].wait)}")

        async def plain(number: int) -> None:
            over_http.append(requests.seconds_to_speech(INSTRUCTIONS, question(number)))

        for number in range(args.rounds + 1):
            for way in (live, plain) if number % 2 else (plain, live):
                await way(number)
    waits, over_http = [turn.wait for turn in turns[1:]], over_http[1:]
    rows = {
        "Live, from `speech_stopped`": waits,
        "Live, from the end of speech": [turn.wait + turn.closing_silence for turn in turns[1:]],
        "Over HTTP, from the request": over_http,
    }
    print_table(
        ["To first audible speech", "Median", "Least", "Most"],
        [[name, *(ms(pick(times)) for pick in (median, min, max))] for name, times in rows.items()],
    )
    ratio = median(live / plain for live, plain in zip(waits, over_http, strict=True))
    print(f"Median ratio of live to HTTP over {args.rounds} questions: {ratio:.2f} (goal: at most 0.33).\n")


async def length(server: Server, args: argparse.Namespace) -> None:
    turns, memory = [], []
    async with call(server.url, INSTRUCTIONS, MAX_TOKENS) as caller:
        for number in range(args.turns):
            turns.append(await caller.ask(question(number % CYCLE)))
            memory.append(resident_bytes(server.process))
            progress(f"  turn {number + 1}: {ms(turns[-1].wait)}, {memory[-1] / 1e6:,.0f} MB")
    last, span = args.turns, min(CYCLE, args.turns - 1)
    groups = {
        "2": slice(1, 2),
        f"{last}": slice(-1, None),
        f"2 to {span + 1}, median": slice(1, span + 1),
        f"{last - span + 1} to {last}, median": slice(-span, None),
    }
    rows = [
        [
            name,
            ms(median(turn.wait for turn in turns[group])),
            ms(median(turn.wait + turn.closing_silence for turn in turns[group])),
            f"{median(turn.input_tokens for turn in turns[group]):,.0f}",
            f"{median(memory[group]) / 1e6:,.0f} MB",
        ]
        for name, group in groups.items()
    ]
    print_table(["Turn", "From `speech_stopped`", "From the end of speech", "Prompt tokens", "Memory"], rows)
    moments = ("heard", "turn_ended", "first_text", "first_audio")
    print_table(moments, [[ms(median(turn.timings[name] for turn in turns) / 1000) for name in moments]])


async def crowd(server: Server, args: argparse.Namespace) -> None:
    """Everyone asks, listens to the whole answer, and asks again at once."""

    async def talk(index: int, count: int, until: float) -> list[Turn]:
        await asyncio.sleep(10 * index / count)  # About as long as a question and its answer
        turns: list[Turn] = []
        async with call(
            server.url, f"You speak with guest {index} of {count}. {INSTRUCTIONS}", MAX_TOKENS
        ) as caller:
            for number in itertools.count(index):
                turns.append(await caller.ask(question(number)))
                if turns[-1].played_at > until:
                    break
                await asyncio.sleep(turns[-1].played_at - time.perf_counter())
        return turns

    rows, held = [], 0
    for count in args.callers:
        until = time.perf_counter() + args.seconds
        talks = await asyncio.gather(*(talk(index, count, until) for index in range(count)))
        turns = [turn for each in talks for turn in each]
        waits, gap = [turn.wait for turn in turns], max(turn.longest_gap for turn in turns)
        rows.append([count, len(turns), ms(median(waits)), ms(max(waits)), ms(gap)])
        progress(f"  {rows[-1]}")
        if gap > MAX_GAP:
            break
        held = count
    print_table(["Conversations", "Answers", "Median wait", "Longest wait", "Longest gap in an answer"], rows)
    print(f"Most conversations tried with no gap over {MAX_GAP} s: {held}.\n")


PARTS = {"wait": wait, "length": length, "crowd": crowd}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=8, help="questions asked both ways (%(default)s)")
    parser.add_argument("--turns", type=int, default=50, help="of the long conversation (%(default)s)")
    parser.add_argument("--callers", type=int, nargs="+", default=[2, 4, 6, 8, 12, 16], help="crowds to try")
    parser.add_argument("--seconds", type=float, default=25, help="for each crowd (%(default)s)")
    args = parser.parse_args()

    for number in range(len(texts.QUESTIONS)):  # Made before anything is timed
        question(number)
    with serve() as server:
        for name in args.only:
            asyncio.run(PARTS[name](server, args))
    print_machine("antiphon", "torch", "onnxruntime")


if __name__ == "__main__":
    main()
