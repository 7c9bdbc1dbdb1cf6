"""What the edge decides: the audio's format, the kind of conversation, and when a socket is idle."""

import asyncio
import base64
from types import SimpleNamespace

import numpy as np
import pytest
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from antiphon.protocol.duplex import Reaction
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.limits import Limits
from antiphon.server.app import build_app
from antiphon.server.realtime.dialects.omni_duplex import DuplexDialect
from antiphon.server.realtime.outbox import AudioChunk, Outbox
from antiphon.server.service import Service
from antiphon.server.sockets import first_of
from tests.realtime.line import encoded

INFO = ModelInfo(name="none", max_model_len=4096, hears=True, sight=None, voices=(), is_duplex=True)
SECOND = {"type": "input_audio_buffer.append", "audio": encoded(bytes(32_000)), "sample_rate_hz": 16_000}


def listener(units, **limits):
    """The application in this process, with a duplex model that listens to every unit and keeps it."""

    async def run(request, next_unit):
        while True:
            units.append(await next_unit())
            yield Reaction("listen", "", np.zeros(0, np.float32), False, 1, (1,))

    config = SimpleNamespace(session_mode="turn")
    worker = SimpleNamespace(info=INFO, placements=[], config=config, run=run)
    return TestClient(build_app(Service(worker, Limits(**limits))))


def until(socket, kind):
    kinds = []
    while kind not in kinds:
        event = socket.receive_json()
        assert event["type"] != "error", event
        kinds.append(event["type"])
    return kinds


def test_floats_reach_the_model_as_they_were_sent():
    units, samples = [], np.linspace(-1e-5, 1e-5, 16_000, dtype="<f4")  # 16 bits would make them silence.
    with listener(units).websocket_connect("/v1/duplex?model=none") as socket:
        socket.send_json(SECOND | {"audio": encoded(samples.tobytes()), "format": "pcm_f32le"})
        until(socket, "response.listen")
        socket.send_json({"type": "session.close"})
        until(socket, "session.closed")
    assert np.array_equal(units[0].samples, samples)


def test_a_delta_is_described_by_its_own_responses_format():
    chunk = AudioChunk(np.zeros(4000, np.float32), 8000, "audio/pcmu")
    [event] = DuplexDialect(INFO).outward({"type": "response.output_audio.delta", "delta": chunk})
    assert (event["format"], event["sample_rate_hz"]) == ("g711_ulaw", 8000)
    assert (len(base64.b64decode(event["delta"])), event["metadata"]["audio_duration_ms"]) == (4000, 500)


def test_audio_that_waits_counts_towards_the_outboxs_size():
    outbox = Outbox()
    outbox.emit(
        "response.output_audio.delta", delta=AudioChunk(np.zeros(6000, np.float32), 24_000, "audio/pcm")
    )
    assert outbox.size > 24_000


def test_an_openai_client_moves_between_turns_and_duplex_and_gets_none_of_vllm_omnis_events():
    def update(**session):
        socket.send_json({"type": "session.update", "session": session})
        return until(socket, "session.updated")

    units = []
    with listener(units).websocket_connect("/v1/realtime") as socket:
        update(auto_response=False, turn_detection=None)
        socket.send_json(SECOND)
        update(auto_response=True)
        assert not units
        socket.send_json(SECOND)
        socket.send_json(SECOND)
        seen = update()
        while len(units) < 2:
            seen += update()
        assert set(seen + update()) == {"session.updated"}


def test_an_idle_speech_socket_is_told_so_and_closed():
    with listener([], max_idle_seconds=0.01).websocket_connect("/v1/audio/speech/stream") as socket:
        assert "--max-idle-seconds" in socket.receive_json()["message"]
        with pytest.raises(WebSocketDisconnect):
            socket.receive_json()


def test_the_first_work_to_end_decides_and_the_rest_are_cancelled():
    async def end(outcome):
        return outcome

    async def race():
        never = asyncio.Future()

        async def wait():
            await never

        return await first_of(wait(), end("first"), end("second")), never.cancelled()

    assert asyncio.run(race()) == ("first", True)
