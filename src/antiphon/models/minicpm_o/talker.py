"""The decoder that writes speech codes, from the spoken tokens and what the language model made of them."""

from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import LlamaConfig

from antiphon.kernels.paged import pages_for
from antiphon.kernels.transfer import upload
from antiphon.models.minicpm_o.weights import unnormed
from antiphon.nn.decoder import Decoder
from antiphon.nn.llama import load_headless
from antiphon.nn.settings import SILU, Supported, require
from antiphon.plugin import (
    Kv,
    Materials,
    Sampler,
    SamplingParams,
    Scope,
    Span,
    next_logits,
    talker_params,
)

_SHAPE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 20,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "max_position_embeddings": 4096,
}
_SUPPORTED: Supported = {
    "backbone_model": ("llama",),
    "hidden_act": SILU,
    "attention_type": ("full_attention",),
    "condition_type": ("hidden_text_merge",),
    "projector_type": ("mlp",),
    "num_vq": (1,),
}
_DEFAULTS = {"temperature": 0.8, "top_p": 0.85, "top_k": 25, "repetition_penalty": 1.05}
_PENALISED_CODES = 16


def backbone(tts: dict[str, Any]) -> Any:
    require({"condition_type": "unstated"} | tts, _SUPPORTED)
    return LlamaConfig(
        **{name: tts.get(name, size) for name, size in _SHAPE.items()}, vocab_size=tts["num_audio_tokens"]
    )


def settle(params: SamplingParams, seed: int | None) -> SamplingParams:
    return talker_params(params, _DEFAULTS | {"seed": seed})


class Talker:
    def __init__(self, materials: Materials) -> None:
        tts, root = materials.config.tts_config, materials.checkpoint / "tts"
        config, backend, head = backbone(tts), root.backend, root / "head_code.0.parametrizations.weight"
        positions = config.max_position_embeddings
        weights = replace(
            load_headless(root / "model", root.table("emb_code.0"), config, positions),
            head=backend.linear(unnormed(head.read("original0"), head.read("original1"))),
        )
        self.scheduler = materials.engine.add_decoder(
            Decoder(weights, backend, pages_for(positions) + 1), name="talker"
        )
        self._text = root.table("emb_text")
        self._first, self._second = (root.projection(f"projector_semantic.linear{index}") for index in (1, 2))
        self._is_normalised = tts.get("normalize_projected_hidden", False)
        self._marks = self._text[[tts["text_eos_token_id"], tts["audio_bos_token_id"]]].to(backend.dtype)

    def condition(self, tokens: Sequence[int], states: Sequence[Tensor], ends_text: bool = False) -> Tensor:
        """`states` are the language model's last, in the places where these tokens were its input."""
        marks = self._marks if ends_text else self._marks[1:]
        if not tokens:
            return marks
        meaning = self._second(self._first(torch.cat(list(states)).to(marks.device, marks.dtype)).relu())
        meaning = normalize(meaning, dim=1) if self._is_normalised else meaning
        return torch.cat([meaning + self._text[upload(list(tokens), marks.device)].to(marks.dtype), marks])


class Speech:
    """Groups of conditions and their codes, in one cache."""

    def __init__(self, talker: Talker, scope: Scope, params: SamplingParams, choice: int = 0) -> None:
        self.kv = Kv(talker.scheduler, scope)
        self.recent: deque[int] = deque(maxlen=_PENALISED_CODES)
        self._decoder, self._penalty = talker.scheduler.decoder, params.repetition_penalty or 1.0
        last = self._decoder.vocabulary - 1
        self._ends = [last, *(code for code in params.stop_token_ids if 0 <= code < last)]
        self._sampler = Sampler(
            replace(params, repetition_penalty=None, min_tokens=0), choice=choice, stage=1
        )
        self._unfed: list[Span] = []
        self._group: list[Span] = []

    async def restart(self) -> None:
        await self.kv.cut(0)
        self._unfed, self._group = [], []

    async def say(self, condition: Tensor, least: int, most: int) -> AsyncIterator[int]:
        if len(self.kv) + len(condition) + most >= self._decoder.max_positions:
            await self.kv.cut(0)
            self._unfed = self._group  # The last group carries the voice over.
        codes: list[int] = []
        self._group = [Span.of(condition), Span(codes)]
        self._unfed = [*self._unfed, self._group[0]]
        while len(codes) < most:
            logits, self._unfed = (await next_logits(self.kv, *self._unfed)).copy(), []
            for code, times in Counter(self.recent).items():
                logits[code] *= self._penalty ** (times if logits[code] < 0 else -times)
            if len(codes) < least:
                logits[self._ends] = -np.inf
            if (code := self._sampler.sample(logits)) in self._ends:
                return
            codes.append(code)
            self.recent.append(code)
            self._unfed = [Span([code])]
            yield code
