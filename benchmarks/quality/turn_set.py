"""Turns with a pause inside and turns without, real and synthetic. A third is for tuning."""

import argparse
import difflib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.cache import cached, digest
from benchmarks.inputs.audio import RATE, add_media_argument, decode, synthesise
from benchmarks.quality.turn_texts import FINISHED, PAUSED

VOICES = [f"en_US-{name}-medium" for name in ("john", "ljspeech", "kristin", "norman")]
ROOM_NOISE = 3e-4
LISTENER, LISTENER_HOP = "facebook/wav2vec2-base-960h", 320
# A sentence's file, start and end in seconds, and two of its word boundaries, which were drawn at random.
SENTENCES = [
    ("jfk.flac", 8.1, 11.0, (9.61, 10.02)),
    ("librispeech-2412-153948-0000.flac", 2.1, 7.9, (2.67, 4.88)),
    ("librispeech-2412-153948-0000.flac", 8.1, 11.4, (10.38, 10.51)),
    ("librispeech-2412-153948-0001.flac", 0.3, 3.15, (1.41, 1.80)),
    ("librispeech-2412-153948-0001.flac", 7.0, 10.4, (8.17, 8.32)),
    ("common-voice-651325.mp3", 0.7, 2.4, (1.57, 1.80)),
    ("ami-meeting.wav", 1.2, 3.1, (1.69, 2.19)),
    ("ami-meeting.wav", 3.15, 4.7, (3.59, 3.96)),
    ("test_within_context.wav", 1.3, 4.6, (2.36, 3.22)),
    ("sample.wav", 8.35, 9.85, (9.40, 9.53)),
    ("sample.wav", 12.5, 14.3, (12.84, 13.42)),
    ("sample.wav", 14.35, 17.8, (14.74, 17.12)),
    ("sample.wav", 18.3, 20.12, (19.22, 19.74)),
    ("sample.wav", 20.1, 21.6, (20.93, 21.15)),
    ("sample.wav", 21.8, 24.0, (22.60, 22.74)),
    ("sample.wav", 24.9, 27.42, (25.60, 26.78)),
    ("dev00.wav", 2.0, 3.9, (2.70, 3.24)),
    ("dev00.wav", 6.5, 9.2, (7.93, 8.18)),
    ("dev00.wav", 26.3, 28.4, (27.12, 27.77)),
    ("trn03.wav", 2.35, 4.4, (2.60, 3.77)),
]
# The speaker's own pauses: the file, and the seconds at which the sentence starts, pauses and ends
HESITATIONS = [
    ("jfk.flac", 0.1, 2.9, 4.9),
    ("jfk.flac", 3.1, 5.0, 7.9),
    ("librispeech-2412-153948-0001.flac", 3.1, 6.9, 10.4),
    ("test_out_of_context.wav", 1.1, 3.85, 5.9),
    ("dev00.wav", 10.2, 11.6, 12.9),
    ("trn03.wav", 8.65, 10.2, 11.0),
    ("trn03.wav", 10.2, 13.0, 16.1),
]
# Each is one whole command.
OTHER_LANGUAGES = [
    f"test_{kind}_context_{language}.wav"
    for kind in ("within", "out_of")
    for language in ("de", "es", "fr", "it", "pt", "ja", "ko", "zh")
]


@dataclass(frozen=True, eq=False)
class Turn:
    name: str
    group: str
    samples: np.ndarray
    pause: int | None  # A sample in the pause, if there is one
    is_for_tuning: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_media_argument(parser)
    parser.add_argument(
        "--recordings",
        type=Path,
        help="a folder with more real speech: sample.wav, dev00.wav and trn03.wav from "
        "pyannote/pyannote-audio, and the audio_samples of Picovoice/rhino",
    )
    parser.add_argument("--tuning", action="store_true", help="the third for tuning, in place of the rest")


def with_noise(samples: np.ndarray) -> np.ndarray:
    return samples + np.random.default_rng(len(samples)).normal(0, ROOM_NOISE, len(samples)).astype("f4")


def load_turns(flags: argparse.Namespace) -> list[Turn]:
    folders = [flags.media, *filter(None, [flags.recordings])]
    files = {path.name: path for folder in folders for path in folder.iterdir()}
    turns: list[Turn] = []

    def add(index: int, name: str, group: str, samples: np.ndarray, pause: int | None = None) -> None:
        turns.append(Turn(name, group, with_noise(samples), pause, index % 3 == 0))

    def is_wanted(index: int) -> bool:
        return (index % 3 == 0) == flags.tuning

    def real(file: str, start: float, end: float) -> np.ndarray:
        return decode(files[file].read_bytes())[int(start * RATE) : int(end * RATE)]

    for index, (paused, finished) in enumerate(zip(PAUSED, FINISHED, strict=True)):
        if is_wanted(index):
            voice = VOICES[index // 2 % len(VOICES)]
            add(index, finished, "synthetic", synthesise(finished, voice))
            # The sentence is spoken whole, or its first part would sound final. A comma draws a word out.
            text = paused.replace(", |", " |").replace(" |", "," if index % 2 else "")
            samples = synthesise(text, voice)
            add(index, paused, "synthetic", *_paused(samples, _boundary(samples, paused)))
    for index, (file, start, end, boundaries) in enumerate(SENTENCES):
        if is_wanted(index) and file in files:
            add(index, f"{file} {start}", "real", samples := real(file, start, end))
            for at in boundaries:
                add(index, f"{file} {start} | {at}", "real", *_paused(samples, int((at - start) * RATE)))
    for index, (file, start, at, end) in enumerate(HESITATIONS):
        if is_wanted(index) and file in files:
            add(index, f"{file} {start} | {at}", "real", real(file, start, end), int((at - start) * RATE))
    for index, file in enumerate(OTHER_LANGUAGES):
        if is_wanted(index) and file in files:
            add(index, file, "other languages", samples := real(file, 0, 30))
            middle = int(np.searchsorted(energy := np.cumsum(samples**2), energy[-1] / 2))
            at = _quietest(samples, middle - RATE // 4, middle + RATE // 4)
            add(index, f"{file} |", "other languages", *_paused(samples, at))
    return turns


def _paused(samples: np.ndarray, at: int) -> tuple[np.ndarray, int]:
    """With 0.5 to 1.5 s of silence put in. The edges fade, since a click would give the cut away."""
    silence = np.zeros(int(np.random.default_rng(at).uniform(0.5, 1.5) * RATE), np.float32)
    fade = np.minimum(1, np.abs(np.arange(len(samples)) - at) / (RATE // 100), dtype=np.float32)
    return np.insert(samples * fade, at, silence), at + len(silence) // 2


def _quietest(samples: np.ndarray, start: int, stop: int) -> int:
    return start + int(np.convolve(samples**2, np.hanning(RATE // 50), "same")[start:stop].argmin())


@functools.cache
def _listener() -> tuple[Any, Any]:
    from transformers import AutoModelForCTC, AutoProcessor

    return AutoProcessor.from_pretrained(LISTENER), AutoModelForCTC.from_pretrained(LISTENER)


def _boundary(samples: np.ndarray, text: str) -> int:
    """The quietest moment between the words on either side of the "|"."""

    def write(path: Path) -> None:
        processor, model = _listener()
        heard = model.requires_grad_(False)(**processor(samples, sampling_rate=RATE, return_tensors="pt"))
        words = processor.tokenizer.decode(heard.logits[0].argmax(-1), output_word_offsets=True).word_offsets

        def likeness(count: int) -> float:
            sides = [" ".join(word["word"] for word in side) for side in (words[:count], words[count:])]
            pairs = zip(sides, text.upper().split(" | "), strict=True)
            return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

        count = max(range(1, len(words)), key=likeness)
        start, stop = words[count - 1]["end_offset"], words[count]["start_offset"]
        path.write_text(str(_quietest(samples, start * LISTENER_HOP, stop * LISTENER_HOP + 1)))

    return int(cached(f"boundaries/{digest(samples.tobytes())}", write).read_text())
