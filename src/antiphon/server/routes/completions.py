"""POST /v1/completions."""

import codecs
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from itertools import accumulate

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.events import Echo, Event, Finished, Logprob, TextDelta
from antiphon.protocol.requests import CompletionRequest
from antiphon.protocol.sampling import MAX_CHOICES
from antiphon.server.exchange import Current
from antiphon.server.openapi import EVENTS, gives, takes
from antiphon.server.replies.choices import REPLY_KEYS, Choice, Envelope, logprob_number, token_name
from antiphon.server.replies.merging import merge
from antiphon.server.schemas.fields import GenerationFields, Items, Json
from antiphon.server.schemas.structured_output import FormatFields
from antiphon.server.service import Service

router = APIRouter()


class _CompletionBody(GenerationFields, FormatFields):
    unsupported = {  # noqa: RUF012
        **GenerationFields.unsupported,
        "modalities": (["text"],),
        **dict.fromkeys(
            ("suffix", "max_completion_tokens", "top_logprobs", "audio", "voice", "thinking_token_budget"), ()
        ),
    }

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    def typed(self, service: Service) -> list[CompletionRequest]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[str | list[int]] = self.prompt if is_batch else [self.prompt]  # type: ignore[assignment,list-item]
        max_tokens = max(16, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens
        sampling, *later_stages = self.stages(service.info, max_tokens=max_tokens, logprobs=self.logprobs)
        if sampling.max_tokens == 0 and not self.echo:
            raise InvalidRequest("`max_tokens` must be at least 1, unless `echo` is true.", "max_tokens")
        if len(prompts) * sampling.n > MAX_CHOICES:
            raise LimitExceeded(f"Prompts times `n` is over the limit of {MAX_CHOICES} choices.", "prompt")
        for prompt in prompts:
            service.check_prompt_size(
                "prompt", **{"chars" if isinstance(prompt, str) else "tokens": len(prompt)}
            )
        grammar = self.grammar()
        return [
            CompletionRequest(
                prompt=prompt if isinstance(prompt, str) else tuple(prompt),
                sampling=sampling,
                later_stages=tuple(later_stages),
                cache_salt=self.cache_salt,
                add_special_tokens=self.add_special_tokens,
                echo=self.echo,
                grammar=grammar,
            )
            for prompt in prompts
        ]


def _logprobs(logprobs: Sequence[Logprob], offset: int, as_ids: bool) -> Json:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A character may span several tokens.
    lengths = (len(decoder.decode(each.piece)) for each in logprobs)
    return {
        "tokens": [token_name(each, as_ids) for each in logprobs],
        "token_logprobs": [logprob_number(each) for each in logprobs],
        "top_logprobs": [
            None
            if each.logprob is None
            else {token_name(other, as_ids): logprob_number(other) for other in (*each.alternatives, each)}
            for each in logprobs
        ],
        "text_offset": list(accumulate(lengths, initial=offset))[:-1],
    }


@router.post("/v1/completions", summary="Continue a raw prompt", responses=gives(REPLY_KEYS, EVENTS))
@takes(_CompletionBody)
async def completions(exchange: Current) -> Response:
    service, body = exchange.service, await exchange.read_json(_CompletionBody)
    service.check_model(body.model)
    requests = body.typed(service)
    runs = [await exchange.start(request) for request in requests]
    prompts, n = [started.prompt_token_ids for started, _ in runs], requests[0].sampling.n
    envelope = Envelope("cmpl", service.names[0], body, prompts)
    events = await exchange.cleanup.enter_async_context(aclosing(merge([events for _, events in runs])))
    offsets = [0] * (len(runs) * n)
    unsent_prompts = {index: prompts[index // n] for index in range(len(offsets))}

    async def addressed() -> AsyncIterator[tuple[int, Event]]:
        async for prompt, event in events:
            assert isinstance(event, Echo | TextDelta | Finished)
            envelope.count(event)
            for choice in range(n) if isinstance(event, Echo) else [event.choice]:
                yield prompt * n + choice, event

    def render(index: int, choice: Choice) -> Json:
        fields: Json = {"index": index, "text": choice.text, "logprobs": None, "finish_reason": choice.reason}
        if body.logprobs is not None:
            fields["logprobs"] = _logprobs(choice.logprobs, offsets[index], body.return_tokens_as_token_ids)
        offsets[index] += len(choice.text)
        if body.return_token_ids:
            fields["token_ids"] = choice.token_ids
            if index in unsent_prompts:
                fields["prompt_token_ids"] = unsent_prompts.pop(index)
        return fields

    async def parts() -> AsyncIterator[tuple[Json, Json]]:
        async for index, event in addressed():
            piece = Choice()
            piece.add(event)
            yield render(index, piece), {}

    if body.stream:
        return exchange.event_stream(envelope.chunks("text_completion", parts(), {}))
    choices = [Choice() for _ in offsets]
    async for index, event in addressed():
        choices[index].add(event)
    return JSONResponse(envelope.whole("text_completion", [render(*pair) for pair in enumerate(choices)]))
