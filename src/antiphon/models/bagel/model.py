"""Sizes and loads BAGEL, and hands each request to the writer or the painter."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink
from antiphon.generation.answer import answer
from antiphon.generation.language_model import decoder_footprint
from antiphon.generation.whole import Discard, answerable, rehearse
from antiphon.loader.materials import Footprint, Materials
from antiphon.models.bagel.denoiser import Denoiser
from antiphon.models.bagel.painter import Painter, limited
from antiphon.models.bagel.prompts import thinks, without_wrappers
from antiphon.models.bagel.thinker import Thinker
from antiphon.models.bagel.vae import STRIDE
from antiphon.models.bagel.weights import DENOISING, VAE_WIDTHS, shapes
from antiphon.protocol.config import EngineConfig, ModelInfo
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Event
from antiphon.protocol.parts import Message, Picture
from antiphon.protocol.requests import ChatRequest, GenerationRequest, Request

WEIGHTS = ("ema.safetensors", "ae.safetensors")


def stages(config: Any, flags: EngineConfig) -> dict[int, Callable[[Materials], Any]]:
    return {DENOISING: Denoiser.alone}


def footprint(config: Any, stages: Collection[int] = (0, DENOISING)) -> Footprint:
    """Either stage needs both sets of layers, since the first reads the latent of a picture to edit."""
    counts = {name: math.prod(shape) for name, shape in shapes(config).items()}

    def under(*prefixes: str) -> int:
        return sum(count for name, count in counts.items() if name.startswith(prefixes))

    decoder, reads = decoder_footprint(config), 0 in stages
    layers = 2 * decoder.int4_parameters
    vae = under("encoder") * reads + under("decoder") * (DENOISING in stages)
    small = under("vae2llm", "llm2vae", "time_embedder", "latent_pos_embed") + under("vit_pos_embed") * reads
    return replace(
        decoder,
        multiplied_parameters=layers + under("language_model.lm_head", "vit_model", "connector") * reads,
        embedding_parameters=decoder.embedding_parameters * reads,
        int4_parameters=layers,
        unquantised_parameters=small + 2 * vae,  # Winograd's form, which a CPU keeps, is twice the size.
        media_values=5 * VAE_WIDTHS[1] * config.vit_config["image_size"] ** 2,  # About the VAE's last level
    )


class Bagel:
    def __init__(self, materials: Materials) -> None:
        self.thinker = Thinker(materials)
        beside = partial(Denoiser, self.thinker.scheduler, self.thinker.blocks)
        self.denoiser = materials.stages.reach(DENOISING, beside)
        self.painter = Painter(self.thinker, materials.flags, self.denoiser)
        self._omni = materials.flags.omni
        self.info = ModelInfo(
            materials.name,
            materials.context,
            False,
            self.thinker.sight,
            (),
            drawing_side=self.painter.side,
            drawing_stride=STRIDE,
            **self.thinker.abilities(),
        )

    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        if not isinstance(request, GenerationRequest) or request.voice:
            raise InvalidRequest("This model neither hears nor speaks.", "model")
        request = answerable(request)
        if isinstance(request, ChatRequest) and (request.drawing or self._omni):
            request = without_wrappers(request)
        if request.drawing:
            return await self.painter.draw(scope, request, request.drawing, out)
        if isinstance(request, ChatRequest) and thinks(request) and not self.thinker.chat.turn.reasoning:
            # With no parser the thought is part of the answer, so its limit is the answer's.
            most = request.sampling.max_tokens or self.thinker.default_max_tokens or self.thinker.context
            if (budget := request.thinking_budget) is not None and budget < most:
                request = replace(request, sampling=limited(request.sampling, budget))
        await answer(scope, self.thinker, request, out, None)

    async def warm_up(self, scope: Scope) -> None:
        await rehearse(self, scope, self.thinker.tokenizer, ("Hello",))
        # An edit compiles the other kernels.
        if self.thinker.blocks.device.type == "cuda" and self.info.max_model_len >= 4096:
            message = Message("user", (Picture(np.zeros((STRIDE, STRIDE, 3), np.uint8)), "Hello"))
            await self.run(
                scope, ChatRequest(messages=(message,), drawing=Drawing(num_inference_steps=2)), Discard()
            )


load = Bagel
