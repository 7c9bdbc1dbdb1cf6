"""Keys, TLS, logs, overload and draining, on a real server around a puppet."""

import asyncio
import contextlib
import datetime
import os
import re
import signal
import ssl
import subprocess
import sys
from functools import partial
from ipaddress import ip_address
from types import SimpleNamespace

import httpx
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from antiphon.check.replies import connect as check_client
from antiphon.cli.flags import build_parser
from antiphon.cli.listening import Tls, read_keys, read_origins
from antiphon.protocol.errors import LoadError
from tests.puppet import COMMAND
from tests.realtime.line import TEXT, Line
from tests.server.served import events, refusal, wait_until
from tests.server.test_cli import is_gone, worker_of

KEY = "s3cret-key"
SIGNED = {"Authorization": f"Bearer {KEY}"}


def write_certificate(path):
    """With its key, in one file. Returns a context that trusts it alone."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    path.write_bytes(certificate + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return ssl.create_default_context(cadata=certificate.decode())


@contextlib.contextmanager
def puppet(folder, *flags, verify=True, prelude="", **environment):
    log, program = folder / "server.log", f"{prelude}\n{COMMAND[-1]}"
    command = [*COMMAND[:-1], program, "serve", "--port", "0", *map(str, flags)]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=os.environ | environment, process_group=0
        )
    try:
        url = wait_until(lambda: re.search(r" at (\S+)/v1\n", log.read_text()))[1]
        with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=verify) as http:
            yield SimpleNamespace(process=process, url=url, http=http, log=log)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    flags = "--api-key", "other", KEY, "--max-concurrent-requests", 3, "--min-concurrent-requests", 1
    with puppet(tmp_path_factory.mktemp("keyed"), *flags) as served:
        yield served


def send(served, text, path="/v1/chat/completions", headers=SIGNED, **fields):
    """Returns once the headers have come."""
    body = {"messages": [{"role": "user", "content": text}], "input": text, **fields}
    reply = served.http.send(served.http.build_request("POST", path, json=body, headers=headers), stream=True)
    if reply.is_error or not fields:
        reply.read()
    return reply


def rest(reply):
    reply.read()
    return events(reply)


def offering(key):
    return {"subprotocols": ["realtime", f"openai-insecure-api-key.{key}"]}


def test_every_route_needs_the_key(keyed):
    paths = ["/v1/models", "/v1/chat/completions", "/v1/realtime/calls", "/v1/unknown", "/page/model"]
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Basic {KEY}"}):
        for path in (*paths, "/v1/audio/voices/a.b", "/page/%2e%2e/v1/models"):
            for method in ("GET", "POST", "DELETE", "OPTIONS"):
                assert (
                    refusal(keyed.http.request(method, path, headers=headers), 401)["code"]
                    == "invalid_api_key"
                )
    for path in ("/", "/page/main.js", "/health", "/metrics"):
        assert keyed.http.get(path).status_code == 200
    for value in (f"Bearer {KEY}", "bearer other"):
        assert send(keyed, "hello", headers={"Authorization": value}).status_code == 200


def test_sockets_take_the_key_or_a_short_lived_one(keyed):
    short = keyed.http.post("/v1/realtime/client_secrets", headers=SIGNED).json()["value"]
    for options in (offering(KEY), offering(short) | {"origin": "https://proxy.example"}):
        with Line(keyed, **options) as line:
            assert line.first["type"] == "session.created"
    address = keyed.url.replace("http", "ws")
    for path, options in (
        ("realtime", {"additional_headers": SIGNED}),
        ("duplex?model=puppet", offering(short)),
    ):
        with connect(f"{address}/v1/{path}", **options) as socket:
            assert "session.created" in socket.recv(60)
    with connect(f"{address}/v1/audio/speech/stream", **offering(KEY)) as socket:
        assert socket.subprotocol == "realtime"
    for path, options in (
        ("/v1/realtime", {}),
        ("/v1/realtime", offering("wrong")),
        ("/v1/realtime", offering("ek_unknown")),
        ("/v1/realtime?call_id=rtc_1", offering(short)),
        ("/v1/audio/speech/stream", offering(short)),
    ):
        with pytest.raises(InvalidStatus, match="401"), connect(address + path, **options):
            pass
    paths = ("/v1/realtime/calls", "/v1/realtime/client_secrets", "/v1/chat/completions")
    replies = [keyed.http.post(path, headers={"Authorization": f"Bearer {short}"}) for path in paths]
    assert [reply.status_code for reply in replies] == [400, 401, 401]
    assert "ASGI" not in keyed.log.read_text()


def test_the_log_names_requests_and_holds_nothing_of_theirs(keyed):
    failed = send(
        keyed, "raise my-prompt", f"/v1/chat/completions?key={KEY}", SIGNED | {"X-Request-Id": "mine-1"}
    )
    assert (failed.status_code, failed.headers["x-request-id"]) == (500, "mine-1")
    given = send(keyed, "my-prompt", headers=SIGNED | {"X-Request-Id": "a b"}).headers["x-request-id"]
    wait_until(lambda: f"[{given}] 127.0.0.1 POST /v1/chat/completions 200" in keyed.log.read_text())
    log = keyed.log.read_text()
    assert "[mine-1] A request failed" in log and "KeyError" in log and given.startswith("req_")
    assert "my-prompt" not in log and "s3cret" not in log


def test_the_log_gives_a_refusal_s_code_and_field(keyed):
    for path, fields, ending in (
        ("chat/completions", {"audio": {"format": "my-prompt"}}, "invalid_value audio.format"),
        ("responses", {"metadata": {"my_prompt": 1}}, "invalid_value metadata"),
        ("responses", {"background": True}, "unsupported_parameter background"),
    ):
        request_id = send(keyed, "hello", f"/v1/{path}", **fields).headers["x-request-id"]
        line = wait_until(partial(lambda mark: re.search(f"{mark}.*\n", keyed.log.read_text()), request_id))
        assert re.search(rf" 400 [\d.]+ s {ending}\n", line[0])


def test_newcomers_are_refused_at_the_limit_and_those_under_way_finish(keyed, tmp_path):
    held = [send(keyed, f"await {tmp_path}/go", stream=True) for _ in range(3)]
    late = send(keyed, "hello")
    assert (refusal(late, 429)["code"], late.headers["retry-after"]) == ("overloaded", "2")
    with pytest.raises(InvalidStatus, match="429"):
        Line(keyed, **offering(KEY))
    assert keyed.http.get("/health").status_code == 200
    (tmp_path / "go").touch()
    assert [rest(reply)[-2]["choices"][0]["finish_reason"] for reply in held] == ["stop"] * 3
    wait_until(lambda: send(keyed, "hello").status_code == 200)


def test_newcomers_are_refused_while_speech_runs_dry(keyed, tmp_path):
    with contextlib.closing(send(keyed, f"await {tmp_path}/go", "/v1/audio/speech", stream=True)):
        late = wait_until(lambda: (reply := send(keyed, "hello")).is_error and reply)
        assert "speech" in refusal(late, 429)["message"]
    assert send(keyed, "hello").status_code == 200


def test_a_conversation_outlives_its_worker_and_health_tells_the_truth(tmp_path):
    (model := tmp_path / "model").mkdir()
    with puppet(tmp_path, model) as served, Line(served) as line:
        line.add("await never")
        line.send("response.create", response=TEXT)
        line.until("output_text.delta")
        chat = send(served, "await never", stream=True)
        speech = send(served, "await never", "/v1/audio/speech", response_format="pcm")
        model.rmdir()
        worker_of(served.process).kill()
        assert "worker process stopped" in rest(chat)[-2]["error"]["message"]
        with pytest.raises(httpx.RemoteProtocolError):
            speech.read()
        assert line.until("response.done")[-1]["response"]["status"] == "failed"
        for reply in (served.http.get("/health"), send(served, "hello")):
            assert (refusal(reply, 503)["code"], reply.headers["retry-after"]) == ("unavailable", "5")
        assert served.http.get("/metrics").status_code == 200
        model.mkdir()
        wait_until(lambda: served.http.get("/health").status_code == 200)
        line.add("hello")
        line.send("response.create", response=TEXT)
        assert line.until("response.done")[-1]["response"]["status"] == "completed"

        # SIGTERM, as an orchestrator sends it: what is under way finishes, and nothing else begins.
        line.add(f"await {tmp_path}/go")
        line.send("response.create", response=TEXT)
        line.until("output_text.delta")
        chat, worker = send(served, f"await {tmp_path}/go", stream=True), worker_of(served.process)
        os.killpg(served.process.pid, signal.SIGTERM)
        wait_until(lambda: served.http.get("/health").status_code == 503)
        assert "shutting down" in refusal(send(served, "hello"), 503)["message"]
        (tmp_path / "go").touch()
        assert rest(chat)[-2]["choices"][0]["finish_reason"] == "stop"
        assert line.until("response.done")[-1]["response"]["status"] == "completed"
        with pytest.raises(ConnectionClosed, match="1012"):
            line.until("nothing")
        assert served.process.wait(60) == -signal.SIGTERM and is_gone(worker)
        assert "Traceback" not in served.log.read_text()


def test_draining_has_an_end(tmp_path):
    with puppet(tmp_path, "--shutdown-timeout", 0.2) as served:
        chat = send(served, "await never", stream=True)
        served.process.terminate()
        assert "shut down" in rest(chat)[-2]["error"]["message"]
        assert served.process.wait(60) == -signal.SIGTERM


def test_a_client_needs_a_certificate_that_the_authority_signed(tmp_path):
    own, known, strange = (tmp_path / f"{name}.pem" for name in ("server", "known", "strange"))
    trust = write_certificate(own)
    for path in (known, strange):
        write_certificate(path)

    def showing(*certificates):
        context = ssl.create_default_context(cafile=own)
        for certificate in certificates:
            context.load_cert_chain(certificate)
        return context

    flags = "--ssl-certfile", own, "--ssl-ca-certs", known, "--ssl-cert-reqs", 2
    with puppet(tmp_path, *flags, verify=showing(known)) as served:
        assert send(served, "hello").status_code == 200
        with Line(served, ssl=showing(known)) as line:
            assert line.first["type"] == "session.created"
        for context in (trust, showing(strange)):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{served.url}/health", verify=context, trust_env=False)
        assert "Traceback" not in served.log.read_text()


async def status_for_check(url):
    async with check_client(f"{url}/v1/", KEY) as client:
        return (await client.get("models")).status_code


def test_tls_is_renewed_and_a_killed_server_leaves_no_process(tmp_path, monkeypatch):
    pem = tmp_path / "server.pem"
    flags, trust = ("--ssl-certfile", pem, "--enable-ssl-refresh"), write_certificate(pem)
    with puppet(tmp_path, *flags, verify=trust, VLLM_API_KEY=f"{KEY}\r\n") as served:
        assert served.url.startswith("https://")
        assert [send(served, "hello", headers=each).status_code for each in ({}, SIGNED)] == [401, 200]
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert asyncio.run(status_for_check(served.url)) == 200
        pem.write_text("half a file")
        wait_until(lambda: "stays as it was" in served.log.read_text())
        with Line(served, ssl=trust, **offering(KEY)) as line:
            assert line.first["type"] == "session.created"
        renewed = write_certificate(pem)

        def is_renewed():
            with contextlib.suppress(httpx.ConnectError):
                return httpx.get(f"{served.url}/health", verify=renewed, trust_env=False)

        wait_until(is_renewed)
        worker = worker_of(served.process)
        worker.suspend()  # It cannot notice that its pipe has closed.
        served.process.kill()
        try:
            wait_until(lambda: is_gone(worker))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--ssl-keyfile PEM", "need --ssl-certfile"),
        ("--ssl-certfile gone.pem", "gone.pem cannot be read"),
        (f"--ssl-certfile {__file__}", "PEM certificate"),
        ("--ssl-certfile PEM --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-certfile PEM --ssl-ciphers none", "--ssl-ciphers"),
    ],
    ids=range(5),
)
def test_tls_flags_are_checked_before_loading(tmp_path, flags, words):
    write_certificate(tmp_path / "a.pem")
    with pytest.raises(LoadError, match=words):
        Tls.of(build_parser().parse_args(["serve", *flags.replace("PEM", f"{tmp_path}/a.pem").split()]))


@pytest.mark.parametrize("flag", ["--host", "--ssl-certfile", "--ssl-keyfile", "--api-key"])
def test_an_unset_variable_in_a_flag_opens_no_door(flag):
    result = subprocess.run([*COMMAND, "serve", "--port", "0", flag, ""], capture_output=True, timeout=60)
    assert result.returncode == 1 and f"{flag} is empty" in result.stderr.decode()


@pytest.mark.parametrize("call", ["cli.main.main()", "Omni()"])
def test_windows_is_told_that_it_needs_wsl(call):
    modules = "antiphon.cli.main, antiphon.cli.serve, antiphon.compat.offline.engines"
    program = f"import sys, psutil; sys.modules['resource'] = None; import {modules}; sys.platform = 'win32'"
    command = [sys.executable, "-c", f"{program}; antiphon.{call}"]
    result = subprocess.run([*command, "serve", "--port", "0"], capture_output=True, timeout=60)
    assert b"only under WSL" in result.stderr


def test_keys_and_origins_as_vllm_takes_them(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "second")
    assert (read_keys(["first"]), read_keys(None)) == (("first",), ("second",))
    with pytest.raises(LoadError, match="empty"):
        read_keys([""])  # As from an unset variable
    for nothing in "", " \r\n":  # As from a file that is missing
        monkeypatch.setenv("VLLM_API_KEY", nothing)
        with pytest.raises(LoadError, match="VLLM_API_KEY is empty"):
            read_keys(None)
    monkeypatch.delenv("VLLM_API_KEY")
    assert read_keys(None) == ()
    with pytest.raises(LoadError, match="MODEL first"):
        read_keys(["key", "Qwen/Qwen3-Omni"], has_model=False)
    assert read_origins(['["https://a.example", "*"]']) == ("https://a.example", "*")
