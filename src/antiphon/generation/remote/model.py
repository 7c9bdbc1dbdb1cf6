"""The other server as a Generate, and what is asked of it at the start."""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Sink
from antiphon.generation.chat_format import template_arguments
from antiphon.generation.language_model import answerable
from antiphon.generation.parsers.markup import REASONING, ReasoningMarkers, Start, Turn
from antiphon.generation.parsers.schemas import parameters_of
from antiphon.generation.remote.body import PLAIN_CALLS, Endpoint, body_of, offered
from antiphon.generation.remote.chunks import ChunkReader
from antiphon.generation.remote.upstream import Json, Upstream
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import AntiphonError, InvalidRequest, LoadError
from antiphon.protocol.events import Event, Started
from antiphon.protocol.info import ModelInfo, Sight
from antiphon.protocol.parts import Message, Picture, ToolCall
from antiphon.protocol.requests import ChatRequest, CompletionRequest, Request
from antiphon.protocol.sampling import SamplingParams

logger = logging.getLogger(__name__)

_SIGHT = Sight(2048, 768, 1.0, 8)
_UNSTATED_CONTEXT = 131_072  # It only bounds what is sent. The other server refuses what is too long for it.
_LOADING_SECONDS = 300  # Ollama loads a model when it is first asked.
_BRIEF_TOKENS, _THOUGHT_TOKENS = 16, 1024
_PICTURE_TOKENS = 16  # A server that counts fewer for a picture has dropped it.
_CALL_TOKENS = 64  # Likewise for the call below
_ASKING, _BRIEFLY = Message("user", ("Say OK.",)), Message("system", ("Be brief.",))
_CALLING = Message("assistant", (), calls=(ToolCall("call00001", "add", json.dumps({"terms": [1] * 32})),))


class RemoteLlm:
    def __init__(self, config: EngineConfig, endpoint: Endpoint, context: int) -> None:
        self._upstream = Upstream(str(config.text_model_url), config.text_model_timeout)
        self._endpoint, self._default_max_tokens = endpoint, config.default_max_tokens
        self._markers = None
        if config.reasoning_parser != "none":
            self._markers = REASONING.get(config.reasoning_parser, ReasoningMarkers())
        sight = _SIGHT if endpoint.sees else None
        self.info = ModelInfo(
            endpoint.model, context, False, sight, (), reasons=True, calls_functions=True, is_remote=True
        )

    async def warm_up(self, scope: Scope) -> None:
        pass

    async def run(self, scope: Scope, request: Request, out: Sink[Event]) -> None:
        """Each choice is a request of its own, since Ollama takes no `n`."""
        request = answerable(request)
        params = request.sampling.with_defaults({"max_tokens": self._default_max_tokens})
        body = await asyncio.to_thread(body_of, replace(request, sampling=params), self._endpoint)
        path = "/chat/completions" if isinstance(request, ChatRequest) else "/completions"
        is_accepted = asyncio.Event()

        async def generate(choice: int) -> None:
            if choice:
                await is_accepted.wait()
            seed = {} if params.seed is None else {"seed": params.seed + choice}
            reader = ChunkReader(choice, self._turn(request), params.logprobs or 0)
            async with self._upstream.stream(path, body | seed) as chunks:
                async for chunk in chunks:
                    if not is_accepted.is_set():  # Some servers refuse only in the first event.
                        await out.send(Started())
                        is_accepted.set()
                    if delta := reader.read(chunk):
                        await out.send(delta)
            deltas, finished = reader.close()
            for delta in deltas:
                await out.send(delta)
            await out.send(finished)

        async with asyncio.TaskGroup() as choices:
            for choice in range(params.n):
                choices.create_task(generate(choice))

    def _turn(self, request: ChatRequest | CompletionRequest) -> Turn:
        if not isinstance(request, ChatRequest):
            return Turn()
        turn = Turn(self._markers, is_verbatim=bool(request.grammar))
        if not self._endpoint.takes_calls and request.tools:
            functions = {each["function"]["name"]: parameters_of(each) for each in offered(request.tools)}
            turn = replace(turn, calls=PLAIN_CALLS, functions=functions, is_parallel=request.tools.parallel)
        may_think = template_arguments(request).get("enable_thinking") is not False and not request.grammar
        if may_think and self._markers and (self._endpoint.opens_reasoning or self._markers.is_implied):
            turn = replace(turn, start=Start.OPENED)
        return turn.answering(request)


async def _card(upstream: Upstream, name: str | None) -> Json:
    """The model's entry in the server's list."""
    try:
        cards = {str(card["id"]): card for card in (await upstream.get("/models"))["data"] or ()}
    except (KeyError, TypeError):
        raise LoadError(f"{upstream.shown}/models is no list of models in OpenAI's shape.") from None
    except AntiphonError as error:
        if name and "answered 404" in error.message:  # It may serve chat and list nothing.
            return {"id": name}
        raise
    for wanted in (name, f"{name}:latest") if name else [*cards] * (len(cards) == 1):
        if wanted in cards:
            return cards[wanted]
    problem = f"has no model {name}" if name else "needs --text-model"
    listed = ", ".join([*cards][:10]) + ", and more" * (len(cards) > 10)
    raise LoadError(f"The server at {upstream.shown} {problem}: it lists {listed or 'none'}.")


async def _ask(upstream: Upstream, endpoint: Endpoint, most: int, *given: Message) -> tuple[str, bool, int]:
    """The content as it came, whether that may be the beginning of a thought, and the prompt's tokens."""
    request = ChatRequest(messages=given or (_ASKING,), sampling=SamplingParams(max_tokens=most))
    reader, content, has_reasoning = ChunkReader(0, Turn()), "", False
    async with upstream.stream("/chat/completions", body_of(request, endpoint)) as chunks:
        async for chunk in chunks:
            if delta := reader.read(chunk):
                content, has_reasoning = content + delta.text, has_reasoning or bool(delta.reasoning)
    _, finished = reader.close()
    return content, finished.reason == "length" and not has_reasoning, finished.unseen_prompt_tokens


async def _probe(upstream: Upstream, config: EngineConfig) -> tuple[Endpoint, int]:
    card = await _card(upstream, config.text_model)
    endpoint, tags = Endpoint(str(card["id"]), str(card.get("owned_by"))), ReasoningMarkers()
    try:
        content, is_cut, tokens = await _ask(upstream, endpoint, _BRIEF_TOKENS)
    except InvalidRequest as error:
        if "max_completion_tokens" not in error.message:
            raise
        endpoint = replace(endpoint, limit_field="max_completion_tokens")
        content, is_cut, tokens = await _ask(upstream, endpoint, _BRIEF_TOKENS)
    if is_cut and tags.opener not in content and config.reasoning_parser == "auto":
        with suppress(InvalidRequest):  # Its context may be shorter.
            content, *_ = await _ask(upstream, endpoint, _THOUGHT_TOKENS)
    endpoint = replace(endpoint, opens_reasoning=tags.closer in content and tags.opener not in content)
    if config.vision_model in (None, "none"):
        with suppress(AntiphonError):  # Servers refuse a picture with all kinds of status.
            picture, seeing = Picture(np.full((224, 224, 3), 255, np.uint8)), replace(endpoint, sees=True)
            *_, with_picture = await _ask(
                upstream, seeing, _BRIEF_TOKENS, Message("user", (picture, "Say OK."))
            )
            endpoint = seeing if not tokens or with_picture >= tokens + _PICTURE_TOKENS else endpoint
    try:
        await _ask(upstream, endpoint, _BRIEF_TOKENS, _BRIEFLY, Message("assistant", ("Hello.",)), _BRIEFLY)
    except AntiphonError:  # A template's own refusal is a 400 or a 500.
        endpoint = replace(endpoint, takes_any_order=False)
    if endpoint.engine == "llamacpp":  # Others refuse the tools that a template has no place for.
        with_call = 0
        with suppress(AntiphonError):
            *_, with_call = await _ask(upstream, endpoint, _BRIEF_TOKENS, _ASKING, _CALLING)
        endpoint = replace(endpoint, takes_calls=with_call >= tokens + _CALL_TOKENS)
    stated = card.get("max_model_len") or card.get("context_length") or (card.get("meta") or {}).get("n_ctx")
    return endpoint, config.max_model_len or (stated if isinstance(stated, int) else _UNSTATED_CONTEXT)


def connect(config: EngineConfig) -> RemoteLlm:
    """A few short requests show a wrong address, name or key now, and whether the model sees."""
    upstream = Upstream(str(config.text_model_url), max(config.text_model_timeout, _LOADING_SECONDS))

    async def probe() -> tuple[Endpoint, int]:
        async with upstream.client:
            return await _probe(upstream, config)

    logger.info("Asking %s for its text model", upstream.shown)
    try:
        with ThreadPoolExecutor(1) as aside:  # Loading holds this thread's event loop.
            endpoint, context = aside.submit(asyncio.run, probe()).result()
    except LoadError:
        raise
    except AntiphonError as error:
        advice = "" if "/v1" in upstream.shown else " Such an address usually ends in /v1."
        raise LoadError(f"--text-model-url {upstream.shown} does not work. {error.message}{advice}") from None
    logger.info("%s answers in text%s", endpoint.model, ", and sees pictures" * endpoint.sees)
    if not endpoint.takes_calls:
        logger.info("Its chat template has no tool calls, so functions are described in the prompt")
    return RemoteLlm(config, endpoint, context)
