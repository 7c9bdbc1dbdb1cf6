"""The later stage: from the caches of a picture's guidance branches, and noise, to its pixels."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from antiphon.kernels.transfer import upload
from antiphon.models.bagel.blocks import PictureBlocks, marker_ids
from antiphon.models.bagel.flow import NEW_PICTURE, Flow, StepCache
from antiphon.models.bagel.weights import load_decoder
from antiphon.nn.decoder import Decoder
from antiphon.plugin import Discard, Drawn, Event, Kv, Materials, Progress, Scheduler, Scope, Sink, given


@dataclass(frozen=True)
class Canvas:
    flow: Flow
    grid: tuple[int, int]
    previews: int = 0
    choice: int = 0
    seed: int = 0


class Denoiser:
    def __init__(self, scheduler: Scheduler, blocks: PictureBlocks) -> None:
        self.scheduler, self._blocks = scheduler, blocks

    @classmethod
    def alone(cls, materials: Materials) -> "Denoiser":
        """On a worker with no first stage. A picture's markers use the text layers, so it needs both sets."""
        checkpoint, markers = materials.checkpoint, marker_ids(materials.tokenizer)
        weights = load_decoder(checkpoint, materials.config, materials.context, only_tokens=markers)
        decoder = Decoder(weights, checkpoint.backend, materials.pages)
        scheduler = materials.engine.add_decoder(decoder, name="denoiser")
        return cls(scheduler, PictureBlocks(materials, decoder.embed(range(len(markers)))))

    async def __call__(
        self, scope: Scope, canvas: Canvas, caches: AsyncIterator[Kv], out: Sink[Event]
    ) -> None:
        branches = [kv async for kv in caches]
        generator = torch.Generator().manual_seed(canvas.seed % 2**64)
        noise = torch.randn((*canvas.grid, self._blocks.latent_values), generator=generator)
        latent = await self._denoise(scope, canvas, branches, upload(noise, self._blocks.device), out)
        for branch in branches:
            branch.close()
        await out.send(Drawn(canvas.choice, await self._blocks.vae.decode(scope, latent)))

    async def warm_up(self, scope: Scope) -> None:
        canvas = Canvas(replace(NEW_PICTURE, num_inference_steps=2), (1, 1))
        await self(scope, canvas, given(Kv(self.scheduler, scope)), Discard())

    async def _denoise(
        self, scope: Scope, canvas: Canvas, branches: list[Kv], latent: Tensor, out: Sink[Event]
    ) -> Tensor:
        cache, steps = StepCache(canvas.flow), canvas.flow.num_inference_steps - 1
        previewed = {-(-steps * index // (canvas.previews + 1)) for index in range(1, canvas.previews + 1)}
        for done, (time, next_time) in enumerate(pairwise(canvas.flow.times()), 1):
            if (velocity := cache.guess(time)) is None:
                velocity = await self._velocity(canvas.flow, branches, latent, time)
                cache.note(time, velocity)
            latent = latent - velocity * (time - next_time)
            await out.send(Progress(canvas.choice, done, steps))
            if done in previewed and done < steps:  # Where this velocity leads, which is free of noise
                pixels = await self._blocks.vae.decode(scope, latent - velocity * next_time)
                await out.send(Drawn(canvas.choice, pixels, is_preview=True))
        return latent

    async def _velocity(self, flow: Flow, branches: list[Kv], latent: Tensor, time: float) -> Tensor:
        branches = branches if flow.is_guided(time) else branches[:1]
        spans = self._blocks.noisy(latent, time, [kv.next_position for kv in branches])
        async with asyncio.TaskGroup() as together:
            probes = [together.create_task(kv.probe(span)) for kv, span in zip(branches, spans, strict=True)]
        whole, *others = (self._blocks.velocity(probe.result()).view(latent.shape) for probe in probes)
        return flow.guide(whole, others[0], others[1] if others[1:] else whole) if others else whole
