"""Compares three signs that a turn has ended: its words, the LLM's opinion of them, and Smart Turn."""

import argparse
import json
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from antiphon.media.smart_turn import SmartTurn
from antiphon.media.voice_activity import FRAME, VoiceActivity
from antiphon.protocol.events import Logprob
from antiphon.text.turn_ends import LEAST_CHANCE, chance_of_end, is_unfinished, to_continue
from benchmarks.harness.cache import cached, digest
from benchmarks.harness.report import print_table, progress
from benchmarks.harness.server import connect
from benchmarks.inputs.audio import RATE, to_wav
from benchmarks.quality.turn_set import Turn, add_arguments, load_turns, with_noise

_SIGNS = "words", "LLM", "Smart Turn"
_COMBINATIONS = [*zip(_SIGNS), _SIGNS[:2], _SIGNS[::2], _SIGNS]


def until_pause(turn: Turn) -> np.ndarray:
    """What the server has when the pause, or else the end, begins."""
    samples = np.concatenate([turn.samples[: turn.pause], with_noise(np.zeros(RATE // 2, np.float32))])
    return samples[: (np.flatnonzero(VoiceActivity()(samples) >= 0.35)[-1] + 2) * FRAME]


def ask_llm(client: httpx.Client, words: str) -> float:
    if not (text := to_continue(words)):
        return 1
    body = {
        "messages": [{"role": "user", "content": text}],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 1,
        "logprobs": True,
        "top_logprobs": 20,
    }
    [choice] = client.post("/v1/chat/completions", json=body).json()["choices"]
    likely = choice["logprobs"]["content"][0]["top_logprobs"]
    return chance_of_end(Logprob(0, each["token"].encode(), each["logprob"]) for each in likely)


def ask_server(client: httpx.Client, samples: np.ndarray) -> dict[str, Any]:
    """The transcript, and the LLM's probability that a full stop or the turn's end follows its last word."""
    recording = to_wav(samples)

    def write(path: Path) -> None:
        words = client.post("/v1/audio/transcriptions", files={"file": recording}).json()["text"].strip()
        path.write_text(json.dumps({"words": words, "llm": ask_llm(client, words)}))

    return json.loads(cached(f"turn-signals/{digest(recording)}", write).read_text())


def _waits(sign: dict[str, Any], is_english: bool) -> set[str]:
    """The signs that say that more is to come."""
    says = {
        "words": is_unfinished(sign["words"], is_english),
        "LLM": is_english and to_continue(sign["words"]) and sign["llm"] < LEAST_CHANCE,
        "Smart Turn": sign["sound"] < 0.5,
    }
    return {name for name in says if says[name]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of a running `antiphon serve`")
    parser.add_argument("turn_model", type=Path, help="Smart Turn's .onnx file")
    add_arguments(parser)
    flags = parser.parse_args()
    smart_turn, signs = SmartTurn(flags.turn_model), []
    with connect(flags.url) as client:
        for turn in load_turns(flags):
            samples = until_pause(turn)
            signs.append((turn, sign := ask_server(client, samples) | {"sound": smart_turn(samples)}))
            progress(f"{sign['llm']:.3f} {sign['sound']:.3f} {turn.name} -> {sign['words']}")
    rows = []
    for group in dict.fromkeys(turn.group for turn, _ in signs):
        waits = [
            (turn, _waits(sign, group != "other languages")) for turn, sign in signs if turn.group == group
        ]
        for used in _COMBINATIONS:
            missed = [not says & {*used} for turn, says in waits if turn.pause]
            held = [bool(says & {*used}) for turn, says in waits if not turn.pause]
            rows.append(
                [group, " or ".join(used), *(f"{sum(each)} of {len(each)}" for each in (missed, held))]
            )
    print_table(["Speech", "Sign", "Pauses taken for ends", "Ends taken for pauses"], rows)


if __name__ == "__main__":
    main()
