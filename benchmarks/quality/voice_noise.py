"""How a Piper voice's noise changes the words that a listener gets wrong. The listener is whisper-small."""

import argparse

import httpx
import jiwer
import numpy as np
from piper import SynthesisConfig

from antiphon.models.piper.model import MOST_NOISE
from benchmarks.harness.report import print_machine, print_table
from benchmarks.harness.server import connect, serve
from benchmarks.inputs import texts
from benchmarks.inputs.audio import load_voice, to_wav
from benchmarks.quality.word_errors import normalise

VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
SAID = texts.PHRASES + texts.QUESTIONS + texts.SENTENCES


def heard(client: httpx.Client, name: str, noise: float, text: str) -> str:
    chunks = list(load_voice(name).synthesize(text, SynthesisConfig(noise_scale=noise, volume=0.9)))
    sound = to_wav(np.concatenate([chunk.audio_float_array for chunk in chunks]), chunks[0].sample_rate)
    files = {"file": ("said.wav", sound, "audio/wav")}
    return client.post("/v1/audio/transcriptions", data={"language": "en"}, files=files).json()["text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voices", nargs="+", default=VOICES)
    parser.add_argument("--takes", type=int, default=3, help="how often each text is spoken")
    args = parser.parse_args()
    said, rows = SAID * args.takes, []
    expected = list(map(normalise, said))
    with (
        serve("openai/whisper-small", "--disable-uvicorn-access-log") as server,
        connect(server.url) as client,
    ):
        for name in args.voices:
            for noise in (load_voice(name).config.noise_scale, MOST_NOISE):
                found = [normalise(heard(client, name, noise, text)) for text in said]
                exact = sum(map(str.__eq__, expected, found))
                rows.append([name, noise, f"{jiwer.wer(expected, found):.2%}", f"{exact} of {len(said)}"])
    print_table(["Voice", "Noise", "Word errors", "Heard exactly"], rows)
    print(f"{sum(len(text.split()) for text in expected)} words a row.")
    print_machine("antiphon", "piper-tts", "jiwer")


if __name__ == "__main__":
    main()
