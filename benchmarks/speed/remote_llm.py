"""What Antiphon adds between another server's first clause and the first sound, beyond the voice's own time.

The other server is a script. Its clock starts as it sends the piece that completes the clause, and the peer
is Piper in this process, saying the same clause.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

from piper import SynthesisConfig

from benchmarks.harness.report import print_machine, print_table
from benchmarks.harness.server import connect, serve
from benchmarks.inputs.audio import load_voice
from benchmarks.speed.turns import take_turns
from tests.upstream import STALL, Upstream, chunk

VOICE = "en_US-ljspeech-medium"
CLAUSES = ("We are open on Friday.", "It is raining in Oslo today.", "Your table for four is booked.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds, voice, sent_at = parser.parse_args().rounds, load_voice(VOICE), [0.0]

    def alone(clause: str) -> float:
        start = time.perf_counter()
        next(iter(voice.synthesize(clause, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))))
        return time.perf_counter() - start

    def script(clause: str) -> Iterator[object]:
        yield chunk(content=clause)
        time.sleep(0.1)
        sent_at[0] = time.perf_counter()
        yield from (chunk(content=" And "), STALL)

    parts = "--asr-model", "none", "--vision-model", "none", "--disable-uvicorn-access-log"
    with Upstream() as upstream, serve("--text-model-url", upstream.url, *parts) as server:
        client = connect(server.url)

        def served(clause: str) -> float:
            upstream.scripts.append(script(clause))
            speech = {"modalities": ["text", "audio"], "audio": {"voice": VOICE, "format": "pcm16"}}
            body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "seed": 0, **speech}
            with client.stream("POST", "/v1/chat/completions", json=body) as reply:
                next(line for line in reply.iter_lines() if '"data":"' in line)
                return time.perf_counter() - sent_at[0]

        timings = take_turns(alone, served, [(CLAUSES[at % len(CLAUSES)],) for at in range(rounds + 1)])
    added = [ours - peer for peer, ours in zip(*timings, strict=True)]
    cells = [f"{1000 * statistics.median(each):.0f} ms" for each in (*timings, added)]
    print_table(["The voice alone", "Through Antiphon", "Added"], [cells])
    print_machine("antiphon", "piper-tts")


if __name__ == "__main__":
    main()
