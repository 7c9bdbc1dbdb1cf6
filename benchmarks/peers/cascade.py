"""The usual way to answer aloud: faster-whisper, then llama.cpp to the first clause, then Piper."""

import codecs
import itertools
import time

import numpy as np
from faster_whisper import WhisperModel
from transformers import PreTrainedTokenizerBase

from antiphon.text.speakable import Clauses
from benchmarks.harness.playback import first_sound
from benchmarks.harness.report import cores, progress
from benchmarks.inputs.audio import load_voice
from benchmarks.peers import convert, llama

MAX_TOKENS = 128


def load_ears() -> WhisperModel:
    folder = convert.whisper_int8("openai/whisper-base")
    return WhisperModel(str(folder), device="cpu", compute_type="int8", cpu_threads=cores())


class CascadePeer:
    def __init__(self, context: llama.Context, tokenizer: PreTrainedTokenizerBase) -> None:
        self._ears = load_ears()
        self._context = context
        self._tokenizer = tokenizer
        self._voice = load_voice("en_US-ljspeech-medium")

    def seconds_to_speech(self, system: str, samples: np.ndarray) -> float:
        start = time.perf_counter()
        segments, _ = self._ears.transcribe(
            samples, language="en", beam_size=1, temperature=0.0, without_timestamps=True
        )
        question = "".join(segment.text for segment in segments).strip()
        heard = time.perf_counter()
        clause = self._first_clause(system, question)
        written = time.perf_counter()
        pieces = ((time.perf_counter(), chunk.audio_float_array) for chunk in self._voice.synthesize(clause))
        audible = first_sound(pieces, self._voice.config.sample_rate)
        stages = " + ".join(f"{1000 * part:.0f}" for part in np.diff([start, heard, written, audible]))
        progress(f"  peer: {question!r} -> {clause!r} ({stages} ms)")
        return audible - start

    def _first_clause(self, system: str, question: str) -> str:
        model = self._context.model
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        clauses = Clauses()  # The server's own rule, so that neither side wins by speaking less.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for (token,) in itertools.islice(self._context.generate([model.tokenize(prompt)]), MAX_TOKENS):
            if model.ends_answer(token):
                break
            if ready := clauses.push(decoder.decode(model.piece(token))):
                return ready[0]
        return clauses.flush()[0]
