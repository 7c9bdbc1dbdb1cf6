"""The speed table's last row. Run as a module, this is its peer: it loads the default model's parts."""

import subprocess
import sys
import time

from benchmarks.speed.turns import Row, take_turns


def second_start(rounds: int) -> Row:
    """Each side is a new process. Ours must also answer a question, and the peer need only load."""
    from benchmarks.harness.server import connect, serve

    def peer() -> float:
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE) as process:
            assert process.stdout
            if process.stdout.readline() != b"Loaded\n":
                raise RuntimeError("transformers could not load the models.")
            return time.perf_counter() - start

    def ours() -> float:
        start, question = time.perf_counter(), {"role": "user", "content": "What is the capital of France?"}
        with serve() as server, connect(server.url) as client:
            client.post("/v1/chat/completions", json={"messages": [question], "temperature": 0})
            return time.perf_counter() - start

    row = Row(
        "Second start to first answer",
        "s",
        notes=["ours answers a typed question; transformers and Piper only load"],
    )
    row.peer, row.ours = take_turns(peer, ours, [()] * (rounds + 1))
    return row


def _load_with_transformers() -> None:
    from transformers import AutoModelForImageTextToText, AutoModelForSpeechSeq2Seq, AutoProcessor

    from benchmarks.inputs.audio import load_voice

    held: list[object] = [load_voice("en_US-ljspeech-medium")]
    for kind, name in (
        (AutoModelForSpeechSeq2Seq, "openai/whisper-base"),
        (AutoModelForImageTextToText, "HuggingFaceTB/SmolVLM-500M-Instruct"),
    ):
        held += [AutoProcessor.from_pretrained(name), kind.from_pretrained(name)]
    print("Loaded", flush=True)


if __name__ == "__main__":
    _load_with_transformers()
