"""A model that answers in text: its decoder, its tokenizer, and how it renders a prompt."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from antiphon.engine.kv import Context, Kv
from antiphon.engine.span import Span
from antiphon.models.hub import read_json
from antiphon.models.roles import Footprint, Materials
from antiphon.nn import llama
from antiphon.nn.decoder import Decoder, DecoderWeights
from antiphon.runtime.scope import Scope
from antiphon.runtime.writing import Prompt
from antiphon.types.config import Sight
from antiphon.types.errors import InvalidRequest, LoadError
from antiphon.types.parts import Media, Message, Part
from antiphon.types.requests import ChatRequest, CompletionRequest


def decoder_footprint(config: Any, other_parameters: int = 0) -> Footprint:
    if feature := llama.unsupported_feature(config):
        raise LoadError(f"This checkpoint uses {feature}, which is not supported.")
    heads, rope, positions = llama.heads_of(config), config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] == "yarn":  # Qwen's instructions for it leave the stated length as it was.
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return Footprint(
        llama.multiplied_parameters(config) + other_parameters,
        config.vocab_size * config.hidden_size,
        2 * config.num_hidden_layers * heads.keys * heads.size,
        positions,
    )


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    return {name: generation[name] for name in names if generation.get(name) is not None}


class LanguageModel:
    """Reads text only. A family that takes media overrides `content` and `spans`."""

    sight: Sight | None = None
    default_max_tokens: int | None = None  # None means as many as the context has room for.

    def __init__(self, materials: Materials, weights: DecoderWeights) -> None:
        self.tokenizer = materials.tokenizer
        self.scheduler = materials.engine.add_decoder(
            Decoder(weights, materials.checkpoint.backend, materials.pages)
        )
        self.context, self.vocabulary = materials.context, len(weights.embeddings)
        generation = read_json(materials.folder / "generation_config.json")
        self.sampling_defaults = _sampling_defaults(generation)
        listed = generation.get("eos_token_id", getattr(materials.config, "eos_token_id", None))
        candidates = [self.tokenizer.eos_id, *(listed if isinstance(listed, list) else [listed])]
        self.eos = {token for token in candidates if token is not None and token < self.vocabulary}

    def begin(self, scope: Scope) -> Context:
        return Kv(self.scheduler, scope)

    def abilities(self) -> dict[str, bool]:
        """Fields for `ModelInfo`."""
        return {"reasons": False, "calls_functions": False}

    def content(self, parts: Sequence[Part]) -> Any:
        """A message's content, as the chat template takes it."""
        return "".join(map(str, parts))

    def join_texts(self, parts: Sequence[str]) -> str:
        return "\n".join(parts)

    def spans(self, scope: Scope, tokens: Sequence[int], media: Sequence[Media]) -> list[Span]:
        return [Span(tokens)]

    def render(self, scope: Scope, request: ChatRequest | CompletionRequest) -> Prompt:
        """Slow for a long prompt, so call it on a thread."""
        if isinstance(request, CompletionRequest):
            text, parts = request.prompt, request.media
            tokens = (
                self.tokenizer.encode(text, request.add_special_tokens) if isinstance(text, str) else text
            )
            return Prompt(self.spans(scope, tokens, self._media(parts)))
        media = self._media([part for message in request.messages for part in message.parts])
        tokens = self.tokenizer.encode_chat(
            [self._template_message(message) for message in request.messages],
            request.template_arguments,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
        )
        ends_in_space = bool(tokens) and self.tokenizer.piece(tokens[-1])[-1:].isspace()
        return Prompt(self.spans(scope, tokens, media), request.add_generation_prompt and not ends_in_space)

    def _template_message(self, message: Message) -> dict[str, Any]:
        parts: list[Part] = []
        for is_text, group in groupby(message.parts, lambda part: isinstance(part, str)):
            run = list(group)
            parts += [self.join_texts(list(map(str, run)))] if is_text else run
        fields = {"role": message.role, "content": self.content(parts)}
        optional = {"name": message.name, "reasoning_content": message.reasoning}
        return fields | {name: value for name, value in optional.items() if value}

    def _media(self, parts: Sequence[Part]) -> list[Media]:
        media = [part for part in parts if not isinstance(part, str)]
        if media and not self.sight:
            raise InvalidRequest("This model cannot see pictures or video.", "messages")
        return media
