"""POST /v1/images/generations and /v1/images/edits."""

import asyncio
import io
import time
import zipfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from antiphon.protocol.events import Drawn, Event, Finished, Progress, Started, TextDelta
from antiphon.server.exchange import Current, Exchange
from antiphon.server.openapi import EVENTS, FORM, JSON, gives, takes
from antiphon.server.replies.choices import Plan
from antiphon.server.replies.speech import to_base64
from antiphon.server.schemas.fields import Json
from antiphon.server.schemas.forms import is_form
from antiphon.server.schemas.images import ImageBody

router = APIRouter()
_PICTURES = gives("created data", EVENTS, "image/*", "application/zip")


@dataclass
class _PictureChoice:
    """One choice, as it stands."""

    plan: Plan = field(default_factory=Plan)
    file: bytes = b""
    size: str = ""
    previews: int = 0
    text_tokens: int = 0
    image_tokens: int = 0
    cached_tokens: int = 0


class _ImageReply:
    def __init__(self, exchange: Exchange, body: ImageBody, started: Started, count: int) -> None:
        self._service, self._body, self._started = exchange.service, body, started
        self._pictures = [_PictureChoice() for _ in range(count)]
        self._created = int(time.time())

    async def follow(self, events: AsyncIterator[Event]) -> AsyncIterator[Json]:
        """Gathers the pictures, and tells what happens in OpenAI's events, less the start of their type."""
        async for event in events:
            assert isinstance(event, TextDelta | Progress | Drawn | Finished)
            picture, head = self._pictures[event.choice], {"index": event.choice}
            if isinstance(event, TextDelta):
                picture.text_tokens += 1
                if delta := picture.plan.add(event):
                    yield head | {"type": "plan.delta", "delta": delta}
            elif isinstance(event, Progress):
                if self._body.stream_progress:
                    yield head | {"type": "progress", "step": event.done, "steps": event.steps}
            elif isinstance(event, Drawn):
                height, width = event.pixels.shape[:2]
                picture.file = await asyncio.to_thread(self._body.encode, event.pixels)
                picture.size = f"{width}x{height}"
                picture.image_tokens = width * height // self._service.info.drawing_stride**2
                if event.is_preview:
                    kind = {"type": "partial_image", "partial_image_index": picture.previews}
                    picture.previews += 1
                    yield head | kind | self._shown(picture)
            else:
                picture.cached_tokens = event.cached_tokens
                if self._body.stream:
                    kind = {"type": "completed", "usage": self._usage([picture])}
                    yield head | kind | self._shown(picture) | self._planned(picture)

    def _facts(self, picture: _PictureChoice) -> Json:
        return {"size": picture.size, "output_format": self._body.output_format, "background": "opaque"}

    def _shown(self, picture: _PictureChoice) -> Json:
        shown = {"b64_json": to_base64(picture.file), "created_at": self._created, "quality": "auto"}
        return shown | self._facts(picture)

    def _planned(self, picture: _PictureChoice) -> Json:
        return {"revised_prompt": picture.plan.text} if picture.plan.text else {}

    def _usage(self, pictures: Sequence[_PictureChoice]) -> Json:
        read, seen = len(self._started.prompt_token_ids), self._started.picture_tokens
        made = {
            kind: sum(getattr(each, kind) for each in pictures) for kind in ("image_tokens", "text_tokens")
        }
        return {
            "input_tokens": read,
            "input_tokens_details": {
                "image_tokens": seen,
                "text_tokens": read - seen,
                "cached_tokens": pictures[0].cached_tokens,
            },
            "output_tokens": sum(made.values()),
            "output_tokens_details": made,
            "total_tokens": read + sum(made.values()),
        }

    def _entry(self, picture: _PictureChoice) -> Json:
        data = to_base64(picture.file)
        if self._body.response_format == "url":  # The server stores nothing that a link could point to.
            return {"url": f"data:image/{self._body.output_format};base64,{data}"} | self._planned(picture)
        return {"b64_json": data} | self._planned(picture)

    def _gathered(self) -> Json:
        head = {"created": self._created, "model": self._service.names[0]}
        return head | {"data": list(map(self._entry, self._pictures))} | self._facts(self._pictures[0])

    def whole(self) -> Response:
        if self._body.response_format == "file":
            return _download([each.file for each in self._pictures], self._body.output_format)
        plan = {"cot_output": text} if (text := self._pictures[0].plan.text) else {}
        return JSONResponse(self._gathered() | plan | {"usage": self._usage(self._pictures)})

    async def omni_chunks(self, events: AsyncIterator[Event]) -> AsyncIterator[Json]:
        head = {"object": "image.edit.chunk", "created": self._created, "model": self._service.names[0]}
        async for told in self.follow(events):
            if told["type"] == "plan.delta":
                yield head | told | {"type": "ar_delta"}
        yield head | {"type": "image"} | await asyncio.to_thread(self._gathered)


def _download(files: Sequence[bytes], format: str) -> Response:
    name, kind, content = f"image.{format}", f"image/{format}", files[0]
    if len(files) > 1:
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for index, file in enumerate(files):
                archive.writestr(f"image_{index}.{format}", file)
        name, kind, content = "images.zip", "application/zip", packed.getvalue()
    return Response(
        content, headers={"Content-Disposition": f'attachment; filename="{name}"'}, media_type=kind
    )


async def _draw(exchange: Exchange, is_edit: bool) -> Response:
    read = exchange.read_form if await is_form(exchange.http) else exchange.read_json
    service, body = exchange.service, await read(ImageBody)
    service.check_model(body.model)
    request = await body.typed(service, body.sources(is_edit))
    with body.naming_size():
        started, events = await exchange.start(request)
    reply = _ImageReply(exchange, body, started, request.sampling.n)
    if not body.stream:
        async for _ in reply.follow(events):
            pass
        return await asyncio.to_thread(reply.whole)
    asks_for_events = body.partial_images is not None or body.stream_progress
    if is_edit and service.conventions.image_edit_chunks and not asks_for_events:
        return exchange.event_stream(reply.omni_chunks(events))
    family = "image_edit" if is_edit else "image_generation"
    told = (each | {"type": f"{family}.{each['type']}"} async for each in reply.follow(events))
    return exchange.event_stream(told, ends_with_done=False, named=True)


@router.post("/v1/images/generations", summary="Draw", responses=_PICTURES)
@takes(ImageBody)
async def generations(exchange: Current) -> Response:
    return await _draw(exchange, is_edit=False)


@router.post("/v1/images/edits", summary="Edit pictures", responses=_PICTURES)
@takes(ImageBody, JSON, FORM)
async def edits(exchange: Current) -> Response:
    return await _draw(exchange, is_edit=True)
