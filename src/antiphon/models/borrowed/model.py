"""transformers computes the logits, for one sequence at a time. Everything after them is ours."""

import asyncio
import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from antiphon.engine.engine import Batcher
from antiphon.engine.scheduler import Output
from antiphon.engine.span import Span
from antiphon.models.hardware import on_all_cores
from antiphon.models.hub import explaining
from antiphon.models.language import LanguageModel
from antiphon.models.roles import Footprint, Materials
from antiphon.runtime.scope import Scope
from antiphon.types.errors import LoadError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # By model and by version
_UNSTATED_POSITIONS = 8192  # A recurrent model has no limit of its own.


def can_run(config: Any) -> bool:
    """Encoders and translators have causal forms too, but their checkpoints were not trained as such."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        return False
    ours = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    return all(
        name == ours or name.endswith(("ForCausalLM", "ForConditionalGeneration"))
        for name in config.architectures or ()
    )


def footprint(config: Any) -> Footprint:
    with explaining("transformers cannot build this checkpoint's model"), torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    text = config.get_text_config()
    positions = max(getattr(text, "max_position_embeddings", None) or 0, 0) or _UNSTATED_POSITIONS
    # Its caches are its own, and their shapes vary. This counts grouped heads where they are declared.
    share = (getattr(text, "num_key_value_heads", None) or 1) / getattr(text, "num_attention_heads", 1)
    values = int(
        2 * text.num_hidden_layers * text.hidden_size * (share if hasattr(text, "num_key_value_heads") else 1)
    )
    return Footprint(0, 0, values, positions, unquantised_parameters=parameters)


class _Sequence:
    cached_rows = 0

    def __init__(self, model: "Borrowed", scope: Scope, seats: asyncio.Semaphore | None) -> None:
        self._model = model
        self._scope = scope
        self._seats = seats  # A fork shares its request's seat.
        self.tokens: list[int] = []
        self.cache: Any = None
        scope.caches.add(self)

    async def feed(self, *spans: Span, outputs: int = 1) -> Output:
        if self._seats and not self.tokens:
            await self._seats.acquire()
            self._scope.caches.add(_Seat(self._seats))
        unfed, logits = [token for span in spans for token in span.tokens], []
        while unfed:
            count = self._model.rows_a_step(self, len(unfed))
            chunk, unfed = unfed[:count], unfed[count:]
            wanted = min(outputs - len(unfed), len(chunk))
            rows = await self._model.step(self._scope, (self, chunk, max(wanted, 1)))
            logits += [rows] if wanted > 0 else []
        return Output(torch.empty(0), torch.cat(logits))

    async def tapped(self, indices: Sequence[int]) -> Tensor:
        raise NotImplementedError("No later stage reads this model's states.")

    def fork(self) -> "_Sequence":
        other = _Sequence(self._model, self._scope, None)
        other.tokens, other.cache = self.tokens.copy(), copy.deepcopy(self.cache)
        return other

    def close(self) -> None:
        self.cache = None
        self._scope.caches.discard(self)


class _Seat:
    """Held until its scope ends."""

    def __init__(self, seats: asyncio.Semaphore) -> None:
        self.close = seats.release


class Borrowed(LanguageModel):
    def __init__(self, materials: Materials) -> None:
        backend = materials.checkpoint.backend
        with explaining(f"transformers could not load {materials.name}"):
            self._network = _load(materials, backend.dtype).to(backend.device).eval().requires_grad_(False)
            self._takes = inspect.signature(self._network.forward).parameters
            self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), "")
            first = self._network(torch.zeros(1, 1, dtype=torch.int64, device=backend.device), use_cache=True)
        self._keeps_cache = first.get(self._cache_name) is not None
        self._is_recurrent = getattr(self._network, "_is_stateful", True)
        self._chunk_rows = materials.engine.chunk_rows
        self._seats = asyncio.Semaphore(materials.flags.max_num_seqs)
        self.step: Batcher[tuple[_Sequence, list[int], int], Tensor] = materials.engine.add_network(
            on_all_cores(lambda steps: [self._step(*steps[0])])
        )
        self.set_up_text(materials, first.logits.shape[-1])

    def begin(self, scope: Scope) -> _Sequence:
        return _Sequence(self, scope, self._seats)

    def rows_a_step(self, sequence: _Sequence, unfed: int) -> int:
        """A prompt goes in chunks, so that others get their turns. Recurrent layers cannot resume one."""
        if self._keeps_cache and not self._is_recurrent:
            return self._chunk_rows
        return 1 if self._keeps_cache and sequence.tokens else unfed

    @torch.no_grad()
    def _step(self, sequence: _Sequence, tokens: list[int], outputs: int) -> Tensor:
        sequence.tokens += tokens
        options: dict[str, Any] = {"use_cache": self._keeps_cache}
        options |= {self._cache_name: sequence.cache} if self._keeps_cache else {}
        options |= {"logits_to_keep": outputs} if "logits_to_keep" in self._takes else {}
        given = tokens if self._keeps_cache else sequence.tokens
        result = self._network(torch.tensor([given], device=self._network.device), **options)
        sequence.cache = result.get(self._cache_name)
        return result.logits[0, -outputs:].float()


def _load(materials: Materials, dtype: torch.dtype) -> Any:
    if materials.flags.load_format == "dummy":
        return AutoModelForCausalLM.from_config(materials.config, dtype=dtype, trust_remote_code=False)
    network, report = AutoModelForCausalLM.from_pretrained(
        materials.folder, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # It would fill them with random numbers.
        raise LoadError(f"The checkpoint in {materials.folder} has no tensor named {missing[0]}.")
    return network


load = Borrowed
