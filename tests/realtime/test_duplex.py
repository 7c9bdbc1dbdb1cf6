"""MiniCPM-o over the network: chat, saved voices and duplex conversations."""

import asyncio
import base64
import io
import json
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest
from fastapi import WebSocket
from PIL import Image
from websockets.sync.client import connect

from antiphon.protocol.config import EngineConfig
from antiphon.protocol.duplex import Reaction
from antiphon.protocol.errors import AntiphonError, InvalidRequest, Unavailable
from antiphon.protocol.limits import CHARS_PER_TOKEN, MAX_DECODED_PIXELS, Limits
from antiphon.protocol.parts import Audio
from antiphon.server.admission import Admission
from antiphon.server.realtime.duplex.handler import DuplexHandler
from antiphon.server.realtime.duplex.seconds import Seconds
from antiphon.server.realtime.outbox import Outbox
from antiphon.server.realtime.output.responder import Responder
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Settings
from antiphon.server.routes.realtime import _asks_for_duplex
from antiphon.server.stores.voices import SavedVoices
from benchmarks.inputs.minicpm_cases import Cases
from tests.realtime.line import TEXT, Duplex, Line, encoded, kinds, of, pcm, said, socket_url, sound
from tests.server.served import events, read_wav, refusal, start, url_part, wait_until

RATE = 16_000
WINDOWS = {
    "off": {},
    "basic": {
        "sliding_window_mode": "basic",
        "basic_window_high_tokens": 160,
        "basic_window_low_tokens": 110,
    },
    "context": {"sliding_window_mode": "context", "context_max_units": 3, "context_previous_max_tokens": 20},
}


@pytest.fixture(scope="module")
def cases(shared):
    return Cases(shared / "models/minicpm-o")


@pytest.fixture(scope="module")
def voices_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("voices") / "saved"


@pytest.fixture(scope="module")
def server(golden_or_built, voices_dir, tmp_path_factory):
    with start(
        tmp_path_factory.mktemp("minicpm"),
        golden_or_built("minicpm-o"),
        "--dtype",
        "float32",
        "--voices-dir",
        voices_dir,
    ) as served:
        yield served


@pytest.fixture
def served(server):
    yield server
    server.wait_until_idle()
    wait_until(lambda: not server.metrics()["antiphon:conversations"])
    assert server.new_output() == ""


def data_url(path):
    return url_part("audio", path.read_bytes())["audio_url"]["url"]


def chat_body(cases, case):
    def part(given):
        kind = given["type"]
        return (
            given if kind == "text" else url_part(kind[:-4], (cases.folder / given[kind]["url"]).read_bytes())
        )

    return {
        "messages": [
            each if isinstance(each["content"], str) else each | {"content": list(map(part, each["content"]))}
            for each in case["messages"]
        ],
        "modalities": ["text", "audio"] if "speech_tokens" in case else ["text"],
        "max_tokens": case["max_new_tokens"],
        "sampling_params_list": [{}, {"temperature": 0}],
        "chat_template_kwargs": {"use_tts_template": case["use_tts_template"]},
        "mm_processor_kwargs": {name: case[name] for name in ("max_slice_nums", "use_image_id")},
        "return_token_ids": True,
    }


def speech_of(reply):
    return read_wav(
        base64.b64decode(reply.raise_for_status().json()["choices"][0]["message"]["audio"]["data"])
    )


def test_chat_goldens_four_at_once(served, cases):
    def check(case):
        reply = served.chat(**chat_body(cases, case))
        [choice] = reply.raise_for_status().json()["choices"]
        assert (reply.json()["prompt_token_ids"], choice["token_ids"]) == (
            case["prompt_ids"],
            case["output_ids"],
        )
        assert (choice["message"]["content"], choice["finish_reason"]) == (
            case["text"],
            case["finish_reason"],
        )
        if "speech_tokens" in case:
            assert len(speech_of(reply)) == 960 * len(case["speech_tokens"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, cases.chat.values()))


def save_voice(served, path, name, **options):
    files = {"audio_sample": ("a.wav", path.read_bytes())}
    return served.http.post("/v1/audio/voices", files=files, data={"name": name, "consent": "c"}, **options)


def test_saved_voices(served, cases, voices_dir):
    def save(name, recording="request.wav", **options):
        return save_voice(served, cases.folder / "media" / recording, name, **options)

    body, name = chat_body(cases, cases.chat["text_speech"]), "../Zoë"
    body["sampling_params_list"][1]["max_tokens"] = 5
    assert save(name).json()["voice"]["name"] == name
    assert served.http.get("/v1/audio/voices").json()["voices"] == ["default", name]
    assert [path.parent for path in voices_dir.parent.rglob("*.voice")] == [voices_dir]
    assert SavedVoices(voices_dir).sample(name).seconds > 3  # As a restarted server would find it
    default, saved, given = (
        speech_of(served.chat(**body, **fields))
        for fields in (
            {},
            {"voice": unicodedata.normalize("NFD", name.upper())},
            {"ref_audio": data_url(cases.folder / "media/request.wav")},
        )
    )
    assert np.array_equal(saved, given) and not np.array_equal(saved, default)
    assert any(
        chunk["modality"] == "audio" for chunk in events(served.chat(**body, voice=name, stream=True))[:-1]
    )
    assert [refusal(save(bad))["param"] for bad in ("Alloy", "default", " ", "a\nb", "a" * 65)] == [
        "name"
    ] * 5
    assert "30 s" in refusal(save("long", "stream.wav"))["message"]
    assert refusal(save("picture", "small.png"))["param"] == "audio_sample"
    assert save("foreign", headers={"Origin": "https://example.com"}).status_code == 403
    assert served.http.delete("/v1/audio/voices/..%2FZoë").json()["success"]
    refusal(served.http.delete("/v1/audio/voices/..%2FZoë"), 404)
    assert refusal(served.chat(**body, voice=name))["param"] == "voice"


def test_a_save_that_breaks_off_leaves_the_old_voice(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    voices, old = SavedVoices(tmp_path), Audio(np.full(RATE, 0.5, np.float32))
    voices.save({"name": "a"}, old)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(AntiphonError, match="No space"):
        voices.save({"name": "a"}, Audio(np.zeros(RATE, np.float32)))
    assert voices.described() == [{"name": "a"}] and np.array_equal(voices.sample("A").samples, old.samples)
    [path] = tmp_path.iterdir()
    whole = path.read_bytes()
    for cause, data in (
        ("damaged", whole[:-4]),
        ("damaged", whole.replace(b'"name"', b'"nale"')),
        ("format 2", whole.replace(b'"version": 1', b'"version": 2')),
    ):
        (tmp_path / cause).write_bytes(data)
        (tmp_path / cause).replace(path)
        assert voices.described() == []
        with pytest.raises(InvalidRequest, match=cause):
            voices.sample("a")


def test_duplex_goldens_four_at_once(served, cases):
    def check(case):
        session = {
            "instructions": case["instructions"],
            "modalities": ["audio", "text"] if case["ref_audio"] else ["text"],
            "ref_audio": case["ref_audio"] and data_url(cases.folder / case["ref_audio"]),
            "initial_user_text": case["initial_user_text"],
            "max_output_tokens": case["max_tokens_per_unit"],
        }
        with Duplex(served, **session, extra_body=case["settings"]) as line:
            for unit, given in zip(case["units"], cases.units(case), strict=True):
                frames = [encoded((cases.folder / name).read_bytes()) for name in unit["frames"]]
                line.send("input_audio_buffer.append", audio=encoded(pcm(given.samples)), video_frames=frames)
            expected = [unit["text"] if unit["decision"] == "speak" else None for unit in case["units"]]
            assert line.units(len(expected)) == expected, case["name"]
            lengths = [len(base64.b64decode(each["delta"])) // 2 for each in of(line.seen, "audio.delta")]
            assert lengths == [
                sum(call["samples"] for call in unit["vocoder_calls"]) if unit["end_of_turn"] else 24_000
                for unit in case["units"]
                if "speech_tokens" in unit
            ]
            assert not of(line.seen, "output_text.delta" if case["ref_audio"] else "transcript.delta")
            line.hang_up()
            statuses = [each["response"]["status"] for each in of(line.seen, "response.done")]
            assert statuses.count("completed") == sum(unit["end_of_turn"] for unit in case["units"])

    before = served.metrics()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, cases.duplex.values()))
    grown = {name: value - before.get(name, 0) for name, value in served.metrics().items()}
    units = sum(len(case["units"]) for case in cases.duplex.values())
    assert (
        grown["vllm_omni:requests_success_total"] == grown["vllm_omni:e2e_request_latency_s_count"] >= units
    )
    assert grown["vllm:prompt_tokens_total"] > units and grown["vllm_omni:audio_frames_total"] >= 24_000


def test_a_seeded_turn_runs_on_the_servers_clock_with_events_in_order(served, cases):
    case = cases.duplex["seeded"]
    session = {
        "instructions": case["instructions"],
        "output_audio_format": "wav",
        "input_audio_format": "pcm_f32le",
    }
    with Duplex(
        served, **session, extra_body={"duplex_initial_user_text": case["initial_user_text"]}
    ) as line:
        line.send("input_audio_buffer.append", audio=encoded(bytes(4 * RATE)))
        line.until("rate_limits.updated")
        assert said(line.seen) == "".join(unit["text"] for unit in case["units"])  # So in the default voice
        assert kinds(line.seen) == [
            "session.created", "session.updated", "response.created", "conversation.item.added",
            "conversation.item.created", "response.output_item.added", "response.content_part.added",
            "response.speak", "response.output_audio.done", "response.output_audio_transcript.done",
            "response.content_part.done", "response.output_item.done", "conversation.item.done",
            "response.done", "rate_limits.updated",
        ]  # fmt: skip
        assert [each["server_event_seq"] for each in line.seen] == list(range(1, len(line.seen) + 1))
        first = of(line.seen, "audio.delta")[0]
        assert len(read_wav(base64.b64decode(first["delta"]))) == first["sample_rate_hz"] == 24_000
        named = {"response_id": first["response_id"], "item_id": f"item_{first['response_id']}"}
        line.send("playback.ack", played_ms=1000, truncate=True, **named)
        assert line.until("playback.acknowledged")[-1]["event"]["playback"]["played_ms"] == 1000
        assert line.item(first["item_id"])["content"][0]["transcript"] == case["units"][0]["text"]
        line.hang_up()


def test_audio_deltas_and_listening_carry_what_vllm_omnis_benchmarks_read(served, cases):
    session = {name: cases.duplex["seeded"][name] for name in ("instructions", "initial_user_text")}
    with Duplex(served, **session) as line:
        line.append(np.zeros(3 * RATE))
        line.until("response.done")
        deltas = of(line.seen, "audio.delta")
        so_far = [round(len(sound(deltas[: at + 1])) / 48) for at in range(len(deltas))]
        assert len(deltas) > 1 and [each["metadata"]["audio_duration_ms"] for each in deltas] == so_far
        assert line.until("response.listen")[-1]["response"]["metadata"]["model_listen"] is True


def test_units_do_not_depend_on_how_sound_was_cut():
    random = np.random.default_rng(0)
    samples = (random.normal(size=84_000) * (np.arange(84_000) > 50_000) / 10).astype(np.float32)
    results = []
    for cuts in ([], np.sort(random.integers(len(samples), size=40))):
        seconds = Seconds()
        units = [
            unit for piece in np.split(samples, cuts) for unit in seconds.add(piece, 24_000, None, False)
        ]
        results.append([(unit.samples.tobytes(), unit.is_speech) for unit in units + seconds.flush()])
    assert results[0] == results[1] and [each[1] for each in results[0]] == [False, False, True, True]


def test_a_burst_is_heard_as_paced_sound_is_and_a_commit_flushes(served, cases):
    """The paced client sends two seconds at a time, and a turn is open while it records the second piece."""

    def converse(pause):
        with Duplex(served) as line:
            line.append(cases.stream[[1, 26]].ravel(), size=4 * RATE)
            time.sleep(pause)
            line.append(cases.stream[8, :8000])
            line.send("input_audio_buffer.commit")
            texts, spoken = line.units(3), sound(line.seen)
            line.hang_up()
            assert [kind for kind in kinds(line.seen) if kind.startswith("input")] == [
                f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")
            ]
            assert None not in texts
            return texts, spoken

    with ThreadPoolExecutor(2) as pool:
        burst, paced = pool.map(converse, (0, 2))
    assert burst == paced and burst[1]


@pytest.mark.parametrize("seed", [None, "", "Tell me about tea to me.", "请介绍一下茶。"])
def test_a_seed_is_answered_in_silence_and_then_the_model_listens(served, seed):
    with Duplex(served, initial_user_text=seed, **TEXT) as line:
        line.append(np.zeros(12 * RATE), size=24 * RATE)
        texts = line.units(12)
        line.hang_up()
    assert (texts[0] is not None, bool(said(line.seen)), texts[-1]) == (bool(seed), bool(seed), None)
    assert [each["response"]["status"] for each in of(line.seen, "response.done")] == ["completed"] * bool(
        seed
    )


def test_a_seed_is_answered_though_its_commit_holds_no_unit(served):
    with Duplex(served, initial_user_text="Tell me about tea to me.", **TEXT) as line:
        line.append(np.zeros(RATE // 10))
        line.send("input_audio_buffer.commit")
        assert line.units(1) != [None]


def test_overlapping_sound_and_turn_signals(served, cases):
    def overlap(samples, **hints):
        line.send("input_audio_buffer.append", audio=encoded(pcm(samples)), **hints)
        decision = line.until("overlap.decision")[-1]
        return decision["action"], decision["reason"], decision["epoch"]

    def signal(event):
        line.send("turn.signal", event=event)
        return line.until("turn.event")[-1]["turn_state"]

    speech, endless = (
        cases.stream[26],
        {"initial_user_text": "Tell me about tea to me.", "max_output_tokens": 2},
    )
    with Duplex(served, **endless, overlap_policy="barge_in_on_speech", **TEXT) as line:
        assert (signal("timeout"), signal("user_started")) == ("idle", "user_speaking")
        line.append(np.zeros(RATE))
        line.units(1)
        assert overlap(0 * speech) == ("listen", "auto_response_continuous", 0)
        assert overlap(speech, overlap_action="drop") == ("drop", "client_overlap_action", 0)
        assert overlap(speech, overlap_action="ack") == ("listen", "client_overlap_action", 0)
        assert signal("timeout") == "assistant_generating"
        assert overlap(speech) == ("barge_in", "barge_in_on_speech", 0)
        assert line.until("response.done")[-1]["response"]["status"] == "cancelled"
        line.send("response.create")
        line.until("response.speak")
        assert overlap(speech[:2], force_barge_in=True) == ("barge_in", "client_force_barge_in", 1)
        line.until("response.done")
        line.send("turn.signal", event="session.update", payload={"input_audio_format": "g711_ulaw"})
        assert line.until("session.updated")[-1]["session"]["input_audio_format"] == "g711_ulaw"
        line.hang_up()


def test_with_ack_only_what_was_not_played_is_not_remembered(served, cases):
    def prompt_tokens():
        return line.respond(conversation="none", max_output_tokens=1, **TEXT)[-1]["response"]["usage"][
            "input_tokens"
        ]

    case = cases.duplex["seeded"]
    session = {name: case[name] for name in ("instructions", "initial_user_text")}
    with Duplex(served, **session, playback_commit_policy="ack_only") as line:
        line.append(np.zeros(2 * RATE))
        item = of(line.until("response.done"), "audio.delta")[0]["item_id"]
        unheard = prompt_tokens()
        line.send("playback.ack", played_ms=1000)
        assert line.until("playback.acknowledged")[-1]["event"]["history_committed"]
        assert prompt_tokens() > unheard
        line.send("response.cancel")
        assert line.until("item.truncated")[-1]["audio_end_ms"] == 1000
        assert line.item(item)["content"][0]["transcript"] == case["units"][0]["text"]


def test_cancelling_ends_the_models_turn(served):
    with Duplex(served, initial_user_text="Tell me about tea to me.", max_output_tokens=2, **TEXT) as line:
        line.append(np.zeros(RATE))
        line.units(1)
        line.send("playback.ack", played_ms=0)  # vLLM-Omni's client does so even for text.
        line.until("playback.acknowledged")
        line.send("response.cancel")
        assert line.until("response.done")[-1]["response"]["status"] == "cancelled"
        line.append(np.zeros(2 * RATE))
        assert line.units(2) == [None, None]


def test_the_protocol_has_a_second_address(served):
    with connect(socket_url(served).replace("realtime", "duplex?model=gpt-realtime"), proxy=None) as socket:
        assert "resume_token" in json.loads(socket.recv(60))
        socket.send(json.dumps({"type": "session.close"}))


@pytest.mark.parametrize(
    ("query", "protocols", "is_duplex"),
    [
        (b"model=m", [], True),
        (b"duplex=0", [], False),
        (b"intent=transcription", [], False),
        (b"", ["realtime"], False),
        (b"duplex=1", ["realtime"], True),
    ],
)
def test_a_deploy_file_makes_the_protocol_the_default_but_not_for_openais_clients(
    query, protocols, is_duplex
):
    app, scope = Mock(), {"type": "websocket", "path": "/v1/realtime", "headers": []}
    app.state.service.worker.config = EngineConfig("model", session_mode="duplex")
    socket = WebSocket(scope | {"app": app, "query_string": query, "subprotocols": protocols}, None, None)
    assert _asks_for_duplex(socket) == is_duplex


def test_a_seed_is_not_answered_again_after_a_failure():
    openings = []

    async def run(request, next_unit):
        openings.append(request.opening)
        if len(openings) == 2:
            yield Reaction("speak", "Hi", np.zeros(0, np.float32), True, 1, (1,))
        raise Unavailable("The worker stopped.")

    async def converse():
        service = Mock(info=Mock(max_model_len=1000, voices=()), limits=Limits(), worker=Mock(run=run))
        service.admission = Admission()
        settings = Settings(auto_response=True, initial_user_text="Hello")
        session = Session(service, settings, Outbox(), None)
        duplex = DuplexHandler(session, Responder(session), AsyncMock())
        for _ in range(4):
            await duplex.hear(np.zeros(RATE, np.float32), RATE)
            await duplex._floor.task

    asyncio.run(converse())
    assert openings == ["Hello", "Hello", "", ""]


def test_a_close_that_is_not_waited_for_ends_the_session(served):
    with Duplex(served, **TEXT) as gone:
        gone.send("session.close")
        gone.socket.close()
    credentials = {"session_id": gone.first["session"]["id"], "resume_token": gone.first["resume_token"]}
    with Duplex(served, {"type": "session.resume"} | credentials) as late:
        assert late.first["error"]["code"] == "session_resume_expired"


def test_old_turns_are_forgotten_though_nothing_was_committed(served):
    with Duplex(served, initial_user_text="Tell me about tea to me.", **TEXT) as line:
        oldest, *_ = [line.add("~" * (40_960 // 2), role="assistant") for _ in range(2 * CHARS_PER_TOKEN)]
        line.refusal("response.create")
        line.append(np.zeros(12 * RATE))
        assert said(line.until("response.done"))
        line.send("response.create")
        assert of(line.until("response.created"), "item.deleted")[0]["item_id"] == oldest


@pytest.mark.slow
def test_frames_that_wait_for_a_response_are_limited(served):
    Image.new("L", (1280, 1280)).save(picture := io.BytesIO(), "JPEG")
    second = {"audio": encoded(bytes(2 * RATE)), "video_frames": [encoded(picture.getvalue())] * 2}
    with Duplex(served, extra_body={"auto_response": False}, **TEXT) as line:
        for _ in range(MAX_DECODED_PIXELS // (2 * 1280**2)):
            line.send("input_audio_buffer.append", **second)
        assert line.refusal("input_audio_buffer.append", **second)["param"] == "video_frames"


def test_a_lost_connection_is_resumed(served, cases):
    case = cases.duplex["basic_shift"]
    samples = [unit.samples for unit in cases.units(case)]

    def resume(token, received):
        opening = {"session_id": session, "resume_token": token, "last_received_server_event_seq": received}
        return Duplex(served, {"type": "session.resume"} | opening)

    with Duplex(served, extra_body=case["settings"], **TEXT) as lost:
        session, token = lost.first["session"]["id"], lost.first["resume_token"]
        lost.append(np.concatenate(samples[:3]))
        lost.units(3)
        lost.socket.close()
    with resume("wrong", 0) as wrong, resume(token, 10**6) as ahead, resume(token, 2) as back:
        assert (wrong.first["error"]["code"], ahead.first["type"]) == (
            "invalid_resume_token",
            "session.resync_required",
        )
        back.append(np.concatenate(samples[3:]))
        assert back.units(len(samples)) == [
            unit["text"] if unit["decision"] == "speak" else None for unit in case["units"]
        ]
        assert back.seen[1 : len(lost.seen) - 1] == lost.seen[2:]
        with resume(back.first["resume_token"], back.seen[-1]["server_event_seq"]) as last:
            back.until("session.replaced")
            last.send("session.heartbeat")
            last.until("session.heartbeat_ack")
            last.send("session.close")
            last.until("session.closed")
    with resume(last.first["resume_token"], 0) as late:
        assert late.first["error"]["code"] == "session_resume_expired"


def test_refusals(served):
    with Duplex(served, extra_body=WINDOWS["basic"] | {"basic_window_low_tokens": 160}) as line:
        assert line.first["error"]["code"] == "invalid_sliding_window_config"
    append, second = "input_audio_buffer.append", encoded(bytes(2 * RATE))
    with Duplex(served, **TEXT) as line:
        line.add("Hello")
        assert line.refusal("response.create")["code"] == "text_only_turn_unsupported"
        assert line.refusal("input_audio_buffer.commit")["code"] == "input_audio_buffer_empty"
        assert line.refusal(append, video_frames=["AAAA"])["code"] == "invalid_input_modality"
        for frames in (["AAAA"], ["!"], [""] * 3, "AAAA", [1]):
            assert line.refusal(append, audio=second, video_frames=frames)["code"] == "invalid_video_frames"
        assert line.refusal("session.update", session={"ref_audio": "data:,"})["param"] == "session.ref_audio"
        assert line.refusal("playback.ack", played_ms=1)["code"] == "item_not_found"
        line.refusal("session.update", session={"input_audio_format": "pcm_f32le", "temperature": 9})
        line.send(append, audio=second)  # As floats, it would be half a unit.
        assert line.units(1) == [None]
        for code, session in {
            "instructions": {"instructions": "New"},
            "sliding_window": {"extra_body": WINDOWS["basic"]},
        }.items():
            assert line.refusal("session.update", session=session)["code"] == f"{code}_update_unsupported"
        line.hang_up()


def test_a_conversation_that_outgrows_the_context_is_told_so(served):
    with Duplex(served, instructions="~" * 41_000, **TEXT) as line:
        assert line.first["type"] == "session.created"
        line.append(np.zeros(RATE))
        assert line.until("error")[-1]["error"]["code"] == "context_length_exceeded"
        assert line.read()["type"] == "session.closed"


def test_a_stock_client_gets_duplex_and_may_also_type(served, cases):
    case = cases.duplex["audio"]
    with Line(served) as line:  # It checks every event against OpenAI's types.
        shown = line.update(type="realtime", temperature=0, max_output_tokens=20, force_listen_count=1)
        assert shown["audio"]["input"]["turn_detection"]["interrupt_response"] is False
        for unit in cases.units(case)[:4]:
            line.send("input_audio_buffer.append", audio=encoded(pcm(unit.samples)), sample_rate_hz=RATE)
        heard = line.until("response.done")
        assert said(heard) == "".join(unit["text"] for unit in case["units"][:4]) and sound(heard)
        line.add("Describe a bell.")
        recording = data_url(cases.folder / "media/request.wav")
        typed, cloned = (
            line.respond(conversation="none", max_output_tokens=2, **voice)
            for voice in ({}, {"ref_audio": recording})
        )
        assert said(typed) == said(cloned) != "" and b"" != sound(typed) != sound(cloned)
    with Line(served, "?duplex=0") as line:
        assert (
            line.refusal("session.update", session={"initial_user_text": "Hi"})["code"]
            == "unsupported_parameter"
        )
