"""Cut-offs, waits and interruptions over a Realtime socket, with `server_vad` and with `semantic_vad`.

Times are counted in the sound, which is sent as fast as it is taken, so they leave out the server's own.
"""

import argparse
import base64
import contextlib
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from websockets.sync.client import ClientConnection, connect

from antiphon.server.realtime.output.recital import INSTRUCTION
from benchmarks.harness.report import print_table, progress
from benchmarks.inputs.audio import RATE, decode, synthesise, to_pcm16
from benchmarks.quality.turn_set import VOICES, Turn, add_arguments, load_turns, with_noise
from benchmarks.quality.turn_texts import BACKCHANNELS, INTERRUPTIONS

MODES = "server_vad", "semantic_vad"
PACKET = 512  # The detector's frame
SILENCE_MS = 512  # The 500 ms of `server_vad`, in whole frames
ANSWER = "We are open from nine until five on every day of the week."
Event = dict[str, Any]


def exchange(socket: ClientConnection, *sent: Event, until: str = "session.updated") -> list[Event]:
    for event in sent:
        socket.send(json.dumps(event))
    events: list[Event] = []
    while not events or events[-1]["type"] != until:
        events.append(json.loads(socket.recv(600)))
        if events[-1]["type"] == "error":
            raise RuntimeError(events[-1]["error"])
    return events


def say(socket: ClientConnection, samples: np.ndarray, kind: str) -> list[Event]:
    """The events of one kind that this sound causes."""
    append = {"type": "input_audio_buffer.append", "audio": base64.b64encode(to_pcm16(samples)).decode()}
    events = exchange(socket, append, {"type": "session.update", "session": {}})
    return [event for event in events if event["type"].endswith(kind)]


@contextlib.contextmanager
def line(url: str, mode: str) -> Iterator[ClientConnection]:
    with connect(url.replace("http", "ws", 1) + "/v1/realtime", proxy=None, ping_interval=None) as socket:
        heard = {
            "format": {"type": "audio/pcm", "rate": RATE},
            "turn_detection": {"type": mode, "create_response": False},
        }
        exchange(socket, {"type": "session.update", "session": {"audio": {"input": heard}}})
        yield socket


def padded(samples: np.ndarray, seconds: float) -> np.ndarray:
    return np.concatenate(
        [with_noise(np.zeros(RATE // 4, "f4")), samples, with_noise(np.zeros(int(seconds * RATE), "f4"))]
    )


def ends(url: str, mode: str, turn: Turn) -> list[int]:
    """When turns were ended. In one with a pause only a cut-off counts, so no silence follows it."""
    with line(url, mode) as socket:
        samples = padded(turn.samples, 0 if turn.pause else 2.5)
        times = [event["audio_end_ms"] for event in say(socket, samples, "speech_stopped")]
    return [time for time in times if not turn.pause or time < 1000 * turn.pause / RATE + 1250]


def take_turns(url: str, turns: list[Turn]) -> None:
    cuts: dict[str, list[list[bool]]] = {}
    waits: dict[str, list[int]] = {}
    for turn in turns:
        silent, semantic = (ends(url, mode, turn) for mode in MODES)
        progress(f"{silent} {semantic} {turn.name}")
        if turn.pause:
            cuts.setdefault(turn.group, []).append([bool(silent), bool(semantic)])
        elif silent and semantic:
            waits.setdefault(turn.group, []).append(semantic[-1] - silent[-1] + SILENCE_MS)
    print_table(
        [
            "Speech",
            "Pauses",
            *(f"Cut off by `{mode}`" for mode in MODES),
            "Ends",
            "Median wait, ms",
            "Longer",
        ],
        (
            [
                group,
                len(cuts[group]),
                *np.sum(cuts[group], 0),
                len(times),
                statistics.median(times),
                sum(time > SILENCE_MS for time in times),
            ]
            for group, times in waits.items()
        ),
    )


def interrupted_at(url: str, mode: str, samples: np.ndarray) -> int | None:
    """How many milliseconds of the sound had been sent when the client was told to stop playing."""
    with line(url, mode) as socket:
        asked = {
            "instructions": INSTRUCTION,
            "input": [{"role": "user", "content": [{"type": "input_text", "text": ANSWER}]}],
            "audio": {"output": {"speed": 0.25}},  # Little work, and long to play
        }
        exchange(socket, {"type": "response.create", "response": asked}, until="response.done")
        for start in range(0, len(samples), PACKET):
            if say(socket, samples[start : start + PACKET], "speech_started"):
                return 1000 * (start + PACKET) // RATE
    return None


def interrupt(url: str, coughs: Path | None) -> None:
    sounds = {
        kind: [synthesise(text, voice) for text in texts for voice in VOICES[:3]]
        for kind, texts in (("Backchannels", BACKCHANNELS), ("Interruptions", INTERRUPTIONS))
    }
    if coughs:
        sounds["Coughs"] = [decode(path.read_bytes()) for path in sorted(coughs.iterdir())]
    rows = []
    for kind, clips in sounds.items():
        times = [
            [interrupted_at(url, mode, padded(with_noise(clip), 0.8)) for mode in MODES] for clip in clips
        ]
        progress(f"{kind}: {times}")
        delays = [semantic - silent for silent, semantic in times if silent and semantic]
        counts = (sum(map(bool, each)) for each in zip(*times, strict=True))
        rows.append(
            [kind, len(clips), *counts, delays and f"{statistics.median(delays):.0f}, at most {max(delays)}"]
        )
    print_table(
        ["Over an answer", "Clips", *(f"Stop it in `{mode}`" for mode in MODES), "Later by, ms"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of a running `antiphon serve`")
    parser.add_argument("part", choices=("turns", "interruptions"))
    parser.add_argument("--coughs", type=Path, help="a folder of coughs, such as those of virufy/virufy-data")
    add_arguments(parser)
    flags = parser.parse_args()
    if flags.part == "turns":
        take_turns(flags.url, load_turns(flags))
    else:
        interrupt(flags.url, flags.coughs)


if __name__ == "__main__":
    main()
