"""A Transcribe family that gives each word as soon as the space after it has been heard."""

import numpy as np

from antiphon.plugin import INPUT_RATE, Footprint, Segment, Word, given
from tests.toys.tones import SECONDS, character

ROLE, WEIGHTS = "asr_model", None
_SIZE = round(SECONDS * INPUT_RATE)


def footprint(config):
    return Footprint()


async def _characters(sound):
    """Each, with the time at which it ends."""
    unread, count = np.zeros(0, np.float32), 0
    async for piece in sound:
        unread = np.concatenate([unread, piece.samples])
        while len(unread) >= _SIZE:
            tone, unread, count = unread[:_SIZE], unread[_SIZE:], count + 1
            yield character(tone, INPUT_RATE), count * SECONDS
    yield "", (count + 1) * SECONDS


class Detoner:
    def __init__(self, materials):
        pass

    def transcribe(self, scope, request):
        return self.transcribe_live(scope, request, given(request.audio))

    async def transcribe_live(self, scope, request, sound):
        word = ""
        async for letter, time in _characters(sound):
            if letter.strip():
                word += letter
            elif word:
                start, end = round(time - SECONDS * (len(word) + 1), 1), round(time - SECONDS, 1)
                yield Segment(start, end, f" {word}", words=(Word(start, end, word),))
                word = ""


load = Detoner
