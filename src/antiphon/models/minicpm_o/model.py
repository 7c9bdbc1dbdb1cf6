"""Sizes and loads MiniCPM-o, and hands each kind of request to its stages."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np
from transformers import (
    AutoConfig,
    AutoTokenizer,
    Qwen3Config,
    SiglipVisionConfig,
    TokenizersBackend,
    WhisperConfig,
)

from antiphon.models.minicpm_o.duplex import Duplex
from antiphon.models.minicpm_o.narration import Narration
from antiphon.models.minicpm_o.playing import PLAYING, Manner, Playing, rehearsed_codes, send_reaction
from antiphon.models.minicpm_o.shapes import shapes as shapes
from antiphon.models.minicpm_o.talker import backbone, settle
from antiphon.models.minicpm_o.talking import TALKING, TalkerState, Talking, passage_tokens
from antiphon.models.minicpm_o.thinker import Thinker
from antiphon.models.minicpm_o.voices import default_sample, imitable
from antiphon.nn.encoder import encoder_parameters
from antiphon.plugin import (
    INPUT_RATE,
    Audio,
    ChatRequest,
    CompletionRequest,
    Converse,
    DuplexRequest,
    EngineConfig,
    Event,
    Footprint,
    LoadError,
    Materials,
    ModelInfo,
    Option,
    Part,
    Picture,
    Request,
    SamplingParams,
    Scope,
    Segment,
    Sink,
    Source,
    Started,
    Transcribe,
    TranscriptionRequest,
    Unit,
    answer,
    answerable,
    decoder_footprint,
    rehearse,
    transcribe_by_prompt,
)

ASSETS = ("assets/HT_ref_audio.wav", "assets/token2wav/*")
_OPTIONS = (
    Option("max_slice_nums", int, 1, 36, "mm_processor_kwargs"),
    Option("use_image_id", bool, group="mm_processor_kwargs"),
)
# Token2wav's sizes are in a file that sizing comes before, so these go by the published talker's width.
_PUBLISHED_WIDTH = 768
_TOKEN2WAV_BYTES = 12 * 10**8
_WORKING_BYTES = 9 * 10**9  # Its graphs, and a speaker in the longest voice
_SPEAKER_BYTES = 9 * 10**8  # In a voice of eight seconds


class _Config(Qwen3Config):
    """The language model's settings stand at the top, beside plain mappings for the other networks."""

    model_type = "minicpmo"


AutoConfig.register(_Config.model_type, _Config, exist_ok=True)
AutoTokenizer.register(_Config, TokenizersBackend, exist_ok=True)  # In the place of the checkpoint's own code


def configuration(source: Source) -> Any:
    return source.config  # Of the class above


def stages(config: Any, flags: EngineConfig) -> dict[int, Callable[[Materials], Any]]:
    return {TALKING: Talking, PLAYING: Playing}


def footprint(config: Any, stages: Collection[int] = (0, TALKING, PLAYING)) -> Footprint:
    if (version := str(getattr(config, "version", "unknown"))) != "4.5":
        raise LoadError(f"This MiniCPM-o is of version {version}, and only 4.5 is supported.")
    audio, vision = WhisperConfig(**config.audio_config), SiglipVisionConfig(**config.vision_config)
    voice = backbone(config.tts_config)
    talker = decoder_footprint(voice)
    others = 6 * config.hidden_size**2
    others += encoder_parameters(audio.encoder_layers, audio.d_model, audio.encoder_ffn_dim)
    others += encoder_parameters(vision.num_hidden_layers, vision.hidden_size, vision.intermediate_size)
    thinker = decoder_footprint(config, others)
    scale = (voice.hidden_size / _PUBLISHED_WIDTH) ** 2 * (PLAYING in stages)
    halves = {  # Two bytes each
        0: 2 * audio.encoder_layers * audio.d_model * audio.max_source_positions,
        TALKING: config.vocab_size * voice.hidden_size + talker.cache_values_per_token * talker.positions,
        PLAYING: int(_TOKEN2WAV_BYTES / 2 * scale),
    }
    rest = Footprint(
        talker.multiplied_parameters * (TALKING in stages),
        sum(map(halves.__getitem__, stages)),
        0,
        thinker.positions,
        working_bytes=int(_WORKING_BYTES * scale),
        speaker_bytes=int(_SPEAKER_BYTES * scale),
    )
    return thinker + rest if 0 in stages else rest


def _voice_sample(request: ChatRequest | CompletionRequest) -> Audio | None:
    messages = request.messages if isinstance(request, ChatRequest) else ()
    shown = (
        part for each in messages if each.role == "system" for part in each.parts if isinstance(part, Audio)
    )
    return request.voice_sample or next(shown, None)


class MiniCpmO(Transcribe, Converse):
    def __init__(self, materials: Materials) -> None:
        self._on_gpu = materials.checkpoint.backend.device.type == "cuda"
        materials.stages.reach(PLAYING, partial(Playing, materials))  # First: a damaged file shows at once.
        self.thinker = Thinker(materials)
        self.talking = materials.stages.reach(TALKING, partial(Talking, materials))
        self._default_sample = default_sample(materials.folder / "assets")
        self._passage_tokens = passage_tokens(materials.config)
        self._rehearsed = rehearsed_codes(materials)
        self.info = ModelInfo(
            materials.name,
            materials.context,
            True,
            self.thinker.sight,
            ("default",),
            clones_voices=True,
            options=_OPTIONS,
            is_duplex=True,
            **self.thinker.abilities(),
        )

    def transcribe(self, scope: Scope, request: TranscriptionRequest) -> AsyncIterator[Segment]:
        return transcribe_by_prompt(scope, self.thinker, request)

    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        request = answerable(request)
        if not request.voice:
            return await answer(scope, self.thinker, request, out, None)
        talking, *_ = request.later_stages or [SamplingParams()]  # A vocoder, the third, samples nothing.
        manner = Manner(imitable(_voice_sample(request)), request.is_streamed)
        state = TalkerState(settle(talking, request.sampling.seed), manner)
        narration = Narration(self.thinker, self.talking, self._passage_tokens, scope, state, out)
        if request.is_streamed:
            scope.plays(0)
        await answer(scope, self.thinker, request, out, narration.prepare)

    async def converse(
        self, scope: Scope, request: DuplexRequest, units: AsyncIterator[Unit], out: Sink[Event]
    ) -> None:
        duplex, manner = Duplex(self.thinker, scope, request), Manner(imitable(request.voice_sample))
        sample = (request.voice_sample or self._default_sample) if request.speaks else None
        await out.send(Started(tuple(await duplex.open(sample))))
        async with aclosing(duplex.groups(units)) as groups:
            if request.speaks:
                params = SamplingParams(temperature=0 if request.temperature == 0 else None)
                state = TalkerState(settle(params, request.seed), manner, is_duplex=True)
                await self.talking(scope, state, groups, out)
            async for group in groups:  # With no voice, a reaction is complete as it is.
                assert group.reaction
                await send_reaction(scope, group.reaction, out)

    async def warm_up(self, scope: Scope) -> None:
        parts: tuple[Part, ...] = ("Hello",)
        if self._on_gpu and self.info.max_model_len >= 512:  # Each encoder has kernels of its own to compile.
            parts += Audio(np.zeros(INPUT_RATE, np.float32)), Picture(np.zeros((448, 448, 3), np.uint8))
        await rehearse(self, scope, self.thinker.tokenizer, parts, self._rehearsed)


load = MiniCpmO
