"""From a request to its finished choices. How an answer is spoken is left to the model."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

from antiphon.engine.draws import Scores
from antiphon.engine.kv import Context
from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink
from antiphon.generation.language_model import LanguageModel
from antiphon.generation.loop import Generation, Prompt, fit, next_scores, score
from antiphon.protocol.events import Echo, Event, Finished, Logprob, Started, TextDelta
from antiphon.protocol.requests import ChatRequest, CompletionRequest

# Reads one choice's text to its end, and sends its audio. True if the speech was stopped short.
Narrator = Callable[[int, AsyncIterator[TextDelta]], Awaitable[bool]]


async def _read_prompt(
    kv: Context,
    model: LanguageModel,
    prompt: Prompt,
    request: ChatRequest | CompletionRequest,
    out: Sink[Event],
) -> Scores:
    if not (isinstance(request, CompletionRequest) and request.echo):
        return await next_scores(kv, *prompt.spans)
    logprobs: list[Logprob] = []
    if request.sampling.logprobs is None:
        logits = await next_scores(kv, *prompt.spans)
    else:
        logprobs, logits = await score(kv, model.tokenizer, prompt.tokens, request.sampling.logprobs)
    spelled = b"".join(map(model.tokenizer.piece, prompt.tokens)).decode(errors="replace")
    await out.send(Echo(request.prompt if isinstance(request.prompt, str) else spelled, tuple(logprobs)))
    return logits


async def _stay_silent(choice: int, deltas: AsyncIterator[TextDelta]) -> bool:
    async for _ in deltas:
        pass
    return False


async def answer(
    scope: Scope,
    model: LanguageModel,
    request: ChatRequest | CompletionRequest,
    out: Sink[Event],
    prepare_narrator: Callable[[Context, Prompt], Awaitable[Narrator]] | None,
) -> None:
    """`prepare_narrator` is called once the cache holds the prompt, before any answer."""
    prompt = await asyncio.to_thread(model.render, scope, request)
    params = request.sampling.with_defaults(model.sampling_defaults)
    params = fit(params, prompt.tokens, model.context, model.vocabulary, model.default_max_tokens)
    params, new_constraint = await model.structured_output.prepare(request, prompt, params)
    await out.send(Started(tuple(prompt.tokens)))
    first = model.begin(scope)
    logits = await _read_prompt(first, model, prompt, request, out)
    narrate = await prepare_narrator(first, prompt) if prepare_narrator else _stay_silent

    async def sending(generation: Generation) -> AsyncIterator[TextDelta]:
        async for delta, spoken in generation.deltas(logits):
            await out.send(delta)
            yield delta if spoken == delta.text else replace(delta, text=spoken)

    async def choose(choice: int, kv: Context) -> None:
        generation = Generation(
            kv, model.tokenizer, prompt, params, model.eos, choice, new_constraint(), model.lookup(kv, prompt)
        )
        was_stopped = await narrate(choice, sending(generation))
        reason, thought = "length" if was_stopped else generation.reason, generation.parser.reasoning_tokens
        await out.send(Finished(choice, reason, kv.cached_rows, was_stopped, thought, scope.queued_seconds))

    async with asyncio.TaskGroup() as choices:
        for choice, kv in enumerate([first, *(first.fork() for _ in range(params.n - 1))]):
            choices.create_task(choose(choice, kv))
