"""Writes frames of speech codes, while the thinker is still writing the text."""

import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from torch import Tensor
from torch.nn.functional import silu

from antiphon.engine.kv import Context, Kv
from antiphon.engine.sampler import Sampler
from antiphon.engine.span import Position, Span, shifted
from antiphon.kernels.paged import pages_for
from antiphon.kernels.transfer import upload
from antiphon.models.hub import read_json
from antiphon.models.qwen3_omni.predictor import MAX_BATCH, Frame, Opening, Predictor
from antiphon.models.roles import Materials
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.decoder import Decoder
from antiphon.nn.llama import load_decoder
from antiphon.runtime.scope import Scope
from antiphon.runtime.stream import Sink
from antiphon.runtime.writing import Prompt
from antiphon.types.errors import InvalidRequest
from antiphon.types.sampling import SamplingParams

logger = logging.getLogger(__name__)

FRAMES_A_SECOND = 12.5
MAX_FRAMES = 4096
_OPENING_ROWS = 9
_GRACE_SECONDS, _SECONDS_A_TOKEN = 5, 1  # Speech any longer than this has lost its text.


class _Projection:
    def __init__(self, weights: Checkpoint) -> None:
        self._first, self._second = weights.projection("linear_fc1"), weights.projection("linear_fc2")

    def __call__(self, rows: Tensor) -> Tensor:
        return self._second(silu(self._first(rows)))


@dataclass
class Speech:
    """One choice's settings, and how its speech ended."""

    heard: Span  # What the user said, in the talker's terms
    speaker: int
    params: SamplingParams
    choice: int
    text_tokens: int = 0
    was_stopped: bool = False


class Talker:
    def __init__(self, materials: Materials, thinker: Decoder) -> None:
        self._ids, self._config = materials.config, materials.config.talker_config
        root, config = materials.checkpoint / "talker", self._config
        own_rows = _OPENING_ROWS + MAX_FRAMES
        weights = load_decoder(
            root,
            "model",
            config.text_config,
            materials.context + own_rows,
            table="codec_embedding",
            head="codec_head",
        )
        self._decoder = Decoder(weights, root.backend, materials.pages + pages_for(own_rows))
        self._scheduler = materials.engine.add_decoder(self._decoder, name="talker")
        self._predict = materials.engine.add_network(
            Predictor(
                root / "code_predictor",
                config.code_predictor_config,
                self._decoder,
                config.codec_eos_token_id,
            ),
            MAX_BATCH,
            name="code predictor",
        )
        self._thinker = thinker
        [self._newline] = materials.tokenizer.encode("\n")
        self._project_text = _Projection(root / "text_projection")
        self._project_state = _Projection(root / "hidden_projection")
        self.speakers: dict[str, int] = {name.lower(): code for name, code in config.speaker_id.items()}
        settings = read_json(materials.folder / "generation_config.json")
        defaults = {"temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.05}
        self._defaults = {name: settings.get(f"talker_{name}", value) for name, value in defaults.items()}

    def settle(self, params: SamplingParams, seed: int | None) -> SamplingParams:
        plain = SamplingParams()
        for name in ("n", "logit_bias", "ignore_eos", "logprobs", "stops"):
            if getattr(params, name) != getattr(plain, name):
                raise InvalidRequest(f"The talker does not take `{name}`.", "sampling_params_list")
        return params.with_defaults(self._defaults | {"seed": seed})

    def _text(self, tokens: Sequence[int]) -> Tensor:
        return self._project_text(self._thinker.embed(tokens))

    async def listen(self, thinker: Context, prompt: Prompt) -> Span:
        """The prompt's user turns: text by its embeddings, and media by what the thinker made of them."""
        tokens, ids = prompt.tokens, self._ids
        places = [place for span in prompt.spans for place in span.positions or ()]
        kept: list[int] = []
        positions: list[Position] = []
        starts = [index for index, token in enumerate(tokens) if token == ids.im_start_token_id]
        position = 0
        for start, stop in pairwise(starts):  # The last turn is the answer's own.
            first, following = places[start], places[stop]
            assert isinstance(first, int) and isinstance(following, int)
            if tokens[start + 1] == ids.user_token_id:
                kept += range(start, stop)
                positions += [shifted(place, position - first) for place in places[start:stop]]
                position += following - first
        if not kept:
            return Span([])
        is_media = np.concatenate(
            [np.full(len(span.tokens), span.embeds is not None) for span in prompt.spans]
        )[kept]
        rows = self._text([tokens[index] for index in kept])
        if is_media.any():
            states = await thinker.tapped(np.array(kept)[is_media].tolist())
            rows[upload(np.flatnonzero(is_media), rows.device)] = self._project_state(states)
        # The reference never tells the talker that a video has sound, and it then just counts rows.
        has_video_sound = any(span.embeds and len(set(span.tokens)) > 1 for span in prompt.spans)
        return Span.of(rows, None if has_video_sound else positions)

    def _opening(self, speaker: int, first_token: int) -> Span:
        ids, codes = self._ids, self._config
        role = [ids.im_start_token_id, ids.assistant_token_id, self._newline]
        rows = self._text([*role, *[ids.tts_pad_token_id] * 4, ids.tts_bos_token_id, first_token])
        thinking = [codes.codec_nothink_id, codes.codec_think_bos_id, codes.codec_think_eos_id]
        rows[len(role) :] += self._decoder.embed([*thinking, speaker, codes.codec_pad_id, codes.codec_bos_id])
        return Span.of(rows)

    async def _trailing(self, speech: Speech, text: AsyncIterator[int]) -> AsyncIterator[Tensor]:
        """Waits for the thinker's tokens; then the text's end, exactly once; then padding."""
        async for token in text:
            speech.text_tokens += 1
            yield self._text([token])
        yield self._text([self._ids.tts_eos_token_id])
        padding = self._text([self._ids.tts_pad_token_id])
        while True:
            yield padding

    async def talk(self, scope: Scope, speech: Speech, text: AsyncIterator[int], out: Sink[Frame]) -> None:
        if (first_token := await anext(text, None)) is None:
            return
        speech.text_tokens, params, end = 1, speech.params, self._config.codec_eos_token_id
        ends = {end, *(code for code in params.stop_token_ids if 0 <= code < self._decoder.vocabulary)}
        sampler = Sampler(params, end_tokens=ends, choice=speech.choice, stage=1)
        finer = SamplingParams(temperature=1.0, top_k=50, top_p=0.8, seed=params.seed)
        finer_sampler = Sampler(
            finer if params.temperature else replace(finer, temperature=0), choice=speech.choice, stage=2
        )
        trailing, unfed = (
            self._trailing(speech, text),
            [speech.heard, self._opening(speech.speaker, first_token)],
        )
        with Kv(self._scheduler, scope) as kv:
            for frames in range(MAX_FRAMES if params.max_tokens is None else params.max_tokens):
                frame, embedded = await self._predict(
                    scope, Opening(await kv.feed(*unfed), sampler, finer_sampler)
                )
                if frame[0] in ends:
                    return
                sampler.accept(frame[0])
                finer_sampler.accept()
                allowed = FRAMES_A_SECOND * (_GRACE_SECONDS + _SECONDS_A_TOKEN * speech.text_tokens)
                if frames >= min(allowed, MAX_FRAMES - 1):
                    speech.was_stopped = True
                    logger.warning(
                        "Speech was stopped after %d frames, for %d tokens of text.",
                        frames,
                        speech.text_tokens,
                    )
                    return
                await out.send(frame)
                unfed = [Span.of(embedded + await anext(trailing))]
