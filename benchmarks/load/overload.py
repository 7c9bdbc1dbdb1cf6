"""Whether speech that is already playing keeps playing, during large uploads and floods of requests.

python -m benchmarks.load.overload [--only WORD] [--seconds 30] [flags for antiphon serve]
"""

import argparse
import asyncio
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import httpx
import numpy as np

from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import serve
from benchmarks.inputs.audio import RATE, SPEECH_RATE, to_wav
from benchmarks.inputs.texts import PARAGRAPHS
from benchmarks.load.growth import Sending, asking, hearing

SPEECH = "/v1/audio/speech"
_READING = SPEECH, {"content": json.dumps({"input": " ".join(PARAGRAPHS * 4), "response_format": "pcm"})}


def disturbances() -> Iterator[tuple[str, Callable[[], list[Sending]]]]:
    yield "None", list
    yield "Three uploads of 115 MB", lambda: [hearing(to_wav(np.zeros(3600 * RATE)))] * 3
    yield (
        "Three uploads of 115 MB as data URLs",
        lambda: [asking("Listen.", ("audio", to_wav(np.zeros(1200 * 36_000), 36_000)))] * 3,
    )
    yield "200 questions", lambda: [asking(f"{number}. {PARAGRAPHS[0]}") for number in range(200)]
    yield "200 more listeners", lambda: [_READING] * 200


@dataclass
class Player:
    """Starts at the first sound, with no buffer."""

    has_begun: asyncio.Event = field(default_factory=asyncio.Event)
    plays_until: float = math.inf
    silent: float = 0.0

    def play(self, seconds: float) -> None:
        now = time.monotonic()
        self.silent += max(0, now - self.plays_until)
        self.plays_until = (max(self.plays_until, now) if self.has_begun.is_set() else now) + seconds
        self.has_begun.set()


async def listen(url: str, others: list[Sending], seconds: float) -> list[object]:
    statuses, first, players = Counter[int](), Player(), [Player() for _ in others]

    async def send(path: str, options: dict, player: Player) -> None:
        """One who is refused comes back when it is told to."""
        # A pool of hundreds of connections, or loading certificates for each, would take a core.
        async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=False) as http:
            while True:
                async with http.stream("POST", path, **options) as reply:
                    statuses[reply.status_code] += 1
                    async for piece in reply.aiter_bytes():
                        if path == SPEECH and reply.is_success:
                            player.play(len(piece) / 2 / SPEECH_RATE)
                if reply.status_code != 429:
                    break
                await asyncio.sleep(int(reply.headers["retry-after"]))
        player.plays_until = math.inf

    tasks = [asyncio.create_task(send(*_READING, first))]
    await asyncio.wait_for(first.has_begun.wait(), 60)
    tasks += [asyncio.create_task(send(*each, own)) for each, own in zip(others, players, strict=True)]
    await asyncio.sleep(seconds)
    playing = [player for player in players if player.has_begun.is_set()]
    for player in (first, *playing):
        player.play(0)  # It may be silent now.
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    worst = max((player.silent for player in playing), default=0)
    broken = sum(player.silent > 0 for player in playing)
    theirs = f"{broken} of {len(playing)}, at most {worst:.2f} s" if playing else ""
    return [f"{first.silent:.2f} s", theirs, statuses[200] - 1, statuses[429]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", help="the disturbances with this in their name")
    parser.add_argument("--seconds", type=float, default=30, help="of listening")
    flags, serving = parser.parse_known_args()
    with serve("--disable-uvicorn-access-log", *serving) as server:
        rows = []
        for name, others in disturbances():
            if flags.only in name:
                rows.append([name, *asyncio.run(listen(server.url, others(), flags.seconds))])
                progress(str(rows[-1]))
    print_machine("torch", "piper-tts")
    columns = ["from the first sound on", "its silence", "others with silence", "accepted", "429s"]
    print_table(columns, rows)


if __name__ == "__main__":
    main()
