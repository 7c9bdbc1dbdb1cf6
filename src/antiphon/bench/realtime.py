"""One turn of a Realtime conversation, on a socket of its own, timed from the end of the question."""

import asyncio
import base64
import json
import time
from typing import Any

import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException
from websockets.typing import Subprotocol

from antiphon.bench.questions import Question
from antiphon.bench.workloads import Target, TimedReply
from antiphon.media.convert import Converter
from antiphon.media.encode import to_pcm16
from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.parts import INPUT_RATE, OUTPUT_RATE, Samples

_PACKET = OUTPUT_RATE // 10
_TEXT_EVENTS = ("response.output_audio_transcript.delta", "response.output_text.delta")


async def _send(socket: ClientConnection, kind: str, **fields: Any) -> None:
    await socket.send(json.dumps({"type": kind, **fields}))


async def _speak(socket: ClientConnection, sound: Samples) -> None:
    """At its natural pace, as from a microphone."""
    converter = Converter()
    pcm = to_pcm16(np.concatenate([converter.write(sound, INPUT_RATE), converter.close()]))
    due = time.monotonic()
    for start in range(0, len(pcm), _PACKET):
        packet = pcm[start : start + _PACKET]
        due += len(packet) / OUTPUT_RATE
        await asyncio.sleep(due - time.monotonic())
        await _send(socket, "input_audio_buffer.append", audio=base64.b64encode(packet.tobytes()).decode())
    await _send(socket, "input_audio_buffer.commit")


async def _read_until(socket: ClientConnection, last: str, reply: TimedReply) -> dict[str, Any]:
    while True:
        event, arrival = json.loads(await socket.recv()), time.monotonic()
        if event["type"] == last:
            return event
        if event["type"] == "error":
            raise AntiphonError(f"the server reported {event['error']}")
        if event["type"] == "response.output_audio.delta":
            reply.add_sound(base64.b64decode(event["delta"]), reply.rate, arrival)
        elif event["type"] in _TEXT_EVENTS and event["delta"]:
            reply.text_arrivals.append(arrival)


async def _converse(socket: ClientConnection, target: Target, question: Question, reply: TimedReply) -> None:
    audio: dict[str, Any] = {"input": {"turn_detection": None}}
    audio |= {"output": {"voice": target.voice}} if target.voice else {}
    session = {"type": "realtime", "audio": audio, "max_output_tokens": target.output_tokens}
    await _send(socket, "session.update", session=session | target.extra_body)
    await _read_until(socket, "session.updated", reply)
    if question.sound is None:
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": question.text}]}
        await _send(socket, "conversation.item.create", item=item)
    else:
        await _speak(socket, question.sound)
    reply.sent = time.monotonic()
    await _send(socket, "response.create")
    response = (await _read_until(socket, "response.done", reply))["response"]
    reply.ended = time.monotonic()
    if response["status"] not in ("completed", "incomplete"):
        raise AntiphonError(f"the response ended as {response['status']}: {response.get('status_details')}")
    usage = response.get("usage") or {}
    written = (usage.get("output_token_details") or {}).get("text_tokens") or usage.get("output_tokens")
    reply.input_tokens, reply.output_tokens = int(usage.get("input_tokens") or 0), int(written or 0)


async def realtime(target: Target, question: Question, reply: TimedReply) -> None:
    url = target.client.base_url.join("realtime").copy_set_param("model", target.model)
    key = [(name, value) for name, value in target.client.headers.items() if name == "authorization"]
    try:
        async with connect(
            str(url).replace("http", "ws", 1),
            additional_headers=key,
            subprotocols=[Subprotocol("realtime")],  # Or a deploy file could choose another dialect.
            proxy=None,
            max_size=None,
            open_timeout=None,  # An overloaded server is what is being measured.
            ping_interval=None,
        ) as socket:
            await _converse(socket, target, question, reply)
    except WebSocketException as error:
        raise AntiphonError(f"the socket failed ({error})") from error
