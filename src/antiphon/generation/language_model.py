"""A model that answers in text: its decoder, its tokenizer, and the way from a request to its choices."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from antiphon.engine.draws import Scores
from antiphon.engine.kv import Context, Kv
from antiphon.engine.scope import Scope
from antiphon.engine.span import Span
from antiphon.engine.stream import Sink
from antiphon.generation.chat_format import ChatFormat
from antiphon.generation.loop import Generation, Prompt, fit, next_scores, score
from antiphon.generation.parsers.markup import Start, Turn, start_after
from antiphon.generation.speculation import Lookup, is_worth_guessing
from antiphon.generation.structured_output.prepare import StructuredOutput
from antiphon.generation.warm_up import rehearse_steps
from antiphon.loader.hub import read_json
from antiphon.loader.materials import Materials
from antiphon.loader.ranks import decoder_of
from antiphon.nn.decoder import DecoderWeights
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Echo, Event, Finished, Logprob, Started, TextDelta
from antiphon.protocol.info import ModelInfo, Sight
from antiphon.protocol.parts import Media, Message, Part, Picture
from antiphon.protocol.requests import ChatRequest, CompletionRequest, Request

# Reads one choice's text to its end, and sends its audio. True if the speech was stopped short.
Narrator = Callable[[int, AsyncIterator[TextDelta]], Awaitable[bool]]


def answerable(request: Request) -> ChatRequest | CompletionRequest:
    """Refuses what only a cascade can do."""
    if not isinstance(request, ChatRequest | CompletionRequest):
        raise InvalidRequest("This model speaks only its own answers: use /v1/chat/completions.", "model")
    if request.language:
        raise InvalidRequest("This model takes no `language`: say it in the prompt.", "language")
    return request


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    return {name: generation[name] for name in names if generation.get(name) is not None}


class LanguageModel:
    """Does Generate, from text alone. A family that takes media overrides `content` and `spans`."""

    sight: Sight | None = None
    _guesses = False
    compiles_on_use = False  # Its kernels, as on a GPU
    default_max_tokens: int | None = None  # None means as many as the context has room for.

    def __init__(self, materials: Materials, weights: DecoderWeights) -> None:
        self.scheduler = materials.engine.add_decoder(decoder_of(materials, weights), name="language model")
        self._guesses = is_worth_guessing(weights, materials.checkpoint.backend)
        self.compiles_on_use = materials.checkpoint.backend.runs_behind
        self.set_up_text(materials, len(weights.embeddings))

    def set_up_text(self, materials: Materials, vocabulary: int) -> None:
        """All that needs no decoder. A model that runs elsewhere calls only this, and overrides `begin`."""
        self._name = materials.name
        self.tokenizer, self.context, self.vocabulary = materials.tokenizer, materials.context, vocabulary
        self.chat = ChatFormat(self.tokenizer, materials.config.model_type, materials.flags)
        generation = read_json(materials.folder / "generation_config.json")
        self.sampling_defaults = _sampling_defaults(generation)
        listed = generation.get("eos_token_id", getattr(materials.config, "eos_token_id", None))
        candidates = [self.tokenizer.eos_id, *(listed if isinstance(listed, list) else [listed])]
        self.eos = {token for token in candidates if token is not None and token < self.vocabulary}
        self.default_max_tokens = materials.flags.default_max_tokens or self.default_max_tokens

    @cached_property
    def structured_output(self) -> StructuredOutput:
        return StructuredOutput(self.tokenizer, self.vocabulary, self.eos)

    @cached_property
    def info(self) -> ModelInfo:
        return ModelInfo(self._name, self.context, False, self.sight, (), **self.abilities())

    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        await answer(scope, self, answerable(request), out, None)

    async def warm_up(self, scope: Scope) -> None:
        """A CPU's kernels were all compiled as the model loaded, so there a token is enough."""
        with closing(self.begin(scope)) as kv:
            await kv.feed(*self.render(scope, CompletionRequest(prompt=(0,))).spans)
            if self.compiles_on_use:
                await rehearse_steps(kv, self.context - 1)
        if self.compiles_on_use and self.sight:
            shown = Message("user", (Picture(np.zeros((64, 64, 3), np.uint8)),))
            if len((prompt := self.render(scope, ChatRequest(messages=(shown,)))).tokens) < self.context:
                with closing(self.begin(scope)) as kv:
                    await kv.feed(*prompt.spans)

    def begin(self, scope: Scope) -> Context:
        return Kv(self.scheduler, scope)

    def lookup(self, kv: Context, prompt: Prompt) -> Lookup | None:
        """It guesses only while it is alone, when the extra rows keep nobody waiting."""
        if not (self._guesses and isinstance(kv, Kv)):
            return None
        return Lookup(kv, prompt.tokens, lambda: len(self.scheduler.sequences) == 1)

    def abilities(self) -> dict[str, Any]:
        """Fields for `ModelInfo`."""
        return {"reasons": self.chat.reasons, "calls_functions": self.chat.calls_functions}

    def content(self, parts: Sequence[Part]) -> Any:
        """The content of a message that holds media, as the chat template takes it."""
        raise NotImplementedError

    def join_texts(self, parts: Sequence[str]) -> str:
        return "\n".join(parts)

    def spans(self, scope: Scope, tokens: Sequence[int], media: Sequence[Media]) -> list[Span]:
        return [Span(tokens)]

    def render(self, scope: Scope, request: ChatRequest | CompletionRequest) -> Prompt:
        """Slow for a long prompt, so call it on a thread."""
        if isinstance(request, CompletionRequest):
            text, parts = request.prompt, request.media
            tokens = (
                self.tokenizer.encode(text, request.add_special_tokens) if isinstance(text, str) else text
            )
            prompt = Prompt(self.spans(scope, tokens, self._media(parts)))
            return replace(prompt, spoken_turn=self._raw_turn(tokens)) if request.voice else prompt
        media = self._media([part for message in request.messages for part in message.parts])
        tokens, turn = self.chat.render(request, self._content)
        ends_in_space = bool(tokens) and self.tokenizer.piece(tokens[-1])[-1:].isspace()
        # Where reasoning may come first, a grammar could not tell which space will be dropped.
        keeps_space = ends_in_space or turn.start.is_reasoning or (turn.is_verbatim and turn.reasoning)
        drops_space = request.add_generation_prompt and not keeps_space
        return Prompt(self.spans(scope, tokens, media), drops_space, turn.answering(request))

    def _raw_turn(self, tokens: Sequence[int]) -> Turn:
        """A raw prompt does not show where its last turn begins, so only an opener at its very end counts."""
        known = (token for token in tokens[-8:] if 0 <= token < self.vocabulary)
        tail = b"".join(map(self.tokenizer.piece, known)).decode(errors="ignore")
        is_open = start_after(tail, self.chat.turn.reasoning) is Start.OPENED
        return replace(self.chat.turn, start=Start.OPENED if is_open else Start.UNDECIDED)

    def _content(self, given: Sequence[Part]) -> Any:
        parts: list[Part] = []
        for is_text, group in groupby(given, lambda part: isinstance(part, str)):
            run = list(group)
            parts += [self.join_texts(list(map(str, run)))] if is_text else run
        if all(isinstance(part, str) for part in parts):
            return self.chat.text("".join(map(str, parts)))
        return self.content(parts)

    def _media(self, parts: Sequence[Part]) -> list[Media]:
        media = [part for part in parts if not isinstance(part, str)]
        if media and not self.sight:
            raise InvalidRequest("This model cannot see pictures or video.", "messages")
        return media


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
    params, new_constraint = await model.structured_output.prepare(
        request, prompt.turn, prompt.drop_first_space, params
    )
    await out.send(Started(tuple(prompt.tokens)))
    first = model.begin(scope)
    logits = await _read_prompt(first, model, prompt, request, out)
    narrate = await prepare_narrator(first, prompt) if prepare_narrator else _stay_silent

    async def sending(generation: Generation) -> AsyncIterator[TextDelta]:
        async for delta in generation.deltas(logits):
            await out.send(delta)
            yield delta if delta.spoken is None else replace(delta, text=delta.spoken)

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
