"""Made-up sounds and pictures."""

import io
import wave

import numpy as np
from PIL import Image

RATE = 16_000


def tones(seconds, seed=0):
    """Five notes a second, over a little noise."""
    random, count = np.random.default_rng(seed), round(seconds * RATE)
    pitches = random.uniform(100, 2000, count // 3200 + 1).repeat(3200)[:count]
    samples = 0.3 * np.sin(2 * np.pi * pitches.cumsum() / RATE) + random.normal(0, 0.01, count)
    return samples.astype(np.float32)


def patches(height, width, seed=0):
    """Blocks of colour, eight pixels a side."""
    blocks = np.random.default_rng(seed).integers(256, size=(height // 8 + 1, width // 8 + 1, 3))
    return blocks.repeat(8, 0).repeat(8, 1)[:height, :width].astype(np.uint8)


def wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
