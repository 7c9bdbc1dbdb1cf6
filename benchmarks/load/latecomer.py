"""How much later a live turn and a small request start on the default model, when long work is under way.

python -m benchmarks.load.latecomer [--only WORD] [--rounds 3] [flags for antiphon serve]
"""

import argparse
import asyncio
import time
import uuid
from statistics import median
from typing import Any

import httpx

from benchmarks.harness.caller import call
from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import serve
from benchmarks.inputs.texts import PARAGRAPHS
from benchmarks.speed.realtime import INSTRUCTIONS, ms, question

CHAT = "/v1/chat/completions"
_LONG_PROMPT, _LONG_ANSWER = (" ".join(PARAGRAPHS * 2), 8), ("Tell a story.", 1000)
# Each has its count of chats, whether they come as one batch, and a chat's text and tokens.
LOADS = {
    "32 long prompts": (32, False, _LONG_PROMPT),
    "32 long answers": (32, False, _LONG_ANSWER),
    "A batch of 128 long prompts": (128, True, _LONG_PROMPT),
    "A batch of 128 long answers": (128, True, _LONG_ANSWER),
}


def _messages(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{uuid.uuid4().hex[:6]}. {text}"}]  # So that no cache knows it


def _requests(count: int, is_batch: bool, chat: tuple[str, int]) -> list[tuple[str, dict[str, Any]]]:
    options, chats = {"max_tokens": chat[1], "ignore_eos": True}, [_messages(chat[0]) for _ in range(count)]
    if is_batch:
        return [(f"{CHAT}/batch", {"messages": chats, **options})]
    return [(CHAT, {"messages": messages, **options}) for messages in chats]


async def _first_token(http: httpx.AsyncClient) -> float:
    began, body = time.perf_counter(), {"messages": _messages("Say hello."), "stream": True, "logprobs": True}
    async with http.stream("POST", CHAT, json=body) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            if '"logprob"' in line:
                break
    return time.perf_counter() - began


async def _first_sound(url: str, number: int) -> float:
    async with call(url, INSTRUCTIONS, 24) as caller:
        turn = await caller.ask(question(number))
    return turn.closing_silence + turn.wait


async def waits(url: str, rounds: int, load: list[tuple[str, dict[str, Any]]]) -> list[list[float]]:
    """Of each live turn, and of each small request."""
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=False) as http:
        tasks = [asyncio.create_task(http.post(path, json=body)) for path, body in load]
        live, small = [], []
        for number in range(rounds):
            await asyncio.sleep(1)
            small.append(await _first_token(http))
            live.append(await _first_sound(url, number))
        if load and all(task.done() for task in tasks):
            raise RuntimeError(f"The load ended too soon, with {tasks[0].result()}. Ask for fewer rounds.")
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [live, small]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", help="the loads with this in their name")
    parser.add_argument("--rounds", type=int, default=3, help="under each load (%(default)s)")
    flags, serving = parser.parse_known_args()
    for number in range(flags.rounds):  # Made before anything is timed
        question(number)
    with serve("--disable-uvicorn-access-log", *serving) as server:
        asyncio.run(waits(server.url, 1, []))
        idle = asyncio.run(waits(server.url, flags.rounds, []))
        rows = [["None: the wait itself", *(ms(pick(each)) for each in idle for pick in (median, max))]]
        progress(str(rows[-1]))
        for name, load in LOADS.items():
            if flags.only in name:
                busy = asyncio.run(waits(server.url, flags.rounds, _requests(*load)))
                delays = [
                    [a - b for a, b in zip(*pair, strict=True)] for pair in zip(busy, idle, strict=True)
                ]
                rows.append([name, *(ms(pick(each)) for each in delays for pick in (median, max))])
                progress(str(rows[-1]))
    print_machine("antiphon")
    print_table(["Load", "First sound, later by", "At most", "First token, later by", "At most"], rows)
    print("The goal is at most 500 ms.")


if __name__ == "__main__":
    main()
