"""What is asked. No two questions are alike, so that no cache can flatter the server."""

import base64
import io
import itertools
from dataclasses import dataclass

import numpy as np
from PIL import Image

from antiphon.media.encode import encode_audio
from antiphon.protocol.parts import INPUT_RATE, Samples

# Each is one token in most vocabularies.
_WORDS = """
    river garden window morning friend mountain letter bridge winter market doctor island kitchen forest
    train paper music horse village storm bread teacher ship moon door city child road fire house field bird
    summer lake table stone night king farm snow book tree rain dog wind gold boat hill school coffee star
    """.split()  # noqa: SIM905
_SENTENCE_WORDS = 10
_NOISE = 1e-4


@dataclass(frozen=True)
class Question:
    words: str  # In sentences, so that they can also be read aloud
    sound: Samples | None
    seed: int

    @property
    def text(self) -> str:
        return f"{self.words} Write a long story about those things."

    def wav(self) -> bytes:
        assert self.sound is not None
        return encode_audio(self.sound, "wav", INPUT_RATE)

    def picture_url(self, size: tuple[int, int]) -> str:
        patches, file = np.random.default_rng(self.seed).integers(0, 256, (8, 8, 3), np.uint8), io.BytesIO()
        Image.fromarray(patches).resize(size, Image.Resampling.BILINEAR).save(file, "JPEG")
        return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


class Questions:
    def __init__(self, words: int, recording: Samples | None, seed: int) -> None:
        self._words = words
        self._recording = recording
        self._seed = seed
        self._numbers = itertools.count()

    def make(self) -> Question:
        random = np.random.default_rng([self._seed, next(self._numbers)])
        words = random.choice(_WORDS, self._words).tolist()
        sentences = (
            words[start : start + _SENTENCE_WORDS] for start in range(0, len(words), _SENTENCE_WORDS)
        )
        if (sound := self._recording) is not None:
            sound = sound + _NOISE * random.standard_normal(len(sound), np.float32)
        text = " ".join(" ".join(sentence).capitalize() + "." for sentence in sentences)
        return Question(text, sound, int(random.integers(2**31)))
