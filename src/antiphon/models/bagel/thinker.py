"""The decoder as a language model that sees."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from antiphon.models.bagel.blocks import PictureBlocks, marker_ids
from antiphon.models.bagel.pictures import Pictures
from antiphon.models.bagel.prompts import (
    CLOSER,
    PICTURE_MARK,
    TEMPLATE,
    only_pictures,
    token_of,
    with_think_prompt,
)
from antiphon.models.bagel.weights import load_decoder
from antiphon.plugin import (
    ChatRequest,
    CompletionRequest,
    InvalidRequest,
    LanguageModel,
    Materials,
    Media,
    Part,
    Prompt,
    Scope,
    Sight,
    Span,
)

_DECODED_SIDE = 4096  # Up to this, a picture is resampled only once, as the authors do it.


class Thinker(LanguageModel):
    sight = Sight(_DECODED_SIDE, 64, 1.0, 1)

    def __init__(self, materials: Materials) -> None:
        flags = materials.flags
        flags = replace(flags, chat_template=flags.chat_template or TEMPLATE)
        if flags.reasoning_parser == "auto":  # vLLM-Omni's clients look for the thought in the content.
            flags = replace(flags, reasoning_parser="none" if flags.omni else "qwen3")
        weights = load_decoder(materials.checkpoint, materials.config, materials.context)
        super().__init__(replace(materials, flags=flags), weights)
        self.blocks = PictureBlocks(materials, self.scheduler.decoder.embed(marker_ids(self.tokenizer)))
        self.pictures = Pictures(materials, self.blocks)
        self.eos.add(token_of(self.tokenizer, CLOSER))
        # generation_config.json is Qwen's, and the authors ignore it.
        self.sampling_defaults = {"temperature": 0.0, "repetition_penalty": 1.05 if flags.omni else 1.0}
        self.default_max_tokens = flags.default_max_tokens or (2048 if flags.omni else None)

    def abilities(self) -> dict[str, Any]:
        return super().abilities() | {"reasons": True}

    def render(self, scope: Scope, request: ChatRequest | CompletionRequest) -> Prompt:
        return super().render(
            scope, with_think_prompt(request) if isinstance(request, ChatRequest) else request
        )

    def content(self, parts: Sequence[Part]) -> Any:
        """Pictures lead their turn."""
        marks = [self.tokenizer.trusted(PICTURE_MARK) + "\n" for part in parts if not isinstance(part, str)]
        return self.chat.text(
            "".join(marks) + self.join_texts([part for part in parts if isinstance(part, str)])
        )

    def spans(self, scope: Scope, tokens: Sequence[int], media: Sequence[Media]) -> list[Span]:
        pictures, mark_id = only_pictures([*media]), self.tokenizer.token_id(PICTURE_MARK)
        marks = [index for index, token in enumerate(tokens) if token == mark_id] if pictures else []
        if len(marks) != len(pictures):
            message = f"The prompt has {len(marks)} {PICTURE_MARK} marks for {len(pictures)} pictures."
            raise InvalidRequest(message, "prompt")
        spans, start = list[Span](), 0
        for mark, picture in zip(marks, pictures, strict=True):
            # A block takes one position, as its mark did.
            spans += Span(tokens[start:mark]), self.pictures.seen(scope, picture.pixels, mark)
            start = mark + 1
        return [*spans, Span(tokens[start:])]
