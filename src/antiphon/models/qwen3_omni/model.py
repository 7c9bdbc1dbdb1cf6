"""Sizes and loads Qwen3-Omni."""

from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from antiphon.models.qwen3_omni.encoders import LARGEST_PICTURE
from antiphon.models.qwen3_omni.narration import Narration
from antiphon.models.qwen3_omni.talker import REHEARSED_TOKENS, TALKING, Talker
from antiphon.models.qwen3_omni.thinker import Thinker, speaks
from antiphon.models.qwen3_omni.voice import REHEARSED_FRAMES, VOCODING, Voice
from antiphon.nn.encoder import encoder_parameters
from antiphon.nn.llama import multiplied_parameters
from antiphon.plugin import (
    INPUT_RATE,
    Audio,
    EngineConfig,
    Event,
    Footprint,
    Materials,
    ModelInfo,
    Picture,
    Request,
    SamplingParams,
    Scope,
    Segment,
    Sink,
    Transcribe,
    TranscriptionRequest,
    answer,
    answerable,
    decoder_footprint,
    rehearse,
    talker_params,
    transcribe_by_prompt,
)

_DEFAULT_SPEAKER = "ethan"
_VOCODER_WEIGHT = 8  # Its unquantised layers and convolutions, as a multiple of its transformer's count
_VOCODER_BYTES_A_WIDTH = 2**18  # For its graphs and a full batch: 0.4 GB as published


def stages(config: Any, flags: EngineConfig) -> dict[int, Callable[[Materials], Any]]:
    return {TALKING: Talker, VOCODING: Voice} if speaks(config, flags) else {}


def _thinker_footprint(config: Any) -> Footprint:
    audio, vision = config.audio_config, config.vision_config
    encoders = encoder_parameters(audio.encoder_layers, audio.d_model, audio.encoder_ffn_dim)
    encoders += encoder_parameters(vision.depth, vision.hidden_size, vision.intermediate_size)
    patches = LARGEST_PICTURE // vision.patch_size**2
    media_values = 20 * patches * vision.hidden_size  # The states that are tapped, and a layer's
    decoder = decoder_footprint(config.text_config, encoders)
    return replace(decoder, media_values=media_values, media_tokens=patches // vision.spatial_merge_size**2)


def footprint(config: Any, stages: Collection[int] = (0, TALKING, VOCODING)) -> Footprint:
    thinker = _thinker_footprint(config.thinker_config)
    total = thinker if 0 in stages else Footprint(0, 0, 0, thinker.positions)
    if not config.enable_audio_output:
        return total
    if 0 in stages:  # The tapped states
        total += Footprint(0, 0, 2 * config.thinker_config.text_config.hidden_size, 0)
    if TALKING in stages:
        talker = decoder_footprint(config.talker_config.text_config)
        predictor = multiplied_parameters(config.talker_config.code_predictor_config)
        table = 0 if 0 in stages else thinker.embedding_parameters
        total += Footprint(talker.multiplied_parameters + predictor, table, talker.cache_values_per_token, 0)
    if VOCODING in stages:
        vocoder = config.code2wav_config
        layer = vocoder.hidden_size * (4 * vocoder.hidden_size + 3 * vocoder.intermediate_size)
        working = _VOCODER_BYTES_A_WIDTH * vocoder.decoder_dim
        total += Footprint(
            _VOCODER_WEIGHT * vocoder.num_hidden_layers * layer, 0, 0, 0, working_bytes=working
        )
    return total


class Qwen3Omni(Transcribe):
    def __init__(self, materials: Materials) -> None:
        self.thinker = Thinker(materials)
        self._on_gpu = materials.checkpoint.backend.device.type == "cuda"
        has_voice = speaks(materials.config, materials.flags)
        self.voice = Narration(materials, self.thinker.scheduler.decoder) if has_voice else None
        speakers = sorted(
            self.voice.speakers if self.voice else (), key=lambda name: name != _DEFAULT_SPEAKER
        )
        self.info = ModelInfo(
            materials.name,
            materials.context,
            True,
            self.thinker.sight,
            tuple(speakers),
            **self.thinker.abilities(),
        )

    def transcribe(self, scope: Scope, request: TranscriptionRequest) -> AsyncIterator[Segment]:
        return transcribe_by_prompt(scope, self.thinker, request, may_think=not self.voice)

    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        request, narrator = answerable(request), None
        if request.voice and self.voice:
            # vLLM-Omni's clients also send values for a third stage, but a vocoder samples nothing.
            talking, *_ = request.later_stages or [SamplingParams()]
            params = talker_params(talking, self.voice.defaults | {"seed": request.sampling.seed})
            narrator = partial(self.voice.prepare, scope, request.voice, params, out)
            scope.plays(0)
        await answer(scope, self.thinker, request, out, narrator)

    async def warm_up(self, scope: Scope) -> None:
        say = partial(rehearse, self, scope, self.thinker.tokenizer)
        await say(("Hello",), REHEARSED_FRAMES if self._on_gpu else 2)
        if self._on_gpu and self.info.max_model_len >= REHEARSED_TOKENS * 2:
            # Each encoder and a long prompt have kernels of their own to compile.
            await say((Audio(np.zeros(INPUT_RATE, np.float32)),), 2)
            media = Audio(np.zeros(3 * INPUT_RATE, np.float32)), Picture(np.zeros((256, 256, 3), np.uint8))
            await say((*media, "1." * (REHEARSED_TOKENS // 2)), 2)


load = Qwen3Omni
