"""Whether speech that is already playing keeps playing, during large uploads and floods of requests.

python -m benchmarks.overload [flags for antiphon serve]
"""

import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator

import httpx
import numpy as np

from benchmarks.audio import RATE, SPEECH_RATE, to_wav
from benchmarks.growth import Sending, asking, hearing
from benchmarks.report import print_machine, print_table, progress
from benchmarks.server import serve
from benchmarks.texts import PARAGRAPHS

SPEECH = "/v1/audio/speech"
_SECONDS = 30  # Of listening


def disturbances() -> Iterator[tuple[str, list[Sending]]]:
    yield "None", []
    yield "Three uploads of 115 MB", [hearing(to_wav(np.zeros(3600 * RATE)))] * 3
    yield (
        "Three data URLs of 115 MB",
        [asking("Listen.", ("audio", to_wav(np.zeros(1200 * 36_000), 36_000)))] * 3,
    )
    yield "200 questions", [asking(f"{number}. {PARAGRAPHS[0]}") for number in range(200)]
    speech = json.dumps({"input": " ".join(PARAGRAPHS), "response_format": "pcm"})
    yield "200 more listeners", [(SPEECH, {"content": speech})] * 200


async def listen(url: str, others: list[Sending]) -> list[object]:
    statuses, limits = Counter[int](), httpx.Limits(max_connections=None)
    plays_until = silent = 0.0
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, limits=limits) as http:

        async def disturb(path: str, options: dict) -> None:
            async with http.stream("POST", path, **options) as reply:
                statuses[reply.status_code] += 1
                await reply.aread()

        body = {"input": " ".join(PARAGRAPHS * 4), "response_format": "pcm"}
        async with http.stream("POST", SPEECH, json=body) as reply:
            async for piece in reply.raise_for_status().aiter_bytes():
                now = time.monotonic()
                if not plays_until:
                    began = plays_until = now
                    tasks = [asyncio.create_task(disturb(*sending)) for sending in others]
                silent += max(0, now - plays_until)
                plays_until = max(plays_until, now) + len(piece) / 2 / SPEECH_RATE
                if now - began > _SECONDS:
                    break
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [f"{silent:.2f} s", statuses[200], statuses[429]]


def main() -> None:
    with serve("--disable-uvicorn-access-log", *sys.argv[1:]) as server:
        rows = []
        for name, others in disturbances():
            rows.append([name, *asyncio.run(listen(server.url, others))])
            progress(str(rows[-1]))
    print_machine("torch", "piper-tts")
    print_table(["from the first sound on", "silence", "answered meanwhile", "refused with 429"], rows)


if __name__ == "__main__":
    main()
