"""Random sequences of events on the sockets. Whatever comes, the server must go on answering."""

import asyncio
import base64
import json
import random
from contextlib import suppress
from pathlib import Path

import httpx
from websockets.exceptions import ConnectionClosed

from benchmarks.load.soak.asking import Refused, open_socket
from benchmarks.load.soak.cases import REALTIME, SENTENCES, Json, data_url, recording, with_junk

SPEECH = "/v1/audio/speech/stream"
_PATHS = (*[REALTIME] * 3, f"{REALTIME}?duplex=1", f"{REALTIME}?intent=transcription", SPEECH)
_LAST = "the-last-event"
_FAULTS = ("server_error", "unavailable", "out_of_memory")


def _conversation_event(chance: random.Random, media: Path, ids: list[str]) -> Json:
    pick = chance.choice
    sound = pick([recording(media, 0.1), recording(media, 1.5), bytes(32_000), b"\1", b""])
    audio, picture = base64.b64encode(sound).decode(), data_url((media / "rocket.jpg").read_bytes())
    detection = pick([None, {"type": "server_vad", "silence_duration_ms": 100}, {"type": "semantic_vad"}])
    settings = pick(
        [
            {"output_modalities": [pick(["text", "audio"])], "instructions": pick(SENTENCES)},
            {"audio": {"input": {"turn_detection": detection, "transcription": pick([None, {}])}}},
            {"audio": {pick(["input", "output"]): {"format": {"type": pick(["audio/pcm", "audio/pcmu"])}}}},
            {"tools": [{"type": "function", "name": "f"}], "tool_choice": pick(["auto", "required"])},
            {"type": pick(["realtime", "transcription"]), "auto_response": pick([True, False])},
        ]
    )
    part = pick(
        [
            *[{"type": "input_text", "text": pick(SENTENCES)}] * 3,
            {"type": "input_audio", "audio": audio},
            {"type": "input_image", "image_url": picture},
        ]
    )
    item = pick(
        [
            *[{"type": "message", "role": pick(["user", "user", "system", "assistant"]), "content": [part]}]
            * 3,
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ]
    )
    apart = {"conversation": "none", "input": [item, {"type": "item_reference", "id": pick(ids)}]}
    kind, fields = pick(
        [
            *[("session.update", {"session": settings})] * 2,
            *[("input_audio_buffer.append", {"audio": audio})] * 4,
            *[("conversation.item.create", {"item": item, "previous_item_id": pick([None, None, *ids])})] * 2,
            *[("response.create", {"response": pick([{}, {}, settings, apart])})] * 3,
            ("input_audio_buffer.commit", pick([{}, {"final": True}, {"response_create": True}])),
            ("conversation.item.truncate", {"item_id": pick(ids), "audio_end_ms": pick([0, 50])}),
            (pick(["conversation.item.delete", "conversation.item.retrieve"]), {"item_id": pick(ids)}),
            ("response.cancel", {"response_id": pick([None, None, *ids])}),
            (pick(["input_audio_buffer.clear", "output_audio_buffer.clear", "barge_in"]), {}),
            (pick(["playback.ack", "session.event_ack"]), {"played_ms": 40, "server_event_seq": 2}),
        ]
    )
    return {"type": kind, **fields}


def _speech_event(chance: random.Random) -> Json:
    config = {"response_format": chance.choice(["pcm", "wav", "mp3"]), "stream_audio": chance.random() < 0.5}
    text = {"type": "input.text", "text": chance.choice(["Hi. ", "Well,", " ", "**"])}
    return chance.choice([{"type": "session.config", **config}, text, text, {"type": "input.done"}])


async def babble(http: httpx.AsyncClient, chance: random.Random, media: Path, count: int = 16) -> None:
    """Returns once the last event has had its answer, or the server has closed the socket in good order."""
    path, ids = chance.choice(_PATHS), ["root"]
    socket = await open_socket(http, path)

    async def talk() -> None:
        brief = {"max_output_tokens": 3}
        opening = chance.choice([*[{"session": brief}] * 5, {"model": "gpt-realtime", **brief}])
        await socket.send(
            json.dumps({"type": "session.config" if path == SPEECH else "session.update", **opening})
        )
        for _ in range(count):
            event = _speech_event(chance) if path == SPEECH else _conversation_event(chance, media, ids[-4:])
            message = json.dumps(with_junk(event, chance) if chance.random() < 0.25 else event)
            await socket.send(chance.choice([*[message] * 20, message.encode(), message[:9], "[]", b"\xff"]))
            await asyncio.sleep(chance.choice([0, 0, 0.01, 0.1]))
        await socket.send(json.dumps({"type": "session.close" if path == SPEECH else _LAST}))

    talking = asyncio.create_task(talk())
    try:
        while _LAST not in (text := str(message := await socket.recv())):
            event = json.loads(message) if isinstance(message, str) else {}
            if fault := next((code for code in _FAULTS if f'"code":"{code}"' in text.replace(" ", "")), None):
                raise Refused.of({"code": fault, "path": path, "event": text})
            ids += [event[name]["id"] for name in ("item", "response") if "id" in event.get(name, ())]
    except ConnectionClosed as closed:
        if not closed.rcvd or closed.rcvd.code == 1011:
            raise
    finally:
        talking.cancel()
        await asyncio.gather(talking, return_exceptions=True)
        with suppress(ConnectionClosed):  # A duplex conversation would wait for its client to come back.
            await socket.send(json.dumps({"type": "session.close"}))
        if "duplex" in path:
            await socket.close()
        socket.transport.abort()
