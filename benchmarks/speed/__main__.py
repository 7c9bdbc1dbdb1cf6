"""Antiphon over HTTP against llama.cpp, faster-whisper, Piper and transformers.

The same requests for both sides, taken in turns. The figures are medians.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import groupby
from pathlib import Path

from antiphon.bench.plot import drawing, text
from benchmarks.harness.report import machine, print_table, progress
from benchmarks.harness.server import connect, serve
from benchmarks.inputs.audio import add_media_argument
from benchmarks.inputs.speech_set import five_minutes
from benchmarks.peers import convert, llama
from benchmarks.speed.speech_rows import first_speech, spoken_question, transcription
from benchmarks.speed.start_row import second_start
from benchmarks.speed.text_rows import MODEL, TextWork
from benchmarks.speed.timed_requests import TimedRequests
from benchmarks.speed.turns import Row

INT8, INT4 = ((MODEL, "--quantization", kind) for kind in ("int8", "int4"))
ROWS = ("one", "eight", "prefill", "long", "int4", "speech", "transcribe", "same-speech", "start")
PACKAGES = ("antiphon", "llama-cpp-python", "faster-whisper", "ctranslate2", "piper-tts", "transformers")


def measure(names: list[str], rounds: int, media: Path) -> Iterator[tuple[str, Row]]:
    served: dict[str, tuple[tuple[str, ...], Callable[[TimedRequests, int], Row]]] = {
        "one": (INT8, TextWork("SmolLM2-360M int8, one stream", 1, 16, 128)),
        "eight": (INT8, TextWork("Eight streams", 8, 16, 128)),
        "prefill": (INT8, TextWork("Prefill of 500 tokens", 1, 500, 1)),
        "long": (INT8, TextWork("Decode at 4,000 tokens", 1, 4000, 64, is_prompt_cached=True)),
        "int4": (INT4, TextWork("int4, one stream", 1, 16, 128, "int4")),
        "speech": ((), partial(first_speech, "Spoken question to first audible speech")),
        "transcribe": ((), partial(transcription, media)),
        # The default model's answers differ from the peer's, so this gives both the same words to speak.
        "same-speech": (("--text-model", MODEL), partial(first_speech, "The same, with the peer's LLM")),
    }
    for flags, group in groupby((name for name in served if name in names), lambda name: served[name][0]):
        with serve(*flags, "--disable-uvicorn-access-log") as server, connect(server.url) as client:
            for name in group:
                progress(f"Measuring {name}")
                yield name, served[name][1](TimedRequests(client), rounds)
    if "start" in names:
        yield "start", second_start(rounds)


def plot(rows: list[Row]) -> str:
    """A bar for each ratio."""
    left, top, width = 270, 62, 400
    scale, bottom = width / max(row.ratio for row in rows), top + 30 * len(rows)
    shapes = [text(12, 22, "Times as fast as the peer", "start")]
    shapes.append(text(12, 42, rows[0].machine.partition(";")[0], "start", "#666"))
    for index, row in enumerate(rows):
        y, end = top + 30 * index, left + scale * row.ratio
        shapes += [
            text(left - 8, y + 15, row.title, "end"),
            f'<path d="M{left} {y + 10}H{end:.0f}" stroke="#6aa5d8" stroke-width="18"/>',
            text(left + width + 56, y + 15, f"{row.ratio:.2f}×", "end"),
        ]
    shapes.append(f'<path d="M{left + scale:.0f} {top - 6}V{bottom}" stroke="#666" stroke-dasharray="3"/>')
    return drawing(left + width + 70, bottom + 26, [*shapes, text(left + scale, bottom + 15, "The peer")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds, after one to warm up")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--prepare", action="store_true", help="only make the peers' files and the speech")
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="JSON to put these rows in; an SVG is drawn beside it"
    )
    add_media_argument(parser)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.prepare:
        convert.smollm_q8(MODEL), convert.smollm_q4(MODEL), convert.whisper_int8("openai/whisper-base")
        five_minutes(args.media), [spoken_question(number) for number in range(args.rounds + 1)]
        return

    saved = json.loads(args.save.read_text()) if args.save and args.save.exists() else {}
    rows = {name: Row(**fields) for name, fields in saved.items()}
    for name, row in measure(args.only, args.rounds, args.media):
        row.machine = machine(*PACKAGES)
        progress(" | ".join(row.cells()))
        rows = dict(sorted((rows | {name: row}).items(), key=lambda item: ROWS.index(item[0])))
        if args.save:
            args.save.write_text(
                json.dumps({key: asdict(each) for key, each in rows.items()}, indent=1) + "\n"
            )
            args.save.with_suffix(".svg").write_text(plot(list(rows.values())), "utf-8")
    print_table(["Work", "Antiphon", "Peer", "Ratio", "Notes"], map(Row.cells, rows.values()))
    print(f"Medians, and ranges. llama.cpp is built for {llama.build_features()}.")
    print(*{row.machine for row in rows.values()}, sep="\n")


if __name__ == "__main__":
    main()
