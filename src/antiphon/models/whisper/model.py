"""Loads Whisper, and transcribes a recording piece by piece."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from antiphon.models.whisper.hypothesis import Hypothesis
from antiphon.models.whisper.pieces import WINDOW, Piece, pieces
from antiphon.models.whisper.tokens import Controls
from antiphon.nn.decoder import Decoder, DecoderWeights
from antiphon.nn.settings import require
from antiphon.nn.whisper_encoder import HOP, LOG_MEL_SETTINGS, NORM_EPS, LogMel, WhisperEncoder, load_layer
from antiphon.nn.work import singly
from antiphon.plugin import (
    INPUT_RATE,
    Embeds,
    Encodings,
    Footprint,
    Kv,
    Mask,
    Materials,
    Sampler,
    Samples,
    SamplingParams,
    Scope,
    Segment,
    Sink,
    Span,
    TranscriptionRequest,
    content_hash,
    log_softmax,
    middle_pause,
    next_logits,
    read_json,
    rehearse_steps,
)

_WINDOWS_CACHED = 4  # As many pieces of one recording are read at once, and share the decoder's steps.
_LONGEST_UNTIMED, _LONGEST_UNDIVIDED = 10 * INPUT_RATE, 8 * INPUT_RATE

# The encoder's cost follows its window, so the int8 path tries a short one first. The model was
# trained on 30 s, and when a short window confuses it, it repeats itself or loses confidence.
_SHORTEST_WINDOW, _SILENCE_AFTER = 8 * INPUT_RATE, 2 * INPUT_RATE
_NEARLY_WHOLE = WINDOW * 2 // 3  # From here, low confidence is the recording's doing, and only a loop counts.
_CONFIDENT_LOGPROB = -0.6
_LOOP_TEMPERATURES = (0.4, 0.8)


def footprint(config: Any) -> Footprint:
    require(config, {"max_source_positions": (WINDOW // HOP // 2,)})
    width, positions = config.d_model, config.max_target_positions
    encoder = config.encoder_layers * (4 * width + 2 * config.encoder_ffn_dim)
    decoder = config.decoder_layers * (8 * width + 2 * config.decoder_ffn_dim) + config.vocab_size
    cached = _WINDOWS_CACHED * (config.max_source_positions + positions)
    return Footprint(
        (encoder + decoder) * width,
        config.vocab_size * width,
        2 * config.decoder_layers * width,
        positions,
        cached,
    )


class Whisper:
    def __init__(self, materials: Materials) -> None:
        config, root, backend = materials.config, materials.checkpoint, materials.checkpoint.backend
        self._tokenizer = materials.tokenizer
        self._controls = Controls(materials.folder)
        require(read_json(materials.folder / "preprocessor_config.json"), LOG_MEL_SETTINGS)
        self._log_mel = LogMel(config.num_mel_bins)
        encoder = singly(WhisperEncoder(root / "model.encoder", config))
        self._encode = Encodings(materials.engine, "audio encoder", encoder, lambda mel: len(mel) // 2)
        decoder = root / "model.decoder"
        weights = DecoderWeights(
            decoder.table("embed_tokens"),
            decoder.tensor("embed_positions.weight"),
            [
                load_layer(decoder / "layers" / index, config.d_model, config.decoder_attention_heads)
                for index in range(config.decoder_layers)
            ],
            decoder.norm("layer_norm", NORM_EPS),
            root.linear("proj_out") if "proj_out.weight" in root else decoder.linear("embed_tokens"),
        )
        self._scheduler = materials.engine.add_decoder(
            Decoder(weights, backend, materials.pages), name="transcriber"
        )
        self._positions: int = config.max_target_positions
        self._takes_shortcuts = backend.quantized
        self._compiles_on_use = backend.runs_behind

    async def warm_up(self, scope: Scope) -> None:
        if self._compiles_on_use:
            for window in _SHORTEST_WINDOW, WINDOW:
                with Kv(self._scheduler, scope) as kv:
                    await kv.feed(self._memory(scope, np.zeros(0, np.float32), window), Span([0]))
                    await rehearse_steps(kv, self._positions // 2)

    def transcribe(self, scope: Scope, request: TranscriptionRequest) -> AsyncIterator[Segment]:
        return self._transcribe(scope, self._controls.settled(request))

    async def _transcribe(self, scope: Scope, request: TranscriptionRequest) -> AsyncIterator[Segment]:
        under_way: deque[AsyncIterator[Segment]] = deque()
        async for piece in pieces(request.audio.samples, 0, self._takes_shortcuts):
            under_way.append(scope.stream(partial(self._transcribe_piece, scope, request, piece)))
            # The first speech goes alone if it has to show the language.
            if len(under_way) == _WINDOWS_CACHED or not request.language:
                async for segment in under_way.popleft():
                    request = self._controls.settled(replace(request, language=segment.language))
                    yield segment
        for stream in under_way:
            async for segment in stream:
                yield segment

    async def _transcribe_piece(
        self, scope: Scope, request: TranscriptionRequest, piece: Piece, out: Sink[Segment]
    ) -> None:
        recording, trim = request.audio.samples, self._takes_shortcuts
        rest: Piece | None = piece
        while rest:
            # The model may stop at a pause or a new speaker. Timestamps show it, and we go on from there.
            is_long = len(recording) > WINDOW or (trim and len(rest.samples) > _LONGEST_UNTIMED)
            timed = replace(request, timestamps=request.timestamps or is_long)
            if (hypothesis := await self._read_well(scope, timed, rest.samples)).is_silence:
                return
            request = replace(request, language=hypothesis.language)
            if not hypothesis.ended and len(rest.samples) > _LONGEST_UNDIVIDED:
                # Its words outnumber the decoder's positions, as they do in many scripts, or it is in a loop.
                middle = rest.start + middle_pause(rest.samples)
                for start, stop in (rest.start, middle), (middle, rest.end):
                    async for half in pieces(recording[:stop], start, trim):
                        await self._transcribe_piece(scope, request, half, out)
                return
            segments = hypothesis.segments(rest, self._controls.first_timestamp, self._tokenizer)
            for segment in segments:
                await out.send(segment)
            reached = int(segments[-1].end * INPUT_RATE) if segments else rest.end
            if not rest.start + INPUT_RATE < reached < rest.speech_end - INPUT_RATE:
                return
            rest = await anext(pieces(recording[: piece.end], reached, trim), None)

    async def _read_well(self, scope: Scope, request: TranscriptionRequest, samples: Samples) -> Hypothesis:
        window = max(_SHORTEST_WINDOW, len(samples) + _SILENCE_AFTER)
        if self._takes_shortcuts and window < WINDOW:
            is_short = window < _NEARLY_WHOLE
            most_tokens = 24 + 8 * len(samples) // INPUT_RATE if is_short else self._positions
            hypothesis = await self._read(scope, request, self._memory(scope, samples, window), most_tokens)
            if not (hypothesis.is_looping or (is_short and hypothesis.mean_logprob < _CONFIDENT_LOGPROB)):
                return hypothesis
        memory = self._memory(scope, samples, WINDOW)
        hypothesis = await self._read(scope, request, memory, self._positions)
        for temperature in _LOOP_TEMPERATURES:
            # Only a loop takes every position.
            if not hypothesis.ended and len(samples) <= _LONGEST_UNDIVIDED:
                shaken = replace(request, temperature=temperature, seed=request.seed or 0)
                hypothesis = await self._read(scope, shaken, memory, self._positions)
        return hypothesis

    def _memory(self, scope: Scope, samples: Samples, window: int) -> Span:
        rows = window // (2 * HOP)
        padded = np.pad(samples, (0, rows * 2 * HOP - len(samples)))

        async def encode() -> Tensor:
            return await self._encode(scope, await asyncio.to_thread(self._log_mel, padded))

        return Span([0] * rows, Embeds(compute=encode, digest=content_hash(padded)), mask=Mask.MEMORY)

    async def _read(
        self, scope: Scope, request: TranscriptionRequest, memory: Span, most_tokens: int
    ) -> Hypothesis:
        controls = self._controls
        sampler = Sampler(SamplingParams(temperature=request.temperature, seed=request.seed), stage=1)
        with Kv(self._scheduler, scope) as kv:
            logits = await next_logits(kv, memory, Span([controls.start]))
            no_speech = float(np.exp(log_softmax(logits)[controls.no_speech]))
            language = request.language or controls.detect_language(logits, request.languages)
            unfed = controls.task(language, request.translate, request.timestamps)
            if prompt := request.prompt.strip():
                hint = self._tokenizer.encode_plain(" " + prompt[-4096:])[1 - self._positions // 2 :]
                await kv.cut(len(memory.tokens))
                unfed = [controls.previous_text, *hint, controls.start, *unfed]
            tokens: list[int] = []
            total, ended = 0.0, False
            for _ in range(min(most_tokens, self._positions - kv.next_position - len(unfed))):
                if unfed:
                    logits = await next_logits(kv, Span(unfed))
                controls.constrain(logits, tokens, request.timestamps)
                unfed = [sampler.sample(logits)]
                total += float(log_softmax(logits)[unfed[0]])
                if ended := unfed == [controls.end]:
                    break
                tokens += unfed
        return Hypothesis(tokens, language, total / (len(tokens) + 1), no_speech, ended)


load = Whisper
