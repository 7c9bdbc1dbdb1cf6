"""Word error rate of the default server's transcriptions against transformers' float32 Whisper."""

import argparse
import functools
import json
from collections.abc import Sequence
from pathlib import Path

import httpx
import jiwer

from benchmarks.harness.cache import cached, digest
from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import connect, serve
from benchmarks.inputs.audio import add_media_argument, to_wav
from benchmarks.inputs.speech_set import GROUPS, Clip, load_clips
from benchmarks.peers.whisper import WINDOW, ReferenceWhisper, english_normaliser

MODEL = "openai/whisper-base"
LANGUAGES = (None, "en")
BATCH = 8

Transcripts = dict[str, str]  # By clip name.

_normaliser = functools.cache(english_normaliser)


def normalise(text: str) -> str:
    return " ".join(_normaliser()(text).split())


def reference_transcripts(clips: Sequence[Clip]) -> dict[str | None, Transcripts]:
    """transformers' transcripts for each of `LANGUAGES`, cached by the samples of each batch."""
    load = functools.cache(lambda: ReferenceWhisper(MODEL))

    def write(batch: list[Clip], path: Path) -> None:
        progress(f"Transcribing {len(batch)} clips of up to {batch[-1].seconds:.0f} s with transformers")
        path.write_text(json.dumps(load().transcribe([clip.samples for clip in batch], LANGUAGES)))

    ordered = sorted(clips, key=lambda clip: clip.seconds)
    short = [clip for clip in ordered if len(clip.samples) <= WINDOW]
    result: dict[str | None, Transcripts] = {language: {} for language in LANGUAGES}
    for kind in (short, ordered[len(short) :]):
        for start in range(0, len(kind), BATCH):
            batch = kind[start : start + BATCH]
            key = digest(f"{MODEL} {LANGUAGES}".encode() + b"".join(clip.samples.tobytes() for clip in batch))
            path = cached(f"transcripts/{key}.json", functools.partial(write, batch))
            for language, texts in zip(LANGUAGES, json.loads(path.read_text()), strict=True):
                result[language].update(zip((clip.name for clip in batch), texts, strict=True))
    return result


def transcribe(client: httpx.Client, clip: Clip, language: str | None) -> str:
    fields = {"model": "whisper-1", "temperature": "0"} | ({"language": language} if language else {})
    files = {"file": (f"{clip.name}.wav", to_wav(clip.samples), "audio/wav")}
    return client.post("/v1/audio/transcriptions", data=fields, files=files).json()["text"]


def error_rate(clips: Sequence[Clip], heard: Transcripts) -> float:
    """In per cent of all the clips' words."""
    return 100 * jiwer.wer([normalise(c.text) for c in clips], [normalise(heard[c.name]) for c in clips])


def print_rates(clips: Sequence[Clip], reference: Transcripts, ours: Transcripts | None) -> None:
    rows = []
    for group in (*GROUPS, "all"):
        members = [clip for clip in clips if group in (clip.group, "all")]
        words = sum(len(normalise(clip.text).split()) for clip in members)
        theirs = error_rate(members, reference)
        rate = None if ours is None else error_rate(members, ours)
        comparison = ["", ""] if rate is None else [f"{rate:.2f}%", f"{rate - theirs:+.2f}"]
        rows.append([group, len(members), words, f"{theirs:.2f}%", *comparison])
    print_table(["Group", "Clips", "Words", "transformers", "Antiphon", "Points"], rows)


def print_differences(clips: Sequence[Clip], reference: Transcripts, ours: Transcripts) -> None:
    rows = [
        [clip.name, f"{clip.seconds:.1f}", clip.text, reference[clip.name], ours[clip.name]]
        for clip in clips
        if normalise(reference[clip.name]) != normalise(ours[clip.name])
    ]
    print_table(["Clip", "Seconds", "Said", "transformers", "Antiphon"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_media_argument(parser)
    parser.add_argument("--verbose", action="store_true", help="list the clips on which the two differ")
    parser.add_argument("--reference-only", action="store_true", help="start no server")
    args = parser.parse_args()

    clips = load_clips(args.media)
    reference = reference_transcripts(clips)
    ours = {}
    if not args.reference_only:
        with serve() as server, connect(server.url) as client:
            for language in LANGUAGES:
                ours[language] = {clip.name: transcribe(client, clip, language) for clip in clips}

    for language in LANGUAGES:
        print(f"Language given ({language}):\n" if language else "Language detected:\n")
        print_rates(clips, reference[language], ours.get(language))
        if args.verbose and ours:
            print_differences(clips, reference[language], ours[language])
    print_machine("antiphon", "transformers", "piper-tts", "jiwer")


if __name__ == "__main__":
    main()
