"""The speed table's rows of sound, against faster-whisper, llama.cpp and Piper."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
from faster_whisper import BatchedInferencePipeline
from transformers import AutoTokenizer

from benchmarks.inputs import texts
from benchmarks.inputs.audio import RATE, synthesise
from benchmarks.inputs.speech_set import five_minutes
from benchmarks.peers import convert, llama
from benchmarks.peers.cascade import CascadePeer, load_ears
from benchmarks.quality.word_errors import normalise
from benchmarks.speed.text_rows import MODEL, distinct_prompts
from benchmarks.speed.timed_requests import TimedRequests
from benchmarks.speed.turns import Row, take_turns

MANNERS = [
    "Helpfully", "Kindly", "Politely", "Calmly", "Patiently", "Warmly",
    "Honestly", "Clearly", "Carefully", "Plainly", "Simply", "Directly",
]  # fmt: skip


def spoken_question(number: int) -> tuple[str, np.ndarray]:
    """A system message and a recording. When the questions run out, they return a little faster."""
    lap, index = divmod(number, len(texts.QUESTIONS))
    system = f"{MANNERS[number % len(MANNERS)]} answer the user's questions in full sentences."
    return system, synthesise(texts.QUESTIONS[index], "en_US-john-medium", speed=1 + 0.02 * lap)


def first_speech(title: str, ours: TimedRequests, rounds: int) -> Row:
    row, inputs = Row(title, "ms"), [spoken_question(number) for number in range(rounds + 1)]
    with (
        contextlib.closing(llama.Model(convert.smollm_q8(MODEL))) as model,
        contextlib.closing(llama.fastest_context(model, [next(distinct_prompts(36))], 10)) as context,
    ):
        peer = CascadePeer(context, AutoTokenizer.from_pretrained(MODEL))
        row.peer, row.ours = take_turns(peer.seconds_to_speech, ours.seconds_to_speech, inputs)
    row.notes.append(f"llama.cpp Q8_0, {context.settings}")
    return row


def transcription(media: Path, ours: TimedRequests, rounds: int) -> Row:
    """The peer has beam 1, and the faster of its two pipelines. Both sides are given the language."""
    clip, ears, errors = five_minutes(media), load_ears(), defaultdict(list)
    pipelines = {"sequential": ears, "batched": BatchedInferencePipeline(ears)}

    def peer(name: str, samples: np.ndarray) -> str:
        segments, _ = pipelines[name].transcribe(samples, language="en", beam_size=1, temperature=0.0)
        return "".join(segment.text for segment in segments)

    def timed(side: str, transcribe: Callable[[np.ndarray], str], samples: np.ndarray) -> float:
        start, text = time.perf_counter(), transcribe(samples)
        seconds = time.perf_counter() - start
        if len(samples) == len(clip.samples):
            errors[side].append(jiwer.wer(normalise(clip.text), normalise(text)))
        return seconds

    opening = clip.samples[: 5 * RATE]
    peer("batched", opening)  # Loads its speech detector.
    best = min(pipelines, key=lambda name: timed(name, partial(peer, name), clip.samples))
    # Faint noise makes each round new to the server's cache.
    noises = (np.random.default_rng(seed).normal(0, 1e-4, len(clip.samples)) for seed in range(rounds))
    inputs = [(opening,), *(((clip.samples + noise).astype(np.float32),) for noise in noises)]
    row = Row(f"Transcribing {clip.seconds / 60:.0f} minutes", "s")
    row.peer, row.ours = take_turns(
        partial(timed, "peer", partial(peer, best)), partial(timed, "ours", ours.transcribe), inputs
    )
    rates = " against ".join(f"{statistics.mean(errors[side]):.2%}" for side in ("ours", "peer"))
    row.notes += [
        f"word errors {rates}, in {len(clip.text.split())} words",
        f"faster-whisper's {best} pipeline",
    ]
    return row
