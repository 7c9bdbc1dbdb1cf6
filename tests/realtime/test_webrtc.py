"""WebRTC calls and short-lived keys."""

import asyncio
import io
import re
import signal
import socket
import time
import wave
from difflib import SequenceMatcher
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from aioice import stun
from aiortc.sdp import SessionDescription

from antiphon.protocol.info import ModelInfo
from antiphon.protocol.limits import Limits
from antiphon.server.app import build_app
from antiphon.server.service import Service
from antiphon.server.stores import client_secrets
from antiphon.server.webrtc import peer
from antiphon.server.webrtc.playback import Playback
from tests.page.browser import chromium, save_microphone
from tests.realtime.caller import CALLS, call
from tests.realtime.line import GA, RATE, Line, kinds, of, pcm, said, sound, speech
from tests.server.served import checked, refusal, start, wait_until, words

KEYS = "/v1/realtime/client_secrets"
QUESTION = "Why is the sky blue?"
BRIEF = {
    "instructions": "Be brief.",
    "temperature": 0,
    "seed": 0,
    "max_output_tokens": 12,
    "audio": {"input": {"transcription": {"language": "en"}}},
}
LONG = "Tell me a long story about a lighthouse."


@pytest.fixture(autouse=True)
def every_call_ends(request):
    servers = [request.getfixturevalue(name) for name in ("tiny", "cascade") if name in request.fixturenames]
    yield
    wait_until(lambda: not any(served.metrics()["antiphon:conversations"] for served in servers))


def as_wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 48_000, 0, "NONE", ""))
        writer.writeframes(pcm(samples))
    return file.getvalue()


def check_turn(events, heard):
    """The server heard the question, and the caller heard all of the answer."""
    assert words(of(events, "transcription.completed")[-1]["transcript"]) == words(QUESTION)
    answer = words(of(events, "transcript.done")[-1]["transcript"])
    assert len(answer) > 1
    assert SequenceMatcher(None, " ".join(answer), " ".join(heard)).ratio() > 0.85, (answer, heard)


def buffer_events(events):
    return [
        (event["type"].split(".")[1], event["response_id"])
        for event in events
        if "output_audio_buffer" in event["type"]
    ]


async def transcript(caller, item_id):
    caller.send("conversation.item.retrieve", item_id=item_id)
    return (await caller.until("retrieved"))[-1]["item"]["content"][0]["transcript"]


def test_chromium_asks_a_question_and_hears_the_answer(cascade, tmp_path):
    microphone = save_microphone(tmp_path / "question.wav", speech(cascade, QUESTION), RATE)
    with chromium(microphone) as browser:
        page = browser.new_context(permissions=["microphone"]).new_page()
        page.goto(f"{cascade.url}/health")
        result = page.evaluate(Path(__file__).with_name("call.js").read_text(), BRIEF)
    for event in result["events"]:
        GA.validate_python(event, strict=True)
    assert result["events"][0]["session"]["instructions"] == BRIEF["instructions"]
    check_turn(result["events"], cascade.hear(bytes(result["sound"]), "answer.webm", "audio/webm"))


def test_speaking_over_an_answer_cuts_it_and_the_next_plays_whole(cascade):
    question = speech(cascade, QUESTION)

    async def script(caller):
        await caller.dial(cascade, temperature=0, max_output_tokens=50)
        caller.ask(LONG)
        events = await caller.until("output_audio_buffer.started")
        first, began = events[-1]["response_id"], len(caller.frames)
        await caller.record(1)
        caller.send("session.update", session=BRIEF)
        caller.say(question)
        events += await caller.until("conversation.item.truncated")
        cut = events[-1]
        await caller.record(0.3)
        played = len(caller.frames) - began
        assert 900 < cut["audio_end_ms"] <= 20 * played + 200
        assert np.abs(await caller.record(0.3)).max() < 0.01
        written = said(events)

        began = len(caller.frames)
        events += await caller.until("output_audio_buffer.stopped")
        await caller.record(0.3)
        second = events[-1]["response_id"]
        assert buffer_events(events) == [
            ("started", first),
            ("cleared", first),
            ("started", second),
            ("stopped", second),
        ]
        assert not sound(events)
        kept = await transcript(caller, cut["item_id"])
        assert written.startswith(kept)
        assert 0 < len(words(kept)) < len(words(written))
        return events, np.concatenate(caller.frames[began:])

    events, samples = call(script)
    check_turn(events, cascade.hear(as_wav(samples)))


def test_a_turn_outlasts_a_stall_of_the_server_and_ends_when_the_sender_goes_mute(cascade):
    question = speech(cascade, QUESTION)

    async def script(caller):
        await caller.dial(cascade, **BRIEF, turn_detection={"create_response": False})
        caller.say(question)
        await caller.until("speech_started")
        cascade.process.send_signal(signal.SIGSTOP)
        try:
            while caller.microphone.unsaid:
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.2)
            caller.peer.getSenders()[0].replaceTrack(None)
            await asyncio.sleep(1.5)
        finally:
            cascade.process.send_signal(signal.SIGCONT)
        return (await caller.until("transcription.completed"))[-1]["transcript"]

    assert words(call(script)) == words(QUESTION)


def test_the_client_clears_the_buffer(cascade):
    async def script(caller):
        await caller.dial(cascade, temperature=0, max_output_tokens=200)
        caller.ask(LONG)
        await caller.until("output_audio_buffer.started")
        caller.send("output_audio_buffer.clear")
        events = await caller.until("conversation.item.truncated")
        assert of(events, "response.done")[0]["response"]["status"] == "cancelled"
        assert "output_audio_buffer.cleared" in kinds(events)

    call(script)


def test_the_stock_client_makes_a_key_and_a_call_and_steers_and_ends_it(tiny):
    async def script(caller):
        session = {
            "type": "realtime",
            "instructions": "Be brief.",
            "audio": {"input": {"turn_detection": None}},
        }
        key = checked(tiny.client.realtime.client_secrets.create(session=session))
        assert key.session.instructions == "Be brief."
        assert key.expires_at == pytest.approx(time.time() + 600, abs=60)
        calls = tiny.client.with_options(api_key=key.value).realtime.calls
        reply = calls.create(sdp=await caller.offer(), session={"type": "realtime", "max_output_tokens": 3})
        shown = await caller.accept(reply.response)
        assert (shown["instructions"], shown["max_output_tokens"]) == ("Be brief.", 3)
        assert shown["audio"]["input"]["turn_detection"] is None
        with Line(tiny, subprotocols=["realtime", f"openai-insecure-api-key.{key.value}"]) as line:
            assert line.first["session"]["instructions"] == "Be brief."

        with Line(tiny, f"?call_id={caller.id}") as sideband:
            assert sideband.first["session"] == shown
            sideband.add("Hello")
            steered = sideband.respond()
            assert of(await caller.until("response.done"), "response.done") == steered[-1:]
        caller.ask("Again")
        assert (await caller.until("response.done"))[-1]["response"]["usage"]["output_tokens"] == 3
        calls.hangup(caller.id)
        await caller.ended.wait()
        refusal(tiny.http.post(f"{CALLS}/{caller.id}/hangup"), 404)
        with Line(tiny, f"?call_id={caller.id}") as late:
            assert late.first["error"]["code"] == "call_id_not_found"

    call(script)


def test_a_caller_that_receives_no_audio_gets_it_as_events(cascade):
    async def script(caller):
        await caller.dial(cascade, max_output_tokens=3, temperature=0)
        caller.ask(QUESTION)
        assert sound(await caller.until("response.done"))

    call(script, "sendonly")


def test_bad_offers_and_keys_are_refused(tiny):
    offer = call(lambda caller: caller.offer())

    def post(sdp=offer, session="{}", **options):
        return tiny.http.post(CALLS, files={"sdp": (None, sdp), "session": (None, session)}, **options)

    for bad in (
        "",
        "hello",
        b"\xff\xfe",
        offer[: len(offer) // 8],
        offer + "a=x\r\n" * 20_000,
        offer.replace("m=audio", "m=video"),
        offer.replace("a=ice-pwd", "a=x"),
        offer.replace("a=fingerprint", "a=x"),
        offer.replace("opus", "x").replace("PCM", "x").replace("G722", "x"),
    ):
        assert refusal(post(bad))["param"] == "sdp"
    assert refusal(post(session="{"))["param"] == "session"
    assert refusal(post(session='{"temperature": 9}'))["param"] == "session.temperature"
    refusal(post(params={"model": "other"}), 404)
    refusal(post(headers={"Authorization": "Bearer ek_unknown"}), 401)
    refusal(post(headers={"Origin": "http://127.0.0.1:1"}), 403)
    refusal(tiny.http.post(KEYS, headers={"Origin": "http://127.0.0.1:1"}), 403)
    for body, param in (
        ({"expires_after": {"seconds": 9}}, "expires_after.seconds"),
        ({"session": {"temperature": 9}}, "session.temperature"),
        ({"session": {"unknown": "x" * 600_000}}, "session"),
    ):
        assert refusal(tiny.http.post(KEYS, json=body))["param"] == param


@pytest.mark.slow
def test_a_server_that_stops_hangs_up_first(tiny_llama, tmp_path):
    async def script(caller):
        await caller.dial(served)
        served.process.send_signal(signal.SIGINT)
        await asyncio.wait_for(caller.ended.wait(), 20)  # A silent peer is given up only after 24 seconds.

    with start(tmp_path, tiny_llama) as served:
        call(script)
        served.process.wait(60)
        assert served.new_output() == ""


def unloaded(**options):
    """A client of the application alone, so that a test can shorten its times."""
    info = ModelInfo(name="none", max_model_len=4096, hears=False, sight=None, voices=())
    service = Service(SimpleNamespace(info=info, placements=[]), **options)
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(build_app(service)), base_url="http://127.0.0.1"
    ), service


def test_keys_expire_and_are_bounded(monkeypatch):
    clock = SimpleNamespace(time=lambda: 1000)
    for name, value in {"time": clock, "MAX_KEYS": 2, "_keys": {}}.items():
        monkeypatch.setattr(client_secrets, name, value)
    short, long = (client_secrets.create_key(b'{"seed": %d}' % n, n)[0] for n in (10, 20))
    with pytest.raises(client_secrets.TooManyKeys):
        client_secrets.create_key(b"{}", 600)
    clock.time = lambda: 1010
    with pytest.raises(client_secrets.BadKey):
        client_secrets.settings_for(short)
    client_secrets.create_key(b"{}", 600)
    assert client_secrets.settings_for(long) == {"seed": 20}


def test_a_call_that_never_connects_sends_nothing_and_gives_up_its_place(monkeypatch):
    monkeypatch.setattr(peer, "SETUP_SECONDS", 0.5)
    http, service = unloaded(limits=Limits(max_conversations=1))

    async def script(caller):
        offer = await caller.offer()
        ours = SessionDescription.parse(offer).media[0].ice_candidates[0]
        with socket.socket(socket.AF_INET6 if ":" in ours.ip else socket.AF_INET, socket.SOCK_DGRAM) as named:
            named.bind((ours.ip, 0))
            offer = offer.replace(f" {ours.port} typ", f" {named.getsockname()[1]} typ")
            saved = "\ufeff" + offer.replace("\r\n", "\n")
            assert (await http.post(CALLS, content=saved)).status_code == 201
            assert "--max-conversations" in refusal(await http.post(CALLS, content=offer), 503)["message"]
            while service.conversations:
                await asyncio.sleep(0.02)
            with pytest.raises(BlockingIOError):
                named.recv(1, socket.MSG_DONTWAIT)

    call(script)


def test_a_call_outlives_bad_and_large_events_and_is_told_when_it_is_idle():
    http, _ = unloaded(limits=Limits(max_idle_seconds=2))

    async def script(caller):
        offer = re.sub(r"max-message-size:\d+", "max-message-size:2000", await caller.offer())
        await caller.accept(await http.post(CALLS, content=offer))
        caller.channel.send("not JSON")
        caller.send("session.update", session={"instructions": "x" * 2000})
        for cause in ("JSON", "too large", "idle"):
            assert cause in (await caller.until("error"))[-1]["error"]["message"]
        await caller.ended.wait()

    call(script)


def test_a_caller_that_gets_too_far_ahead_is_cut_off(monkeypatch):
    monkeypatch.setattr(peer, "_UNHANDLED_BYTES", 10_000)
    http, service = unloaded()

    async def script(caller):
        await caller.accept(await http.post(CALLS, content=await caller.offer()))
        for _ in range(3):  # Together they are over the limit, but each is handled in time.
            caller.send("session.update", session={}, padding="x" * 6000)
            await caller.until("session.updated")
        caller.send("session.update", session={}, padding="x" * 12_000)
        await caller.ended.wait()
        assert not service.conversations

    call(script)


def test_a_stun_server_adds_the_address_that_it_sees():
    class Mirror(asyncio.DatagramProtocol):
        def connection_made(self, transport):
            self.transport = transport

        def datagram_received(self, data, sender):
            reply = stun.Message(
                stun.Method.BINDING, stun.Class.RESPONSE, stun.parse_message(data).transaction_id
            )
            reply.attributes["XOR-MAPPED-ADDRESS"] = ("127.0.0.1", 4321)
            self.transport.sendto(bytes(reply), sender)

    async def script(caller):
        mirror, _ = await asyncio.get_running_loop().create_datagram_endpoint(Mirror, ("127.0.0.1", 0))
        http, _ = unloaded(stun_server=f"127.0.0.1:{mirror.get_extra_info('sockname')[1]}")
        reply = await http.post(CALLS, content=await caller.offer())
        assert "127.0.0.1 4321 typ srflx" in reply.text
        await http.post(f"{reply.headers['location']}/hangup")
        mirror.close()

    call(script)


def test_playback_is_paced_whole_and_in_order():
    async def run():
        events, ramp = [], np.arange(1, 5001, dtype=np.float32) / 32768
        playback = Playback(lambda *event: events.append(event))
        await playback.recv()
        await playback.play("a", "item_a", ramp[:100])
        await playback.play("b", "item_b", ramp[:2000])
        assert not (await playback.recv()).to_ndarray().any()  # Less than a frame waits for the rest.
        await playback.play("a", "item_a", ramp[100:])
        playback.end("a")
        data = np.concatenate([(await playback.recv()).to_ndarray()[0] for _ in range(7)])
        assert data[data > 0].tolist() == [*range(1, 5001), *range(1, 961)]

        full = asyncio.create_task(playback.play("b", "item_b", np.zeros(11 * playback.rate, np.float32)))
        began = time.monotonic()
        for _ in range(20):
            await playback.recv()
        assert time.monotonic() - began > 0.15
        assert not full.done()
        assert playback.cut() == {"item_b": pytest.approx(0.42)}
        await full
        assert events == [("started", "a"), ("stopped", "a"), ("started", "b"), ("cleared", "b")]

    asyncio.run(run())
