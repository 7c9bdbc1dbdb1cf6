"""What the families with senses and outputs of their own have in common."""

from collections.abc import Mapping
from typing import Any

from antiphon.engine.scope import Scope
from antiphon.executor.host import Model
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Event
from antiphon.protocol.parts import Message, Part
from antiphon.protocol.requests import ChatRequest, CompletionRequest, Request
from antiphon.protocol.sampling import SamplingParams
from antiphon.text.tokenizer import Tokenizer


class Discard:
    async def send(self, item: Event) -> None:
        pass


def answerable(request: Request) -> ChatRequest | CompletionRequest:
    """Refuses what only a model made of parts can do."""
    if not isinstance(request, ChatRequest | CompletionRequest):
        raise InvalidRequest("This model speaks only its own answers: use /v1/chat/completions.", "model")
    if request.language:
        raise InvalidRequest("This model takes no `language`: say it in the prompt.", "language")
    return request


def talker_params(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    plain = SamplingParams()
    for name in ("n", "logit_bias", "ignore_eos", "logprobs", "stops"):
        if getattr(params, name) != getattr(plain, name):
            raise InvalidRequest(f"The talker does not take `{name}`.", "sampling_params_list")
    return params.with_defaults(defaults)


async def rehearse(
    model: Model, scope: Scope, tokenizer: Tokenizer, parts: tuple[Part, ...], codes: int = 1
) -> None:
    """Answer with two tokens and, if the model has a voice, `codes` steps of speech."""
    [letter] = tokenizer.encode("a")  # Something to say, whatever the weights
    voice = next(iter(model.info.voices), None)
    request = ChatRequest(
        messages=(Message("user", parts),),
        sampling=SamplingParams(max_tokens=2, min_tokens=2, logit_bias={letter: 100}),
        later_stages=(SamplingParams(max_tokens=codes, min_tokens=codes),) if voice else (),
        voice=voice,
        is_streamed=True,
        reasoning_effort="none",
    )
    await model.run(scope, request, Discard())
