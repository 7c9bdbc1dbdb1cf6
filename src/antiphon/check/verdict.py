"""Decides what is wrong with one reply."""

from dataclasses import dataclass

import numpy as np

from antiphon.check.cases import Case
from antiphon.check.listener import Listener
from antiphon.check.replies import MAX_SECONDS, Reply
from antiphon.check.sound import end_of_sound, longest_silence, starvation
from antiphon.check.words import compare
from antiphon.media.audio import decode_pcm16
from antiphon.protocol.parts import INPUT_RATE, Samples

MIN_SIMILARITY = 0.9
MAX_STARVATION, MAX_SILENCE, MAX_TAIL = 0.1, 1.5, 1.0  # Seconds
_ENDING = 8 * INPUT_RATE


@dataclass(frozen=True)
class Verdict:
    reply: Reply
    heard: str
    words: int
    similarity: float
    ending_fault: str
    starvation: float
    silence: float
    faults: list[str]


async def _sound_outlasts_words(listener: Listener, samples: Samples, heard: list[str]) -> bool:
    """Whisper writes nothing for noise, and its timestamps are rough. So cut the end off and listen again."""
    cut = max(0, end_of_sound(samples) - int(MAX_TAIL * INPUT_RATE))
    shortened = await listener.transcribe(samples[max(0, cut - _ENDING) : cut])
    return not compare(heard, listener.words(shortened)).unheard


async def judge(listener: Listener, case: Case, reply: Reply, may_starve: bool = False) -> Verdict:
    samples: Samples = np.zeros(0, np.float32)
    if len(reply.pcm) > 1:
        samples = decode_pcm16(bytes(reply.pcm), reply.rate, MAX_SECONDS).samples
    transcript = await listener.transcribe(samples)
    said, heard = listener.words(reply.text), listener.words(transcript)
    match, starved, silence = compare(said, heard), starvation(reply.pieces), longest_silence(samples)
    ending = match.ending_fault
    if heard and not ending and await _sound_outlasts_words(listener, samples, heard):
        ending = f"extra sound: it goes on {MAX_TAIL:g} s or more after the last word"
    tests = [
        (not said, "the reply has no words"),
        (not len(samples), "the reply has no audio"),
        (match.similarity < MIN_SIMILARITY, f"similarity {match.similarity:.3f} is under {MIN_SIMILARITY}"),
        (bool(ending), ending),
        (starved > MAX_STARVATION and not may_starve, f"gap: playback starved for {starved:.2f} s"),
        (silence > MAX_SILENCE, f"gap: {silence:.2f} s of silence"),
        (case.is_cut and reply.finish_reason != "length", "max_tokens did not end the answer"),
    ]
    faults = [reply.error] if reply.error else [fault for failed, fault in tests if failed]
    return Verdict(reply, transcript, len(said), match.similarity, ending, starved, silence, faults)
