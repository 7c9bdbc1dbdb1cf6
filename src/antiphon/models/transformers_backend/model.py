"""transformers computes the logits, for one sequence at a time. Everything after them is ours."""

import asyncio
import copy
import inspect
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from antiphon.plugin import (
    STALLED_SECONDS,
    Footprint,
    LanguageModel,
    LoadError,
    Materials,
    Output,
    Scope,
    Source,
    Span,
    explaining,
    on_all_cores,
)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # By model and by version
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_POLL_SECONDS = 0.05
_UNSTATED_POSITIONS = 8192  # A recurrent model has no limit of its own.


def can_run(config: Any) -> bool:
    """Encoders and translators have causal forms too, but their checkpoints were not trained as such."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        return False
    if not config.architectures:
        return type(config) not in MODEL_FOR_MASKED_LM_MAPPING
    ours = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    return all(
        name == ours or name.endswith(("ForCausalLM", "ForConditionalGeneration"))
        for name in config.architectures
    )


def configuration(source: Source) -> Any:
    return source.config  # transformers needs its own class.


def footprint(config: Any) -> Footprint:
    with explaining("transformers cannot build this checkpoint's model"), torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    text = config.get_text_config()
    positions = max(getattr(text, "max_position_embeddings", None) or 0, 0) or _UNSTATED_POSITIONS
    # Its caches are its own, and their shapes vary. This counts grouped heads where they are declared.
    keys = getattr(text, "num_key_value_heads", None)
    share = keys / text.num_attention_heads if isinstance(keys, int) else 1
    values = int(2 * text.num_hidden_layers * text.hidden_size * share)
    return Footprint(0, 0, values, positions, unquantised_parameters=parameters)


class _Sequence:
    """Like a `Kv`, it may lose its cache at any pause, and computes it again."""

    cached_rows = 0

    def __init__(self, model: "TransformersModel", scope: Scope) -> None:
        self._model = model
        self._scope = scope
        self.tokens: list[int] = []
        self.cache: Any = None
        self.computed = 0
        self.idle_since = math.inf
        model.sequences.append(self)
        scope.caches.add(self)

    async def feed(self, *spans: Span, outputs: int = 1) -> Output:
        self.tokens += [token for span in spans for token in span.tokens]
        self.idle_since = math.inf
        while True:
            while not self._model.has_room(self):
                await asyncio.sleep(_POLL_SECONDS)
            if (logits := await self._model.step(self._scope, (self, outputs))) is not None:
                self.idle_since = time.monotonic()
                return Output(torch.empty(0), logits)

    async def tapped(self, indices: Sequence[int]) -> Tensor:
        raise NotImplementedError("No later stage reads this model's states.")

    def fork(self) -> "_Sequence":
        other = _Sequence(self._model, self._scope)
        other.tokens = self.tokens.copy()
        if self._model.has_room(other):
            self._model.make_room(other)
            other.cache, other.computed = copy.deepcopy(self.cache), self.computed
        return other

    def forget(self) -> None:
        self.cache, self.computed = None, 0

    def close(self) -> None:
        self.forget()
        if self in self._scope.caches:
            self._scope.caches.remove(self)
            self._model.sequences.remove(self)


class TransformersModel(LanguageModel):
    def __init__(self, materials: Materials) -> None:
        backend = materials.checkpoint.backend
        with explaining(f"transformers could not load {materials.name}"):
            self._network = _load(materials, backend.dtype).to(backend.device).eval().requires_grad_(False)
            self._takes = inspect.signature(self._network.forward).parameters
            self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), "")
            first = self._network(torch.zeros(1, 1, dtype=torch.int64, device=backend.device), use_cache=True)
        cache = first.get(self._cache_name)
        self._keeps_cache = cache is not None
        # Recurrent layers can add one token to their state, but not always several.
        self._takes_chunks = all(type(layer) in _PLAIN_LAYERS for layer in getattr(cache, "layers", [None]))
        rope = getattr(materials.config.get_text_config(), "rope_parameters", None) or {}
        # Past this length, every position turns at another rate, so the cache so far is of no use.
        self._short_length = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
        )
        self._chunk_rows, self._cache_tokens = materials.engine.chunk_rows, materials.cache_tokens
        self._max_sequences = materials.flags.max_num_seqs
        self.sequences: list[_Sequence] = []  # The oldest first
        self.step = materials.engine.add_network(on_all_cores(self._steps), name="language model")
        self.set_up_text(materials, first.logits.shape[-1])

    def begin(self, scope: Scope) -> _Sequence:
        return _Sequence(self, scope)

    def has_room(self, sequence: _Sequence) -> bool:
        """Those older than it go first, unless their readers have stalled."""
        stalled_since = time.monotonic() - STALLED_SECONDS
        older = [
            each
            for each in self.sequences[: self.sequences.index(sequence)]
            if each.idle_since > stalled_since
        ]
        needed = sum(len(each.tokens) for each in (*older, sequence))
        return len(older) < self._max_sequences and needed <= self._cache_tokens

    def make_room(self, sequence: _Sequence) -> None:
        others = [each for each in reversed(self.sequences) if each.computed and each is not sequence]
        held, stalled_since = sum(each.computed for each in others), time.monotonic() - STALLED_SECONDS
        for victim in sorted(others, key=lambda each: each.idle_since > stalled_since):
            if held + len(sequence.tokens) > self._cache_tokens:
                held -= victim.computed
                victim.forget()

    def _steps(self, batch: list[tuple[_Sequence, int]]) -> list[Tensor | None]:
        return [self._step(*each) for each in batch]

    @torch.no_grad()
    def _step(self, sequence: _Sequence, outputs: int) -> Tensor | None:
        """The logits of the last `outputs` tokens, or None if there is more to do first."""
        if not self.has_room(sequence):
            return None
        self.make_room(sequence)
        stop = length = len(sequence.tokens)
        least = self._short_length + 1 if length > self._short_length else 0
        if sequence.computed < least or not (self._takes_chunks or length - sequence.computed == 1):
            sequence.forget()
        if (
            self._takes_chunks
            and (end := max(sequence.computed + self._chunk_rows, least)) <= length - outputs
        ):
            stop = end
        options: dict[str, Any] = {"use_cache": self._keeps_cache}
        options |= {self._cache_name: sequence.cache} if self._keeps_cache else {}
        options |= {"logits_to_keep": outputs} if "logits_to_keep" in self._takes else {}
        tokens = torch.tensor([sequence.tokens[sequence.computed : stop]], device=self._network.device)
        result = self._network(tokens, **options)
        if self._keeps_cache:
            sequence.cache, sequence.computed = result[self._cache_name], stop
        return result.logits[0, -outputs:].float() if stop == length else None


def _load(materials: Materials, dtype: torch.dtype) -> Any:
    if materials.flags.load_format == "dummy":
        return AutoModelForCausalLM.from_config(materials.config, dtype=dtype, trust_remote_code=False)
    network, report = AutoModelForCausalLM.from_pretrained(
        materials.folder, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # It would fill them with random numbers.
        raise LoadError(f"The checkpoint in {materials.folder} has no tensor named {missing[0]}.")
    return network


load = TransformersModel
