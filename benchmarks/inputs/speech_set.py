"""Real and synthetic speech with known words, from a single word to over a minute."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness.report import print_table
from benchmarks.inputs import texts
from benchmarks.inputs.audio import (
    DEFAULT_MEDIA,
    RATE,
    add_media_argument,
    decode,
    from_pcm16,
    synthesise,
    to_pcm16,
)

# The first LibriSpeech text is the corpus's own; the others are model-labelled.
RECORDINGS = {
    "jfk.flac": "And so my fellow Americans, ask not what your country can do for you, "
    "ask what you can do for your country.",
    "librispeech-2412-153948-0000.flac": "If the reader will excuse me, I will say nothing of my "
    "antecedents, nor of the circumstances which led me to leave my native country. The narrative would be "
    "tedious to him and painful to myself.",
    "librispeech-2412-153948-0001.flac": "It will be seen that I did not succeed in my design, and that "
    "however much I may have met with that was new and strange, I have been unable to reap any pecuniary "
    "advantage.",
    "common-voice-651325.mp3": "Every purchase is a vote.",
}
# Indices into RECORDINGS, and the seconds of silence between them.
JOINS = [((0, 1, 2), 0.3), ((3, 2, 0, 1), 1.5), ((1, 3, 2, 0), 0.0)]
VOICES = [f"en_US-{name}-medium" for name in ("john", "ljspeech", "kristin", "norman", "bryce")]
# Speed, and signal-to-noise ratio in dB. Seven shares no factor with five, so each voice meets each.
CONDITIONS = [(1.0, None), (1.0, 20), (1.2, None), (1.0, None), (1.0, 10), (0.85, None), (1.0, None)]
LENGTHS = {"under 2 s": 2, "2-8 s": 8, "8-30 s": 30, "over 30 s": float("inf")}
GROUPS = ["real", "real, joined", *(f"synthetic, {length}" for length in LENGTHS)]


@dataclass(frozen=True, eq=False)
class Clip:
    name: str
    group: str
    samples: np.ndarray  # Mono float32 at 16 kHz, on the 16-bit grid so that a WAV file holds it exactly.
    text: str

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE


def load_clips(media: Path = DEFAULT_MEDIA) -> list[Clip]:
    return _real(media) + _synthetic()


def five_minutes(media: Path = DEFAULT_MEDIA) -> Clip:
    """The real recordings, then stories and paragraphs in two voices."""
    said = [(clip.text, clip.samples) for clip in _real(media)[: len(RECORDINGS)]]
    for index, text in enumerate(texts.STORIES + texts.PARAGRAPHS):
        if sum(len(samples) for _, samples in said) < 295 * RATE:
            said.append((text, synthesise(text, VOICES[index % 2])))
    samples = np.concatenate([np.pad(samples, (0, RATE // 2)) for _, samples in said])
    return Clip("five-minutes", "joined", samples, " ".join(text for text, _ in said))


def _real(media: Path) -> list[Clip]:
    clean = [
        Clip(Path(file).stem, "real", decode((media / file).read_bytes()), text)
        for file, text in RECORDINGS.items()
    ]
    noisy = [Clip(f"{c.name}-10dB", "real", _add_noise(c.samples, 10), c.text) for c in clean]
    joined = []
    for number, (order, gap) in enumerate(JOINS):
        silence = np.zeros(int(gap * RATE), np.float32)
        samples = np.concatenate([piece for index in order for piece in (clean[index].samples, silence)])
        text = " ".join(clean[index].text for index in order)
        joined.append(Clip(f"joined-{number}", "real, joined", samples, text))
    return clean + noisy + joined


def _synthetic() -> list[Clip]:
    clips = []
    for index, text in enumerate(
        texts.PHRASES + texts.QUESTIONS + texts.SENTENCES + texts.PARAGRAPHS + texts.STORIES
    ):
        voice = VOICES[index % len(VOICES)]
        speed, decibels = CONDITIONS[index % len(CONDITIONS)]
        samples = synthesise(text, voice, speed)
        name = f"{index:02}-{voice.split('-')[1]}"
        if speed != 1:
            name += f"-x{speed}"
        if decibels is not None:
            samples = _add_noise(samples, decibels)
            name += f"-{decibels}dB"
        length = next(label for label, limit in LENGTHS.items() if len(samples) < limit * RATE)
        clips.append(Clip(name, f"synthetic, {length}", samples, text))
    return clips


def _add_noise(samples: np.ndarray, decibels: float) -> np.ndarray:
    level = np.sqrt(np.mean(samples**2)) * 10 ** (-decibels / 20)
    noise = np.random.default_rng(len(samples)).normal(0, level, len(samples))
    return from_pcm16(to_pcm16(samples + noise))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_media_argument(parser)
    clips = load_clips(parser.parse_args().media)
    rows = []
    for group in (*GROUPS, "all"):
        members = [clip for clip in clips if group in (clip.group, "all")]
        words = sum(len(clip.text.split()) for clip in members)
        rows.append([group, len(members), words, f"{sum(clip.seconds for clip in members):.0f}"])
    print_table(["Group", "Clips", "Words", "Seconds"], rows)


if __name__ == "__main__":
    main()
