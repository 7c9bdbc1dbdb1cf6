"""Writes frames of speech codes, while the thinker is still writing the text."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor
from torch.nn.functional import silu

from antiphon.kernels.paged import pages_for
from antiphon.kernels.transfer import upload
from antiphon.models.qwen3_omni.predictor import MAX_BATCH, Frame, Opening, Predictor
from antiphon.models.qwen3_omni.thinker import with_mrope
from antiphon.models.qwen3_omni.voice import REHEARSED_FRAMES, VOCODING, Voice
from antiphon.nn.checkpoint import Checkpoint
from antiphon.nn.decoder import Decoder
from antiphon.nn.llama import load_decoder
from antiphon.plugin import (
    Discard,
    Event,
    Kv,
    Materials,
    Position,
    Sampler,
    SamplingParams,
    Scope,
    Sink,
    Span,
    given,
    passages,
)

logger = logging.getLogger(__name__)

TALKING = 1
REHEARSED_TOKENS = 400
FRAMES_A_SECOND = 12.5
MAX_FRAMES = 4096  # Of one passage
PASSAGE_TOKENS = 640  # Those frames give each half a second.
_OPENING_ROWS = 9
_GRACE_SECONDS, _SECONDS_A_TOKEN = 5, 1  # Speech any longer than this has lost its text.


class _Projection:
    def __init__(self, weights: Checkpoint) -> None:
        self._first, self._second = weights.projection("linear_fc1"), weights.projection("linear_fc2")

    def __call__(self, rows: Tensor) -> Tensor:
        return self._second(silu(self._first(rows)))


def _embedding(checkpoint: Checkpoint) -> Callable[[Sequence[int]], Tensor]:
    table = checkpoint.table("thinker.model.embed_tokens")
    return lambda tokens: table[upload(list(tokens), table.device)].to(checkpoint.backend.dtype)


@dataclass(frozen=True)
class UserTurns:
    """The prompt's user turns: text by its tokens, and media by what the thinker made of them."""

    tokens: Sequence[int] = ()
    positions: Sequence[Position] | None = None
    media_rows: Sequence[int] = ()
    states: Tensor | None = None


@dataclass
class TalkerState:
    """One choice's settings, and how its speech ended."""

    turns: UserTurns
    speaker: int
    params: SamplingParams
    choice: int
    frames: int = 0
    text_tokens: int = 0  # Of the passage under way
    has_read_passage: bool = False
    was_stopped: bool = False


class Talker:
    def __init__(self, materials: Materials, thinker: Decoder | None = None) -> None:
        """It reads text by the thinker's embeddings, and loads a copy if the thinker is elsewhere."""
        self._context = materials.context
        self._ids, self._config = materials.config, materials.config.talker_config
        root, config = materials.checkpoint / "talker", self._config
        own_rows = _OPENING_ROWS + MAX_FRAMES
        weights = load_decoder(
            root,
            "model",
            with_mrope(config.text_config),
            materials.context + own_rows,
            table="codec_embedding",
            head="codec_head",
        )
        self._decoder = Decoder(weights, root.backend, materials.pages + pages_for(own_rows))
        self._scheduler = materials.engine.add_decoder(self._decoder, name="talker")
        predictor = Predictor(root / "code_predictor", config, self._decoder)
        self._predict = materials.engine.add_network(predictor, MAX_BATCH, name="code predictor")
        self._embed = thinker.embed if thinker else _embedding(materials.checkpoint)
        self._spelling = materials.tokenizer.piece
        [self._newline] = materials.tokenizer.encode("\n")
        self._project_text = _Projection(root / "text_projection")
        self._project_state = _Projection(root / "hidden_projection")
        self._voice = materials.stages.reach(VOCODING, partial(Voice, materials))

    async def __call__(
        self, scope: Scope, speech: TalkerState, text: AsyncIterator[int], out: Sink[Event]
    ) -> bool:
        """True if the speech was stopped short."""
        await self._voice(scope, speech.choice, scope.stream(partial(self._talk, scope, speech, text)), out)
        return speech.was_stopped

    async def warm_up(self, scope: Scope) -> None:
        tokens, frames = (
            (REHEARSED_TOKENS, REHEARSED_FRAMES) if self._decoder.device.type == "cuda" else (1, 2)
        )
        params = SamplingParams(max_tokens=frames, min_tokens=frames, temperature=1.0, top_k=50)
        turns = UserTurns([self._newline] * min(tokens, self._context // 2))
        speech = TalkerState(turns, next(iter(self._config.speaker_id.values())), params, 0)
        await self(scope, speech, given(*[self._newline] * frames), Discard())

    def _text(self, tokens: Sequence[int]) -> Tensor:
        return self._project_text(self._embed(tokens))

    def _user_span(self, turns: UserTurns) -> Span:
        if not turns.tokens:
            return Span([])
        rows = self._text(turns.tokens)
        if turns.states is not None:
            states = turns.states.to(rows.device, rows.dtype)
            rows[upload(turns.media_rows, rows.device)] = self._project_state(states)
        return Span.of(rows, turns.positions)

    def _opening(self, speaker: int, first_token: int) -> Span:
        ids, codes = self._ids, self._config
        role = [ids.im_start_token_id, ids.assistant_token_id, self._newline]
        rows = self._text([*role, *[ids.tts_pad_token_id] * 4, ids.tts_bos_token_id, first_token])
        thinking = [codes.codec_nothink_id, codes.codec_think_bos_id, codes.codec_think_eos_id]
        rows[len(role) :] += self._decoder.embed([*thinking, speaker, codes.codec_pad_id, codes.codec_bos_id])
        return Span.of(rows)

    async def _trailing(self, speech: TalkerState, text: AsyncIterator[int | None]) -> AsyncIterator[Tensor]:
        """Waits for the thinker's tokens; then the passage's end, exactly once; then padding."""
        while (token := await anext(text, None)) is not None:
            speech.text_tokens += 1
            yield self._text([token])
        speech.has_read_passage = True
        yield self._text([self._ids.tts_eos_token_id])
        padding = self._text([self._ids.tts_pad_token_id])
        while True:
            yield padding

    async def _talk(
        self, scope: Scope, speech: TalkerState, tokens: AsyncIterator[int], out: Sink[Frame]
    ) -> None:
        """Each passage of a long answer is said afresh, as if it were the whole."""
        params, end = speech.params, self._config.codec_eos_token_id
        ends = {end, *(code for code in params.stop_token_ids if 0 <= code < self._decoder.vocabulary)}
        sampler = Sampler(params, end_tokens=ends, choice=speech.choice, stage=1)
        finer = SamplingParams(temperature=1.0, top_k=50, top_p=0.8, seed=params.seed)
        finer_sampler = Sampler(
            finer if params.temperature else replace(finer, temperature=0), choice=speech.choice, stage=2
        )

        async def say(first_token: int, trailing: AsyncIterator[Tensor]) -> bool:
            """Whether it came to the passage's end."""
            speech.text_tokens, speech.has_read_passage, start = 1, False, speech.frames
            unfed = [self._user_span(speech.turns), self._opening(speech.speaker, first_token)]
            with Kv(self._scheduler, scope) as kv:
                while speech.frames != params.max_tokens:
                    frame, embedded = await self._predict(
                        scope, Opening(await kv.feed(*unfed), sampler, finer_sampler)
                    )
                    if frame[0] in ends:
                        return speech.has_read_passage
                    sampler.accept(frame[0])
                    finer_sampler.accept()
                    allowed = FRAMES_A_SECOND * (_GRACE_SECONDS + _SECONDS_A_TOKEN * speech.text_tokens)
                    if (frames := speech.frames - start) >= min(allowed, MAX_FRAMES - 1):
                        message = "Speech was stopped after %d frames, for %d tokens of text."
                        logger.warning(message, frames, speech.text_tokens)
                        break
                    await out.send(frame)
                    speech.frames += 1
                    unfed = [Span.of(embedded + await anext(trailing))]
            return False

        async with aclosing(passages(tokens, self._spelling, PASSAGE_TOKENS)) as text:
            while not speech.was_stopped and (token := await anext(text, None)) is not None:
                speech.was_stopped = not await say(token, self._trailing(speech, text))
