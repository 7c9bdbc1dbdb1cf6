"""The audio encoder. Each second sees only itself and those before, so it runs as a decoder with a cache."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperConfig

from antiphon.kernels.paged import pages_for
from antiphon.kernels.transfer import upload
from antiphon.nn.decoder import Decoder, DecoderWeights
from antiphon.nn.whisper_encoder import HOP, NORM_EPS, Convolutions, LogMel, load_encoder_layers
from antiphon.nn.work import Work, finish, mapped
from antiphon.plugin import (
    INPUT_RATE,
    Audio,
    Embeds,
    Encodings,
    Kv,
    Mask,
    Materials,
    Samples,
    Scope,
    Span,
    content_hash,
)

_BLOCK = 50  # States a second
_PIECE = 30 * INPUT_RATE
_WINDOW_REACH = 3 * HOP  # No frame is touched by sound further from it than this.
_LEAD, _CARRIED = 560, 80  # Samples of a stream: the silence before it, and what each unit leaves to the next
_OVERLAP = 7 * HOP
_SLIDE_SECONDS, _SETTLED_SECONDS = 10, 5
_RANGE = 2  # Whisper's eight decades, in its scaled levels


def _alone(works: list[Work[Tensor]]) -> Work[list[Tensor]]:
    return [(yield from works[0])]


async def _at_once(work: Work[Tensor]) -> Tensor:
    return finish(work)


class AudioEncoder:
    def __init__(self, materials: Materials) -> None:
        config, root = WhisperConfig(**materials.config.audio_config), materials.checkpoint / "apm"
        positions = root.tensor("embed_positions.weight")
        layers, norm = load_encoder_layers(root, config), root.norm("layer_norm", NORM_EPS)
        weights = DecoderWeights(positions[:0], positions, layers, norm, head=None)
        self.scheduler = materials.engine.add_decoder(
            Decoder(weights, root.backend, pages_for(len(positions)) + 1), name="audio encoder"
        )
        self.log_mel = LogMel(config.num_mel_bins)
        self._convolve = Convolutions(root)
        projector = materials.checkpoint / "audio_projection_layer"
        first, second = projector.projection("linear1"), projector.projection("linear2")
        width = materials.config.hidden_size
        cost = (config.d_model + width) * width
        self._project = partial(mapped, root.backend, lambda x: second(first(x).relu()), cost=cost)
        self._in_steps = Encodings(materials.engine, "audio encoder", _alone, lambda _: 1)
        self._pool: int = getattr(materials.config, "audio_pool_step", 5)
        self._block = int(_BLOCK * getattr(materials.config, "audio_chunk_length", 1.0))
        self._placeholder = materials.tokenizer.encode("<unk>")

    def _rows_for(self, samples: int) -> int:
        return (-(-samples // HOP) + 1) // 2 // self._pool

    def spans(self, scope: Scope, clips: Sequence[Audio]) -> list[Span]:
        """One for each of a message's clips, which are heard as one recording."""
        counts = [self._rows_for(len(clip.samples)) for clip in clips]
        samples = np.concatenate([clip.samples for clip in clips])
        while self._rows_for(len(samples)) < sum(counts):  # Each clip's length was rounded up.
            samples = np.pad(samples, (0, 2 * HOP * self._pool))
        digest, encoding = content_hash(samples, repr(counts).encode()), asyncio.Lock()
        encoded: list[Tensor] = []

        async def embed(index: int) -> Tensor:
            async with encoding:
                if not encoded:
                    pieces = (samples[start : start + _PIECE] for start in range(0, len(samples), _PIECE))
                    rows = [await self._rows(scope, piece) for piece in pieces if self._rows_for(len(piece))]
                    encoded.extend(torch.cat(rows)[: sum(counts)].split(counts))
            return encoded[index]

        return [
            Span(
                self._placeholder * count,
                Embeds(compute=partial(embed, index), digest=b"%b%d" % (digest, index)),
            )
            for index, count in enumerate(counts)
        ]

    async def _rows(self, scope: Scope, piece: Samples) -> Tensor:
        padded = np.pad(piece, (0, min(_WINDOW_REACH, _PIECE - len(piece))))
        frames = (await asyncio.to_thread(self.log_mel, padded))[: -(-len(piece) // HOP)]
        with Kv(self.scheduler, scope) as kv:
            return await self.encode(kv, frames, slice(None), self._block, partial(self._in_steps, scope))

    async def encode(
        self,
        kv: Kv,
        frames: Tensor,
        kept: slice,
        block: int,
        run: Callable[[Work[Tensor]], Awaitable[Tensor]] = _at_once,
    ) -> Tensor:
        states = (await run(self._convolve(upload(frames.contiguous(), self.scheduler.decoder.device))))[kept]
        blocks = (Span.of(each, mask=Mask.FULL) for each in states.split(block))
        rows = await run(self._project((await kv.feed(*blocks, outputs=len(states))).hidden))
        return rows.unfold(0, self._pool, self._pool).mean(dim=2)


class StreamEncoder:
    """One conversation's sound, a second at a time."""

    def __init__(self, audio_encoder: AudioEncoder, scope: Scope) -> None:
        self._audio_encoder, self._kv = audio_encoder, Kv(audio_encoder.scheduler, scope)
        self._latest = np.zeros(_LEAD, np.float32)
        self._peaks: list[float] = []  # Of recent seconds. The loudest sets the floor of the levels.

    async def encode(self, second: Samples) -> Tensor:
        kept = slice(1 if self._peaks else 0, -1)  # The convolutions get two more frames on each side.
        self._latest = np.concatenate([self._latest[-_CARRIED - _OVERLAP :], second])
        frames = self._audio_encoder.log_mel(self._latest[:-_CARRIED], math.inf)[-2 * _BLOCK - 5 : -1]
        self._peaks.append(float(frames.max()))
        if len(self._peaks) == _PIECE // INPUT_RATE:
            del self._peaks[:_SLIDE_SECONDS]
        if len(self._peaks) >= _SETTLED_SECONDS:
            frames = frames.clamp_min(max(self._peaks) - _RANGE)
        if len(self._kv) + _BLOCK + 2 >= self._audio_encoder.scheduler.decoder.max_positions:
            await self._kv.cut(0)
        return await self._audio_encoder.encode(self._kv, frames, kept, _BLOCK)
