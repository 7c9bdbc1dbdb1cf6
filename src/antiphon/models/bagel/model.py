"""Sizes and loads BAGEL, and hands each request to the thinker or the painter."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from antiphon.models.bagel.denoiser import Denoiser
from antiphon.models.bagel.flow import OPTIONS
from antiphon.models.bagel.painter import Painter, limited
from antiphon.models.bagel.prompts import thinks, without_wrappers
from antiphon.models.bagel.thinker import Thinker
from antiphon.models.bagel.vae import STRIDE
from antiphon.models.bagel.weights import DENOISING, VAE_WIDTHS, shapes
from antiphon.plugin import (
    ChatRequest,
    Discard,
    Draw,
    Drawing,
    DrawRequest,
    EngineConfig,
    Event,
    Footprint,
    InvalidRequest,
    Materials,
    Message,
    ModelInfo,
    Picture,
    Request,
    Scope,
    Sink,
    Source,
    answer,
    answerable,
    decoder_footprint,
    rehearse,
)

WEIGHTS = ("ema.safetensors", "ae.safetensors")
_SAMPLED_TEMPERATURE = 0.3  # For `do_sample` alone: the model is otherwise greedy.


def configuration(source: Source) -> Any:
    """Its config.json is misleading, and in early copies not even JSON."""
    source.describe(source.read("llm_config.json") | {"vit_config": source.read("vit_config.json")})
    return source.plain_config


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


class Bagel(Draw):
    def __init__(self, materials: Materials) -> None:
        self.thinker = Thinker(materials)
        beside = partial(Denoiser, self.thinker.scheduler, self.thinker.blocks)
        self.denoiser = materials.stages.reach(DENOISING, beside)
        self.painter = Painter(self.thinker, materials.flags, self.denoiser)
        self._omni, self._always_plans = materials.flags.omni, materials.flags.pipeline == "bagel_think"
        self.info = ModelInfo(
            materials.name,
            materials.context,
            False,
            self.thinker.sight,
            (),
            drawing_side=self.painter.side,
            drawing_stride=STRIDE,
            options=OPTIONS,
            **self.thinker.abilities(),
        )

    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        request = answerable(request)
        if request.voice:
            raise InvalidRequest("This model neither hears nor speaks.", "model")
        if request.options.get("do_sample") and request.sampling.temperature is None:
            request = replace(request, sampling=replace(request.sampling, temperature=_SAMPLED_TEMPERATURE))
        if isinstance(request, ChatRequest) and (request.drawing or self._omni):
            request = without_wrappers(request, self._always_plans)
        if request.drawing:
            return await self.painter.draw(scope, request, request.drawing, out)
        if isinstance(request, ChatRequest) and thinks(request) and not self.thinker.chat.turn.reasoning:
            # With no parser the thought is part of the answer, so its limit is the answer's.
            most = request.sampling.max_tokens or self.thinker.default_max_tokens or self.thinker.context
            if (budget := request.thinking_budget) is not None and budget < most:
                request = replace(request, sampling=limited(request.sampling, budget))
        await answer(scope, self.thinker, request, out, None)

    async def draw(self, scope: Scope, request: DrawRequest, out: Sink[Event]) -> None:
        """To this model, a picture is one more kind of answer."""
        chat = ChatRequest(
            messages=(Message("user", (*request.pictures, request.prompt)),),
            drawing=request.drawing,
            sampling=request.sampling,
            options=request.options,
            template_arguments={} if request.thinks is None else {"enable_thinking": request.thinks},
            thinking_budget=request.thinking_budget,
        )
        await self.run(scope, chat, out)

    async def warm_up(self, scope: Scope) -> None:
        await rehearse(self, scope, self.thinker.tokenizer, ("Hello",))
        # An edit compiles the other kernels.
        if self.thinker.blocks.device.type == "cuda" and self.info.max_model_len >= 4096:
            picture, brief = Picture(np.zeros((STRIDE, STRIDE, 3), np.uint8)), Drawing(num_inference_steps=2)
            await self.draw(scope, DrawRequest(prompt="Hello", pictures=(picture,), drawing=brief), Discard())


load = Bagel
