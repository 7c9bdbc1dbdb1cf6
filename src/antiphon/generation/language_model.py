"""A model that answers in text: its decoder, its tokenizer, and how it renders a prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from antiphon.engine.kv import Context, Kv
from antiphon.engine.scope import Scope
from antiphon.engine.span import Span
from antiphon.generation.chat_format import ChatFormat
from antiphon.generation.loop import Prompt
from antiphon.generation.parsers.markup import Start, Turn, start_after
from antiphon.generation.speculation import Lookup, is_worth_guessing
from antiphon.generation.structured_output.prepare import StructuredOutput
from antiphon.loader.hub import read_json
from antiphon.loader.materials import Footprint, Materials
from antiphon.loader.ranks import decoder_of
from antiphon.nn import llama
from antiphon.nn.decoder import DecoderWeights
from antiphon.protocol.config import Sight
from antiphon.protocol.errors import InvalidRequest, LoadError
from antiphon.protocol.parts import Media, Part
from antiphon.protocol.requests import ChatRequest, CompletionRequest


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
        int4_parameters=llama.layer_parameters(config),
        expert_parameters=llama.expert_parameters(config),
        decoders=(config,),
    )


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    return {name: generation[name] for name in names if generation.get(name) is not None}


class LanguageModel:
    """Reads text only. A family that takes media overrides `content` and `spans`."""

    sight: Sight | None = None
    _guesses = False
    compiles_on_use = False  # Its kernels, as on a GPU
    default_max_tokens: int | None = None  # None means as many as the context has room for.

    def __init__(self, materials: Materials, weights: DecoderWeights) -> None:
        self.scheduler = materials.engine.add_decoder(decoder_of(materials, weights), name="language model")
        self._guesses = is_worth_guessing(weights, materials.checkpoint.backend)
        self.compiles_on_use = materials.checkpoint.backend.runs_behind
        self.set_up_text(materials, len(weights.embeddings))

    def set_up_text(self, materials: Materials, vocabulary: int) -> None:
        """All that needs no decoder. A model that runs elsewhere calls only this, and overrides `begin`."""
        self.tokenizer, self.context, self.vocabulary = materials.tokenizer, materials.context, vocabulary
        self.chat = ChatFormat(self.tokenizer, materials.config.model_type, materials.flags)
        generation = read_json(materials.folder / "generation_config.json")
        self.sampling_defaults = _sampling_defaults(generation)
        listed = generation.get("eos_token_id", getattr(materials.config, "eos_token_id", None))
        candidates = [self.tokenizer.eos_id, *(listed if isinstance(listed, list) else [listed])]
        self.eos = {token for token in candidates if token is not None and token < self.vocabulary}
        self.default_max_tokens = materials.flags.default_max_tokens or self.default_max_tokens

    @cached_property
    def structured_output(self) -> StructuredOutput:
        return StructuredOutput(self.tokenizer, self.vocabulary, self.eos)

    def begin(self, scope: Scope) -> Context:
        return Kv(self.scheduler, scope)

    def lookup(self, kv: Context, prompt: Prompt) -> Lookup | None:
        """It guesses only while it is alone, when the extra rows keep nobody waiting."""
        if not (self._guesses and isinstance(kv, Kv)):
            return None
        return Lookup(kv, prompt.tokens, lambda: len(self.scheduler.sequences) == 1)

    def abilities(self) -> dict[str, Any]:
        """Fields for `ModelInfo`."""
        return {"reasons": self.chat.reasons, "calls_functions": self.chat.calls_functions}

    def content(self, parts: Sequence[Part]) -> Any:
        """The content of a message that holds media, as the chat template takes it."""
        raise NotImplementedError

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
            prompt = Prompt(self.spans(scope, tokens, self._media(parts)))
            return replace(prompt, spoken_turn=self._raw_turn(tokens)) if request.voice else prompt
        media = self._media([part for message in request.messages for part in message.parts])
        tokens, turn = self.chat.render(request, self._content)
        ends_in_space = bool(tokens) and self.tokenizer.piece(tokens[-1])[-1:].isspace()
        # Where reasoning may come first, a grammar could not tell which space will be dropped.
        keeps_space = ends_in_space or turn.start.is_reasoning or (turn.is_verbatim and turn.reasoning)
        drops_space = request.add_generation_prompt and not keeps_space
        return Prompt(self.spans(scope, tokens, media), drops_space, turn.answering(request))

    def _raw_turn(self, tokens: Sequence[int]) -> Turn:
        """A raw prompt does not show where its last turn begins, so only an opener at its very end counts."""
        known = (token for token in tokens[-8:] if 0 <= token < self.vocabulary)
        tail = b"".join(map(self.tokenizer.piece, known)).decode(errors="ignore")
        is_open = start_after(tail, self.chat.turn.reasoning) is Start.OPENED
        return replace(self.chat.turn, start=Start.OPENED if is_open else Start.UNDECIDED)

    def _content(self, given: Sequence[Part]) -> Any:
        parts: list[Part] = []
        for is_text, group in groupby(given, lambda part: isinstance(part, str)):
            run = list(group)
            parts += [self.join_texts(list(map(str, run)))] if is_text else run
        if all(isinstance(part, str) for part in parts):
            return self.chat.text("".join(map(str, parts)))
        return self.content(parts)

    def _media(self, parts: Sequence[Part]) -> list[Media]:
        media = [part for part in parts if not isinstance(part, str)]
        if media and not self.sight:
            raise InvalidRequest("This model cannot see pictures or video.", "messages")
        return media
