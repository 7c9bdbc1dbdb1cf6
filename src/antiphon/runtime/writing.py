"""Writes text with a decoder: the loop that every language model shares."""

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from antiphon.engine.kv import Context
from antiphon.engine.sampler import Logits, Sampler, likeliest, log_softmax
from antiphon.engine.span import Span
from antiphon.text.detokenizer import Detokenizer
from antiphon.text.tokenizer import Tokenizer
from antiphon.types.errors import InvalidRequest, LimitExceeded
from antiphon.types.events import FinishReason, Logprob, TextDelta
from antiphon.types.sampling import SamplingParams

_SCORED_ROWS = 64  # Logits are large, so a prompt is scored a little at a time.


@dataclass(frozen=True)
class Prompt:
    spans: Sequence[Span]
    drop_first_space: bool = False  # The template stops short of the space before the answer.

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
    given = {"prompt": prompt, "logit_bias": params.logit_bias, "stop_token_ids": params.stop_token_ids}
    for name, tokens in given.items():
        if not all(0 <= token < vocabulary for token in tokens):
            raise InvalidRequest(f"Token ids in `{name}` must be between 0 and {vocabulary - 1}.", name)
    if params.max_tokens is None:
        return replace(params, max_tokens=min(context - prompt_tokens, max(most or context, asked)))
    return params


def _logprob(tokenizer: Tokenizer, logits: Logits, token: int, alternatives: int) -> Logprob:
    logprobs = log_softmax(logits)
    others = (
        Logprob(other, tokenizer.piece(other), float(logprobs[other]))
        for other in likeliest(logits, alternatives)
    )
    return Logprob(token, tokenizer.piece(token), float(logprobs[token]), tuple(others))


async def score(
    kv: Context, tokenizer: Tokenizer, tokens: Sequence[int], alternatives: int
) -> tuple[list[Logprob], Logits]:
    """Feed a prompt. Return each token's logprob, and the logits that follow the last."""
    logprobs = [Logprob(tokens[0], tokenizer.piece(tokens[0]), None)]
    for start in range(0, len(tokens), _SCORED_ROWS):
        chunk = tokens[start : start + _SCORED_ROWS]
        rows = (await kv.feed(Span(chunk), outputs=len(chunk))).logits.cpu().numpy()
        following = tokens[start + 1 : start + 1 + _SCORED_ROWS]
        logprobs += [_logprob(tokenizer, *pair, alternatives) for pair in zip(rows, following, strict=False)]
    return logprobs, rows[-1]


async def next_logits(kv: Context, *spans: Span) -> Logits:
    return (await kv.feed(*spans)).logits[0].cpu().numpy()


class Writer:
    """One choice, continuing a `kv` that holds the prompt. `reason` is final once the deltas end."""

    def __init__(
        self,
        kv: Context,
        tokenizer: Tokenizer,
        prompt: Prompt,
        params: SamplingParams,
        eos: Collection[int],
        choice: int,
    ) -> None:
        self.reason: FinishReason = "length"
        self._kv = kv
        self._tokenizer = tokenizer
        self._params = params
        self._choice = choice
        self._end_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else eos)}
        self._sampler = Sampler(params, prompt.tokens, self._end_tokens, choice)
        self._text = Detokenizer(params.stops, params.include_stop_str_in_output, prompt.drop_first_space)

    async def deltas(self, logits: Logits) -> AsyncIterator[TextDelta]:
        params = self._params
        assert params.max_tokens is not None
        for count in range(1, params.max_tokens + 1):
            token = self._sampler.sample(logits)
            text, logprobs = self._spell(token, logits, may_stop=count > params.min_tokens)
            if token in self._end_tokens or self._text.stopped:
                self.reason = "stop"
            if self.reason == "stop" or count == params.max_tokens:
                self._kv.close()
                rest, last_logprobs = self._text.flush()
                yield self._delta(token, text + rest, logprobs + last_logprobs)
                return
            yield self._delta(token, text, logprobs)
            logits = await next_logits(self._kv, Span([token]))

    def _delta(self, token: int, text: str, released: list[Logprob]) -> TextDelta:
        tokenizer = self._tokenizer
        returned: list[int] = []
        for each in released:  # A stop string may leave only part of a token.
            is_whole = each.piece == tokenizer.piece(each.token_id)
            returned += (
                [each.token_id]
                if is_whole
                else tokenizer.encode_plain(each.piece.decode(errors="ignore").rstrip())
            )
        logprobs = () if self._params.logprobs is None else tuple(released)
        return TextDelta(self._choice, token, text, logprobs, tuple(returned))

    def _spell(self, token: int, logits: Logits, may_stop: bool) -> tuple[str, list[Logprob]]:
        params, tokenizer = self._params, self._tokenizer
        if token in self._end_tokens and not params.include_stop_str_in_output:
            return "", []
        is_hidden = params.skip_special_tokens and token in tokenizer.special_ids
        logprob = (
            Logprob(token, b"", None)
            if params.logprobs is None
            else _logprob(tokenizer, logits, token, params.logprobs)
        )
        return self._text.push(b"" if is_hidden else tokenizer.piece(token), logprob, may_stop)
