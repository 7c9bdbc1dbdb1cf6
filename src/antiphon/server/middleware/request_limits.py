"""One request's life: admission, a bounded body, and work that stops on a hang-up."""

import asyncio
from contextlib import AsyncExitStack, nullcontext
from functools import partial

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from antiphon.media.yielding import SMALL_BYTES, YIELDING, Yielding
from antiphon.protocol.errors import BodyTooLarge, BodyTooSlow, Overloaded, Unavailable
from antiphon.server.exchange import error_response
from antiphon.server.middleware.uploads import Upload, Uploads
from antiphon.server.service import Service


def _is_newcomer(scope: Scope) -> bool:
    """Whether it would give the model work. Steering or ending a call does not."""
    if scope["type"] == "websocket":
        return not HTTPConnection(scope).query_params.get("call_id")
    if scope["method"] == "POST":
        return not scope["path"].endswith(("/hangup", "/client_secrets"))
    return scope["path"] == "/page/model"  # The page could not read why its socket was refused.


class RequestLimits:
    """Middleware. It reads the body itself, so that whatever it hears afterwards is a hang-up."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        most = service.limits.max_body_bytes
        # Apart, so that a small request never waits for large ones.
        self._small, self._large = Uploads(most, 64 * SMALL_BYTES), Uploads(most, 3 * most)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = int(dict(scope["headers"]).get(b"content-length", 0)) if scope["type"] == "http" else 0
        uploads = self._small if 0 < declared <= SMALL_BYTES else self._large
        with uploads.holding(declared) if scope["type"] == "http" else nullcontext() as upload:
            await self._serve(scope, receive, send, uploads, upload)

    async def _serve(
        self, scope: Scope, receive: Receive, send: Send, uploads: Uploads, upload: Upload | None
    ) -> None:
        admission, is_newcomer = self._service.admission, _is_newcomer(scope)
        replay: asyncio.Queue[Message] = asyncio.Queue()
        yielding, parsed_bytes = Yielding(admission.speech_needs_the_cores), 0
        try:
            if is_newcomer:  # Before an upload, and again after it: a slow one holds no place.
                admission.check_open()
                admission.check_room()
            if upload:
                async for piece in uploads.read(upload, receive, yielding):
                    replay.put_nowait(piece)
                if not upload.is_whole:
                    return None
            elif is_newcomer:
                async with admission.admit():
                    pass  # A conversation holds a place only while it is being answered.
        except (BodyTooLarge, BodyTooSlow, Overloaded, Unavailable) as error:
            return await error_response(error, self._service.conventions)(scope, receive, send)
        if not upload:
            return await self._app(scope, receive, send)

        async def answer() -> None:
            YIELDING.set(yielding)
            scope["on_accepted"] = partial(uploads.release, upload)  # Its work may last an hour.
            async with AsyncExitStack() as scope["cleanup"]:
                app = self._app
                try:
                    if is_newcomer:
                        scope["ticket"] = await scope["cleanup"].enter_async_context(admission.admit())
                except Overloaded as error:
                    app = error_response(error, self._service.conventions)
                await app(scope, next_piece, noting_the_end)
            listening.cancel()  # A response that broke off has had no end.

        async def next_piece() -> Message:
            nonlocal parsed_bytes
            await asyncio.sleep(0)  # Or a large form would be parsed in one go, while others' audio waits.
            message = await replay.get()
            parsed_bytes += len(message.get("body", b""))
            if parsed_bytes > SMALL_BYTES:
                await yielding.wait()
            return message

        async def noting_the_end(message: Message) -> None:
            if message["type"] == "http.response.start" and "ticket" in scope:
                scope["ticket"].is_live = True  # Whatever is made from now on is streamed.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                listening.cancel()  # The end of a response looks like a hang-up too.
            await send(message)
            await asyncio.sleep(0)  # Sending need not pause, and a lost connection shows only in a pause.

        async def listen() -> None:
            await receive()
            answering.cancel()

        async with asyncio.TaskGroup() as both:
            answering, listening = both.create_task(answer()), both.create_task(listen())
