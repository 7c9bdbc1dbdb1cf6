"""Counts the peak memory of each large model at full size, under load and with default flags, with no GPU."""

import argparse
import asyncio
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from antiphon.engine.engine import Engine
from antiphon.engine.scope import Scope
from antiphon.loader import sizing
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import LoadError
from antiphon.protocol.parts import INPUT_RATE, Audio, Message, Part, Picture
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.worker.loading import load_model
from benchmarks.gpu.driver import Reply, ask
from benchmarks.gpu.enlarged import enlarge
from benchmarks.gpu.meta_card import Card, meta_card
from benchmarks.inputs.bagel_cases import Cases
from benchmarks.peers.omni import copy_tokenizer, real_settings

CARDS = {24: 24_564, 48: 46_068, 80: 81_559}  # The mebibytes of an RTX 4090, an L40S and an H100
_CONTEXT_BYTES = 2**30  # CUDA's own
_RANDOM = np.random.default_rng(0)


def _write_qwen3_omni(source: Path, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(real_settings(source, {})))
    copy_tokenizer(source, folder)


WRITERS: dict[str, Callable[[Path, Path], object]] = {
    "qwen3-omni": _write_qwen3_omni,
    "minicpm-o": lambda source, folder: enlarge(source / "tiny", folder),
    "bagel": lambda source, folder: Cases(source).write_config(folder),
}


def recording(seconds: float) -> Audio:
    return Audio(0.1 * _RANDOM.standard_normal(round(seconds * INPUT_RATE), np.float32))


def picture(side: int) -> Picture:
    return Picture(_RANDOM.integers(256, size=(side, side, 3), dtype=np.uint8))


class Counted:
    def __init__(self, folder: Path, card: Card, runner: asyncio.Runner) -> None:
        self.card, self._runner = card, runner
        with patch.object(sizing, "precision_of", wraps=sizing.precision_of) as chosen:
            self.model, self.engine, _ = load_model(EngineConfig(str(folder), load_format="dummy"))
        self.precision = sizing.precision_of(*chosen.call_args.args).quantization
        self.loaded = card.held
        self._computing = runner.get_loop().create_task(self.engine.run())
        runner.run(self._warm_up())

    async def _warm_up(self) -> None:
        async with Scope("warm-up") as scope:
            await self.model.warm_up(scope)

    def chat(self, *parts: Part, codes: int = 0, **fields: Any) -> ChatRequest:
        """With `codes`, it is spoken, and the talker takes that many steps."""
        [letter] = self.model.thinker.tokenizer.encode("a")
        usual = {
            "sampling": SamplingParams(max_tokens=2, min_tokens=2, logit_bias={letter: 100}),
            "later_stages": (SamplingParams(max_tokens=codes, min_tokens=codes),) if codes else (),
            "voice": self.model.info.voices[0] if codes else None,
            "is_streamed": True,
            "reasoning_effort": "none",
        }
        return ChatRequest(messages=(Message("user", parts),), **usual | fields)

    def all(self, requests: Sequence[ChatRequest]) -> list[Reply]:
        async def together() -> list[Reply]:
            return await asyncio.gather(*(ask(self.model, request) for request in requests))

        return self._runner.run(together())

    def heavy_load(self, pictures: int, speakers: int) -> list[ChatRequest]:
        """The largest of each kind of request, as far as the context allows."""
        info, chat = self.model.info, self.chat
        room = info.max_model_len - 200
        side = 32 * int(min(112, room**0.5))
        requests = [chat("b" * min(room, 9000)), *(chat(picture(side)) for _ in range(pictures))]
        if info.drawing_side:
            edit = Drawing(num_inference_steps=2)
            return requests + [chat(picture(1024), "Edit", drawing=edit) for _ in range(pictures)]
        requests.append(chat(recording(min(300, room // 14))))
        if not info.clones_voices:
            return requests + [chat("Hello", codes=60) for _ in range(speakers)]
        voices = [recording(seconds) for seconds in (30, 8, 30, 18, 8)]
        requests.append(chat("Hello", codes=2048, voice_sample=voices[0], is_streamed=False))
        return requests + [chat("Hello", codes=56, voice_sample=voices[each % 5]) for each in range(speakers)]


@contextmanager
def counted(source: Path, gigabytes: int) -> Iterator[Counted]:
    """`source` is a model's folder of references, whose name says which model it is."""
    with tempfile.TemporaryDirectory() as folder:
        WRITERS[source.name](source, Path(folder))
        with meta_card(CARDS[gigabytes] * 2**20 - _CONTEXT_BYTES) as card, asyncio.Runner() as runner:
            yield Counted(Path(folder), card, runner)


def cache_bytes(engine: Engine) -> int:
    return engine.blocks.size * max(each.decoder.page_bytes for each in engine.schedulers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("../shared/models"))
    parser.add_argument("--models", nargs="+", choices=WRITERS, default=[*WRITERS])
    parser.add_argument("--cards", nargs="+", type=int, choices=CARDS, default=[*CARDS], metavar="GB")
    flags = parser.parse_args()
    print("| Model | Card | Precision | Context | Weights | Cache | Peak | Of |\n" + "|---" * 8 + "|")
    for name, gigabytes in ((name, each) for name in flags.models for each in flags.cards):
        try:
            with counted(flags.source / name, gigabytes) as served:
                served.all(served.heavy_load(pictures=8, speakers=32))
        except LoadError as refusal:
            print(f"| {name} | {gigabytes} GB | {refusal.message} |", flush=True)
            continue
        cache, card, context = cache_bytes(served.engine), served.card, served.model.info.max_model_len
        sizes = " | ".join(
            f"{each / 1e9:.1f}" for each in (served.loaded - cache, cache, card.peak, card.size)
        )
        print(f"| {name} | {gigabytes} GB | {served.precision} | {context:,} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
