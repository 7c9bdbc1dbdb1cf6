"""One request, from a client that may read slowly or hang up."""

import asyncio
import base64
import io
import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np
from PIL import Image
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus

from benchmarks.load.soak.cases import REALTIME, Case, Json

_ROUNDING = 3  # Steps of a 16-bit sample or an 8-bit pixel: float networks round by the batch.
_STATUSES = {"unavailable": 503, "out_of_memory": 503, "too_many_conversations": 503, "overloaded": 429}


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message[:300]}")
        self.status = status

    @classmethod
    def of(cls, error: Json) -> "Refused":
        status = 400 if error.get("type") == "invalid_request_error" else 500
        return cls(_STATUSES.get(error["code"], status), str(error))


@dataclass
class Answer:
    """All that a seed decides: the text of each choice, and the samples or pixels."""

    texts: dict[int, str] = field(default_factory=dict)
    sound: bytes = b""
    pixels: bytes = b""

    def __eq__(self, other: Any) -> bool:
        pairs = (self.sound, other.sound, "<i2"), (self.pixels, other.pixels, "u1")
        return self.texts == other.texts and all(
            len(ours) == len(theirs)
            and np.allclose(np.frombuffer(ours, kind), np.frombuffer(theirs, kind), rtol=0, atol=_ROUNDING)
            for ours, theirs, kind in pairs
        )

    def __str__(self) -> str:
        return f"{str(self.texts)[:200]}, {len(self.sound)} bytes of sound, {len(self.pixels)} of pixels"

    def write(self, index: int, *texts: Any) -> None:
        self.texts[index] = self.texts.get(index, "") + "".join(str(text) for text in texts if text)

    def add(self, reply: Json) -> None:
        """Takes a whole reply or an event, of any route."""
        kind = reply.get("type", "")
        status = (reply.get("response") or {}).get("status_details") or {}
        if error := reply.get("error") or status.get("error") or (kind == "error" and reply):
            raise Refused.of(error)
        for choice in reply.get("choices", ()):
            said = choice.get("message") or choice.get("delta") or choice
            audio = said.get("audio") or {}
            texts = *map(said.get, ("reasoning", "content", "text")), audio.get("transcript")
            self.write(choice["index"], *texts, choice["finish_reason"])
            self.sound += base64.b64decode(audio.get("data", ""))
        if kind.endswith("audio.delta"):
            self.sound += base64.b64decode(reply.get("audio") or reply["delta"])
        elif kind.endswith(".delta") or isinstance(reply.get("text"), str):
            self.write(0, reply.get("delta"), reply.get("text"))
        self.write(
            0, *(part.get("text") for item in reply.get("output", ()) for part in item.get("content", ()))
        )
        for picture in reply.get("data") or ([reply] if "b64_json" in reply else []):
            self.pixels += Image.open(io.BytesIO(base64.b64decode(picture["b64_json"]))).tobytes()


async def open_socket(http: httpx.AsyncClient, path: str) -> ClientConnection:
    try:
        address = f"ws://{http.base_url.netloc.decode()}{path}"
        return await connect(address, max_size=None, proxy=None, open_timeout=None, ping_interval=None)
    except InvalidStatus as error:
        raise Refused(error.response.status_code, str(error)) from error


async def _converse(http: httpx.AsyncClient, case: Case, pause: float, hangs_up: bool) -> Answer:
    answer, session = Answer(), dict(case.body)
    item = {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_text", "text": session.pop("text")}],
    }
    socket = await open_socket(http, REALTIME)
    try:
        for kind, fields in (
            ("session.update", {"session": session}),
            ("conversation.item.create", {"item": item}),
            ("response.create", {}),
        ):
            await socket.send(json.dumps({"type": kind, **fields}))
        await asyncio.sleep(pause)
        while True:
            answer.add(event := json.loads(await socket.recv()))
            if event["type"] == "response.done" or (hangs_up and event["type"].endswith(".delta")):
                return answer
    finally:
        socket.transport.abort()


async def ask(http: httpx.AsyncClient, case: Case, pause: float = 0, hangs_up: bool = False) -> Answer:
    """It reads nothing for `pause` seconds. One that hangs up does so at its first output."""
    if case.path == REALTIME:
        return await _converse(http, case, pause, hangs_up)
    content = json.dumps(case.body).encode() if case.raw is None else case.raw
    options: Json = {"data": case.body, "files": case.files} if case.files else {"content": content}
    answer = Answer()
    async with http.stream("POST", case.path, **options) as reply:
        kind = reply.headers["content-type"]
        if reply.is_error:
            is_complete = reply.status_code not in (429, 503) or "retry-after" in reply.headers
            raise Refused(reply.status_code if is_complete else 500, (await reply.aread()).decode())
        await asyncio.sleep(pause)
        if kind.startswith("text/event-stream"):
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    answer.add(json.loads(line[6:]))
                if hangs_up and (answer.sound if "audio" in case.body else any(answer.texts.values())):
                    break
        elif kind.startswith("application/json"):
            answer.add(json.loads(await reply.aread()))
        else:
            with suppress(httpx.RemoteProtocolError):
                return Answer(sound=await reply.aread())
            raise Refused(503, "The sound stopped short of its end.")
    return answer
