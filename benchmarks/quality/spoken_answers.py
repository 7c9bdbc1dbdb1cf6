"""End to end with the stock client: does the speech say what the text says?

Sends a recording, a photo and a video, once each, and has a larger Whisper listen to the answers.
"""

import argparse
import base64
import difflib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openai import OpenAI

from benchmarks.harness.report import print_machine, print_table
from benchmarks.harness.server import PeakMemory, serve
from benchmarks.inputs.audio import RATE, SPEECH_RATE, add_media_argument, decode, from_pcm16, to_wav
from benchmarks.peers.whisper import ReferenceWhisper, english_normaliser

LISTENER = "openai/whisper-small"
MIN_SIMILARITY = 0.9


@dataclass(frozen=True)
class Answer:
    text: str
    pcm: bytes


def questions(media: Path) -> dict[str, list[dict[str, Any]]]:
    def encoded(name: str) -> str:
        return base64.b64encode((media / name).read_bytes()).decode()

    return {
        "jfk.flac": [
            {"type": "input_audio", "input_audio": {"data": encoded("jfk.flac"), "format": "flac"}},
            {"type": "text", "text": "What is the speaker asking people to do?"},
        ],
        "cat.png": [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded('cat.png')}"}},
            {"type": "text", "text": "What is in this picture?"},
        ],
        "big-buck-bunny.mp4": [
            {
                "type": "video_url",
                "video_url": {"url": f"data:video/mp4;base64,{encoded('big-buck-bunny.mp4')}"},
            },
            {"type": "text", "text": "What happens in this video?"},
        ],
    }


def ask(client: OpenAI, model: str, content: list[dict[str, Any]]) -> Answer:
    text, pcm = "", b""
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": content}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        temperature=0,
        stream=True,
    ):
        for choice in chunk.choices:
            audio = choice.delta.to_dict().get("audio") or {}
            text += audio.get("transcript") or ""
            pcm += base64.b64decode(audio.get("data") or "")
    return Answer(text, pcm)


def ask_all(base_url: str, contents: dict[str, list[dict[str, Any]]]) -> dict[str, Answer]:
    with OpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:
        model = client.models.list().data[0].id
        return {name: ask(client, model, content) for name, content in contents.items()}


def similarity(said: list[str], heard: list[str]) -> float:
    if not said:  # Two empty lists would be a perfect match.
        return 0.0
    return difflib.SequenceMatcher(None, said, heard, autojunk=False).ratio()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_media_argument(parser)
    parser.add_argument("--base-url", help="of a running server, ending in /v1; by default one is started")
    args = parser.parse_args()

    contents = questions(args.media)
    if args.base_url:
        answers = ask_all(args.base_url, contents)
        memory = "not measured, as the server was started elsewhere"
    else:
        with serve() as server, PeakMemory(server.process) as peak:
            answers = ask_all(f"{server.url}/v1", contents)
        memory = f"{peak.bytes / 1e9:.2f} GB"

    listener, normalise = ReferenceWhisper(LISTENER), english_normaliser()
    rows, scores = [], []
    for name, answer in answers.items():
        heard, seconds = "", 0.0
        if answer.pcm:
            samples = decode(to_wav(from_pcm16(answer.pcm), SPEECH_RATE))
            heard, seconds = listener.transcribe([samples], ["en"])[0][0], len(samples) / RATE
        scores.append(similarity(normalise(answer.text).split(), normalise(heard).split()))
        rows.append([name, answer.text, heard, f"{seconds:.1f}", f"{scores[-1]:.3f}"])
    print_table(["Input", "Text", f"Heard by {LISTENER}", "Seconds", "Similarity of words"], rows)
    print(f"Peak resident memory of the server while answering: {memory}.")
    print_machine("openai", "transformers")
    if min(scores) < MIN_SIMILARITY:
        sys.exit(f"A spoken answer is less than {MIN_SIMILARITY} similar to its text.")


if __name__ == "__main__":
    main()
