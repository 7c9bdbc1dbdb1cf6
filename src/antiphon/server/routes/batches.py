"""POST /v1/chat/completions/batch and /v1/audio/speech/batch: several requests, and one reply."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import IO, Annotated, Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from antiphon.media.encode import FORMATS
from antiphon.protocol.caller import LANE, Lane
from antiphon.protocol.errors import AntiphonError, InvalidRequest, LimitExceeded
from antiphon.protocol.sampling import MAX_CHOICES
from antiphon.server.exchange import ByteStream, Current, Exchange
from antiphon.server.openapi import gives, takes
from antiphon.server.replies.choices import REPLY_KEYS
from antiphon.server.replies.speech import read_out, to_base64
from antiphon.server.routes.chat import ChatReply
from antiphon.server.routes.speech import SpeechItem, SpeechOptions
from antiphon.server.schemas.chat import ChatBody
from antiphon.server.schemas.fields import Items, Json, read_later
from antiphon.server.schemas.messages import ChatMessage

router = APIRouter()


async def _each(exchange: Exchange, work: Callable[[int], Awaitable[Json]], count: int) -> list[Json]:
    """No more start than the model can batch, since each holds its media. One failure stops them all."""
    slots = asyncio.Semaphore(exchange.service.worker.config.sequences_at_once)

    async def scheduled(index: int) -> Json:
        LANE.set(Lane.BULK)
        async with slots:
            return await work(index)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(scheduled(index)) for index in range(count)]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _total(counts: list[Any]) -> Any:
    if isinstance(counts[0], dict):
        return {name: _total([each[name] for each in counts]) for name in counts[0]}
    return sum(counts)


class _ChatBatch(ChatBody):
    messages: Annotated[list[Any], read_later(list[list[ChatMessage]])]


@router.post(
    "/v1/chat/completions/batch", summary="Answer several conversations", responses=gives(REPLY_KEYS)
)
@takes(_ChatBatch)
async def chat_batch(exchange: Current) -> Response:
    body = await exchange.read_json(_ChatBatch)
    exchange.service.check_model(body.model)
    if not body.messages or not all(isinstance(each, list) for each in body.messages):
        raise InvalidRequest(
            "`messages` must be a list of conversations, each a list of messages.", "messages"
        )
    if len(body.messages) > MAX_CHOICES:
        raise LimitExceeded(f"The limit for a batch is {MAX_CHOICES} conversations.", "messages")
    counts = [body.n, body.num_outputs_per_prompt, *(stage.get("n") for stage in body.sampling_params_list)]
    if body.stream or any(count not in (None, 1) for count in counts):
        raise InvalidRequest(
            "A batch gives one whole answer to each conversation.", "stream" if body.stream else "n"
        )

    async def answer(index: int) -> Json:
        try:
            reply = await ChatReply.start(
                exchange, body.model_copy(update={"messages": body.messages[index]})
            )
            return await reply.whole()
        except InvalidRequest as error:
            error.message = f"Conversation {index}: {error.message}"
            raise

    replies = await _each(exchange, answer, len(body.messages))
    return JSONResponse(
        {name: replies[0][name] for name in ("object", "created", "model")}
        | {
            "id": f"chatcmpl-batch-{uuid.uuid4().hex}",
            "choices": [
                each | {"index": index} for index, reply in enumerate(replies) for each in reply["choices"]
            ],
            "usage": _total([reply["usage"] for reply in replies]),
        }
    )


class _SpeechBatch(SpeechOptions):
    items: Annotated[Items[Json], read_later(list[SpeechItem])] = Field(min_length=1)


@router.post("/v1/audio/speech/batch", summary="Read several texts aloud", responses=gives("id results"))
@takes(_SpeechBatch)
async def speech_batch(exchange: Current) -> Response:
    service, body = exchange.service, await exchange.read_json(_SpeechBatch)
    service.check_model(body.model)
    if len(body.items) > (most := service.worker.config.tts_batch_max_items):
        raise LimitExceeded(f"The limit for a batch is {most} items (--tts-batch-max-items).", "items")
    shared = body.model_dump(exclude={"items"})
    files: dict[int, IO[bytes]] = {}

    async def say(index: int) -> Json:
        own = {name: value for name, value in body.items[index].items() if value is not None}
        try:
            item = SpeechItem.read(
                shared | ({"voice": None} if "speaker" in own else {}) | own, f"items.{index}"
            )
            _, events = await exchange.start(await item.typed(service, item.input))
            files[index] = exchange.cleanup.enter_context(await item.recorded(events))
        except AntiphonError as error:
            return {"index": index, "status": "error", "error": error.message}
        spoken = {"media_type": FORMATS[item.response_format].media_type, "usage": item.usage}
        return {"index": index, "status": "success"} | spoken

    results = await _each(exchange, say, len(body.items))
    counts = {"total": len(results), "succeeded": len(files), "failed": len(results) - len(files)}
    head = {"id": f"speech-batch-{uuid.uuid4().hex}"} | counts
    return ByteStream(_with_sound(head, results, files), media_type="application/json")


async def _with_sound(head: Json, results: list[Json], files: dict[int, IO[bytes]]) -> AsyncIterator[str]:
    """The reply's JSON in pieces, since its files together may be gigabytes."""
    yield json.dumps(head).removesuffix("}") + ', "results": ['
    for index, result in enumerate(results):
        yield ", " * bool(index) + json.dumps(result).removesuffix("}")
        if index in files:
            yield ', "audio_data": "'
            async for piece in read_out(files[index]):
                yield to_base64(piece)
            yield '"'
        yield "}"
    yield "]}"
