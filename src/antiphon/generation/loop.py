"""Writes text with a decoder: the loop that every language model shares."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from antiphon.engine.draws import Sampled, Scores, TokenDraw
from antiphon.engine.kv import Context
from antiphon.engine.sampler import Logits, Sampler
from antiphon.engine.span import Span
from antiphon.generation.parsers.markup import Turn
from antiphon.generation.parsers.output_parser import OutputParser
from antiphon.generation.speculation import Lookup
from antiphon.generation.structured_output.constraint import Constraint
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.events import FinishReason, Logprob, TextDelta
from antiphon.protocol.sampling import SamplingParams
from antiphon.text.tokenizer import Tokenizer

_SCORED_ROWS = 64  # Logits are large, so a prompt is scored a little at a time.
_SENDING_TURNS = 2  # Of the event loop, for a batch's deltas to leave the process


@dataclass(frozen=True)
class Prompt:
    spans: Sequence[Span]
    drop_first_space: bool = False  # The template stops short of the space before the answer.
    turn: Turn = field(default_factory=Turn)
    spoken_turn: Turn | None = None  # If what is spoken is read otherwise than what is returned

    @cached_property
    def tokens(self) -> list[int]:
        return [token for span in self.spans for token in span.tokens]


def fit(
    params: SamplingParams, prompt: Sequence[int], context: int, vocabulary: int, most: int | None
) -> SamplingParams:
    """Refuse what the model cannot do, and settle `max_tokens`: by default `most`, or the room left."""
    if not (prompt_tokens := len(prompt)):
        raise InvalidRequest("The prompt is empty.", "prompt")
    asked = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
    if prompt_tokens + asked > context:
        raise LimitExceeded(
            f"The prompt's {prompt_tokens} tokens and {asked} for the answer are over this model's "
            f"maximum context length, a limit of {context} tokens (--max-model-len).",
            code="context_length_exceeded",
        )
    # As in a talker, a stop that cannot be written is never met. Clients fix these ids for one checkpoint.
    params = replace(params, stop_token_ids=[token for token in params.stop_token_ids if token < vocabulary])
    given = {"prompt": prompt, "logit_bias": params.logit_bias, "stop_token_ids": params.stop_token_ids}
    for name, tokens in given.items():
        if not all(0 <= token < vocabulary for token in tokens):
            raise InvalidRequest(f"Token ids in `{name}` must be between 0 and {vocabulary - 1}.", name)
    if params.max_tokens is None:
        return replace(params, max_tokens=min(context - prompt_tokens, max(most or context, asked)))
    return params


def talker_params(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    plain = SamplingParams()
    for name in ("n", "logit_bias", "ignore_eos", "logprobs", "stops"):
        if getattr(params, name) != getattr(plain, name):
            raise InvalidRequest(f"The talker does not take `{name}`.", "sampling_params_list")
    return params.with_defaults(defaults)


def _logprob(tokenizer: Tokenizer, choice: Sampled) -> Logprob:
    others = (Logprob(token, tokenizer.piece(token), logprob) for token, logprob in choice.alternatives)
    return Logprob(choice.token, tokenizer.piece(choice.token), choice.logprob, tuple(others))


async def score(
    kv: Context, tokenizer: Tokenizer, tokens: Sequence[int], alternatives: int
) -> tuple[list[Logprob], Scores]:
    """Feed a prompt. Return each token's logprob, and the logits that follow the last."""
    logprobs = [Logprob(tokens[0], tokenizer.piece(tokens[0]), None)]
    for start in range(0, len(tokens), _SCORED_ROWS):
        chunk = tokens[start : start + _SCORED_ROWS]
        output = await kv.feed(Span(chunk), outputs=len(chunk))
        draws = [
            TokenDraw(None, output.scores(row), None, alternatives, token)
            for row, token in enumerate(tokens[start + 1 : start + 1 + _SCORED_ROWS])
        ]
        logprobs += [_logprob(tokenizer, await draw.choice()) for draw in draws]
    return logprobs, output.kept_scores()


async def next_scores(kv: Context, *spans: Span) -> Scores:
    return (await kv.feed(*spans)).kept_scores()


async def next_logits(kv: Context, *spans: Span) -> Logits:
    return (await kv.feed(*spans)).logits[0].cpu().numpy()


class Generation:
    """One choice, continuing a `kv` that holds the prompt. `reason` is final once the deltas end."""

    def __init__(
        self,
        kv: Context,
        tokenizer: Tokenizer,
        prompt: Prompt,
        params: SamplingParams,
        eos: Collection[int],
        choice: int,
        constraint: Constraint | None = None,
        lookup: Lookup | None = None,
    ) -> None:
        self.reason: FinishReason = "length"
        self.parser = OutputParser(tokenizer, prompt.turn, params, prompt.drop_first_space)
        self._spoken = prompt.spoken_turn and OutputParser(
            tokenizer, prompt.spoken_turn, params, prompt.drop_first_space
        )
        self._kv = kv
        self._tokenizer = tokenizer
        self._params = params
        self._choice = choice
        self._constraint = constraint
        self._lookup = lookup
        self._possible_ends = list({*params.stop_token_ids, *eos})
        self._end_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else eos)}
        self._sampler = Sampler(params, prompt.tokens, self._end_tokens, choice)

    async def deltas(self, scores: Scores) -> AsyncIterator[TextDelta]:
        params, constraint = self._params, self._constraint
        assert params.max_tokens is not None
        (draw, must_end), runs_behind = await self._draw(scores, 1), False
        for count in range(1, params.max_tokens + 1):
            may_stop = count > params.min_tokens
            choice = await draw.choice()
            token, is_end = choice.token, must_end or choice.token in self._end_tokens
            if constraint and not is_end:
                constraint.advance(token)
            has_ended = is_end or bool(constraint and constraint.is_finished)
            is_last = has_ended or count == params.max_tokens
            # A GPU is given the next step first, and runs it while this token is read and sent.
            if is_ahead := runs_behind and not is_last:
                draw, must_end, runs_behind = await self._step(token, count + 1)
            written = (
                None
                if is_end and not params.include_stop_str_in_output
                else _logprob(self._tokenizer, choice)
            )
            read = heard = self.parser.push(written, may_stop, is_last, has_ended)
            is_last |= self.parser.has_stopped
            if self._spoken:
                heard = self._spoken.push(written, may_stop, is_last, has_ended)
            if has_ended or self.parser.has_stopped:
                markup = self.parser.markup
                self.reason = "tool_calls" if 0 < markup.calls == markup.complete_calls else "stop"
            if is_last:
                self._kv.close()
            logprobs = () if params.logprobs is None else read.logprobs
            spoken = None if heard.spoken == read.text else heard.spoken
            yield TextDelta(
                self._choice, token, read.text, logprobs, heard.spoken_ids, read.reasoning, read.calls, spoken
            )
            if is_last:
                return
            if self._lookup:
                logits = await self._lookup.logits_after(token, params.max_tokens - count - 1)
                draw, must_end = await self._draw(logits, count + 1)
            elif is_ahead:
                for _ in range(_SENDING_TURNS):
                    await asyncio.sleep(0)
            else:
                draw, must_end, runs_behind = await self._step(token, count + 1)

    async def _step(self, token: int, count: int) -> tuple[TokenDraw, bool, bool]:
        """As `_draw`, and whether the step is pending. A slow reader then holds no logits."""
        output = await self._kv.feed(Span([token]))
        return *await self._draw(output.scores(), count), output.is_pending

    async def _draw(self, scores: Scores, count: int) -> tuple[TokenDraw, bool]:
        """Of the token with this number, and whether a grammar ends the answer with it."""
        params, mask = self._params, None
        if constraint := self._constraint:
            await constraint.prepare()
            mask = constraint.allowed(scores, count > params.min_tokens and not params.ignore_eos)
        if mask is not None and np.count_nonzero(mask) == np.count_nonzero(mask[self._possible_ends]):
            # `min_tokens` and `ignore_eos` give way to a grammar.
            return TokenDraw(None, scores, None, params.logprobs, int(mask.argmax())), True
        return TokenDraw(self._sampler, scores, mask, params.logprobs), False
