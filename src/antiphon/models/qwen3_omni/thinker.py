"""The language model, and how its prompts hold media."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from antiphon.models.qwen3_omni.encoders import SIGHT, Encoders
from antiphon.nn.llama import load_decoder
from antiphon.nn.rotary import INTERLEAVING_KEYS
from antiphon.plugin import (
    Audio,
    Embeds,
    EngineConfig,
    InvalidRequest,
    LanguageModel,
    Materials,
    Media,
    Part,
    Picture,
    Scope,
    Span,
    Video,
    shifted,
)

_TEMPLATE_TYPES = {Audio: "audio", Picture: "image", Video: "video"}


def speaks(config: Any, flags: EngineConfig) -> bool:
    return config.enable_audio_output and flags.pipeline != "qwen3_omni_moe_thinker_only"


def with_mrope(config: Any) -> Any:
    """Where a text configuration is silent, these are what transformers builds the architecture with."""
    config, rope = copy.copy(config), config.rope_parameters
    layout = {} if any(rope.get(name) is not None for name in INTERLEAVING_KEYS) else {"interleaved": True}
    config.rope_parameters = {"mrope_section": [24, 20, 20]} | rope | layout
    return config


class Thinker(LanguageModel):
    sight = SIGHT
    default_max_tokens = 2048

    def __init__(self, materials: Materials) -> None:
        whole, config = materials.config, materials.config.thinker_config
        root = materials.checkpoint / "thinker"
        weights = replace(
            load_decoder(root, "model", with_mrope(config.text_config), materials.context),
            additions=len(config.vision_config.deepstack_visual_indexes),
            tap=whole.talker_config.accept_hidden_layer if speaks(whole, materials.flags) else None,
        )
        super().__init__(materials, weights)
        self.eos.add(whole.im_end_token_id)
        self.sampling_defaults.setdefault("temperature", 0.0)
        self._encoders = Encoders(materials)
        self._pads = {
            config.audio_token_id: Audio,
            config.image_token_id: Picture,
            config.video_token_id: Video,
        }
        self._sound_marks: tuple[int, int] = config.audio_start_token_id, config.audio_end_token_id

    def content(self, parts: Sequence[Part]) -> Any:
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": _TEMPLATE_TYPES[type(part)]}
            for part in parts
        ]

    def join_texts(self, parts: Sequence[str]) -> str:
        return "".join(parts)

    def spans(self, scope: Scope, tokens: Sequence[int], media: Sequence[Media]) -> list[Span]:
        """Every span has explicit positions, which the talker reads too."""
        waiting = {
            pad: deque(part for part in media if isinstance(part, kind)) for pad, kind in self._pads.items()
        }
        marks = [index for index, token in enumerate(tokens) if token in waiting] if media else []
        if media and any(tokens.count(pad) != len(parts) for pad, parts in waiting.items()):
            message = "The prompt needs one <|audio_pad|>, <|image_pad|> or <|video_pad|>"
            raise InvalidRequest(f"{message} for each piece of media.", "prompt")
        spans: list[Span] = []
        position = start = 0

        def add_text(text: Sequence[int]) -> None:
            nonlocal position
            spans.append(Span(text, positions=range(position, position + len(text))))
            position += len(text)

        for mark in marks:
            part = waiting[tokens[mark]].popleft()
            block, has_sound = self._encoders.block(scope, part), isinstance(part, Video) and part.sound
            add_text([*tokens[start:mark], *(self._sound_marks[:1] if has_sound else ())])
            places = [shifted(place, position) for place in block.places]
            spans.append(Span(block.tokens, Embeds(compute=block.compute, digest=block.digest), places))
            position, start = position + block.extent, mark + 1
            add_text(self._sound_marks[1:] if has_sound else ())
        add_text(tokens[start:])
        return spans
