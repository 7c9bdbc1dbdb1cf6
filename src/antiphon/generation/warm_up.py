"""Rehearsals before the first request. A GPU compiles a kernel for each size when it first meets it."""

import asyncio
from contextlib import ExitStack, closing

from antiphon.engine.kv import Context
from antiphon.engine.scope import Scope
from antiphon.engine.span import Span
from antiphon.protocol.events import Event
from antiphon.protocol.parts import Message, Part
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.tasks import Generate
from antiphon.text.tokenizer import Tokenizer

_ROWS = [2**power for power in range(13)]
_SEQUENCES = 128


async def rehearse_steps(kv: Context, room: int) -> None:
    """Chunks of up to `room` rows after what `kv` holds, and then a crowded step of decoding."""
    for token, rows in enumerate(rows for rows in _ROWS if rows < 2 * room):
        with closing(kv.fork()) as fork:
            # Each has its own token, or the prefix cache would answer.
            await fork.feed(Span([token] * min(rows, room)))
    with ExitStack() as stack:
        forks = [stack.enter_context(closing(kv.fork())) for _ in range(_SEQUENCES)]
        await asyncio.gather(*(fork.feed(Span([token])) for token, fork in enumerate(forks)))


class Discard:
    async def send(self, item: Event) -> None:
        pass


async def rehearse(
    model: Generate, scope: Scope, tokenizer: Tokenizer, parts: tuple[Part, ...], codes: int = 1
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
