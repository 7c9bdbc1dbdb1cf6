"""The speed table's rows of text, against llama.cpp."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from antiphon.kernels.weights import GROUP
from antiphon.loader.footprint import decoder_footprint
from benchmarks.inputs import texts
from benchmarks.peers import convert, llama
from benchmarks.speed.bandwidth import read_bandwidth
from benchmarks.speed.timed_requests import TimedRequests
from benchmarks.speed.turns import Row, take_turns

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# int4's scales and eight-bit head are not counted, so its share of the bandwidth is a lower bound.
_WEIGHT_BYTES = {"int8": 1 + 4 / GROUP, "int4": 0.5}
_TRIAL_TOKENS = 16


@dataclass(frozen=True)
class TextWork:
    title: str
    streams: int
    prompt_tokens: int
    new_tokens: int
    quantization: str = "int8"
    is_prompt_cached: bool = False

    def __call__(self, ours: TimedRequests, rounds: int) -> Row:
        counted = self.prompt_tokens if self.new_tokens == 1 else self.new_tokens
        row = Row(self.title, "tokens/s", self.streams * counted)
        path = (convert.smollm_q4 if self.quantization == "int4" else convert.smollm_q8)(MODEL)
        bandwidths: list[float] = []

        def timed(*arguments: Any) -> float:
            seconds = (ours.seconds_after if self.is_prompt_cached else ours.seconds)(*arguments)
            if self.streams == 1 and self.new_tokens > 1:  # On a shared host, it changes from round to round.
                bandwidths.append(read_bandwidth())
            return seconds

        with contextlib.closing(llama.Model(path)) as model:
            compare = self._after_prompt if self.is_prompt_cached else self._whole
            settings = compare(row, model, timed, rounds)
        if bandwidths:
            row.notes.append(self._share(statistics.median(row.ours), bandwidths[1:]))
        row.notes.append(f"llama.cpp {path.stem[-4:].upper()}, {settings}")
        return row

    def _whole(self, row: Row, model: llama.Model, ours: Callable[..., float], rounds: int) -> llama.Settings:
        source, trial = distinct_prompts(self.prompt_tokens), min(self.new_tokens, _TRIAL_TOKENS)
        inputs = [
            (list(itertools.islice(source, self.streams)), count)
            for count in [trial] + [self.new_tokens] * rounds
        ]
        with contextlib.closing(llama.fastest_context(model, *inputs[0])) as peer:
            row.peer, row.ours = take_turns(peer.seconds, ours, inputs)
        return peer.settings

    def _after_prompt(
        self, row: Row, model: llama.Model, ours: Callable[..., float], rounds: int
    ) -> llama.Settings:
        prompt, room = next(distinct_prompts(self.prompt_tokens)), self.prompt_tokens + self.new_tokens
        with contextlib.ExitStack() as stack:
            contexts = [
                stack.enter_context(contextlib.closing(llama.Context(model, llama.Settings(flash), 1, room)))
                for flash in (False, True)
            ]
            peer = min(contexts, key=lambda context: context.seconds_after(prompt, _TRIAL_TOKENS))
            inputs = [(prompt, count) for count in [2] + [self.new_tokens] * rounds]
            row.peer, row.ours = take_turns(peer.seconds_after, ours, inputs)
        return peer.settings

    def _share(self, seconds: float, bandwidths: list[float]) -> str:
        size = decoder_footprint(AutoConfig.from_pretrained(MODEL))
        cache = 2 * size.cache_values_per_token * (self.prompt_tokens + self.new_tokens / 2)
        read = (
            self.new_tokens
            * (size.multiplied_parameters * _WEIGHT_BYTES[self.quantization] + cache)
            / seconds
        )
        most, spread = (
            statistics.median(bandwidths),
            f"{min(bandwidths) / 1e9:.1f}-{max(bandwidths) / 1e9:.1f}",
        )
        return f"reads {read / 1e9:.1f} of {most / 1e9:.1f} GB/s ({spread}), {read / most:.0%}"


def distinct_prompts(length: int) -> Iterator[list[int]]:
    """Stretches of prose, no two with the same first token."""
    prose = " ".join(texts.STORIES + texts.PARAGRAPHS)
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(prose, add_special_tokens=False)
    for start in {token: index for index, token in enumerate(tokens)}.values():
        yield list(itertools.islice(itertools.cycle(tokens), start, start + length))
