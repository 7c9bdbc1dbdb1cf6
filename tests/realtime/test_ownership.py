"""What one API key has opened or cached does not exist for another."""

from contextvars import copy_context

import pytest

from antiphon.protocol.caller import TENANT
from antiphon.server.stores import client_secrets
from tests.realtime.caller import CALLS, call
from tests.realtime.line import Duplex, Line, signed
from tests.realtime.test_webrtc import KEYS
from tests.server.served import refusal, start

MINE, THEIRS = "first-key", "second-key"


@pytest.fixture(scope="module")
def served(tiny_llama, tmp_path_factory):
    with start(tmp_path_factory.mktemp("two-keys"), tiny_llama, "--api-key", MINE, THEIRS) as served:
        yield served


def short_lived(served, key):
    return served.http.post(KEYS, headers=signed(key)).json()["value"]


def cached(events):
    return events[-1]["response"]["usage"]["input_token_details"]["cached_tokens"]


def over_a_socket(served, key, secret, kind=Line, **options):
    with kind(served, key=key, **options) as line:
        line.add(secret)
        return cached(line.respond(max_output_tokens=1))


def over_beta(served, key, secret):
    return over_a_socket(served, key, secret, beta=True)


def over_duplex(served, key, secret):
    return over_a_socket(served, key, secret, Duplex)


def over_webrtc(served, key, secret):
    async def script(caller):
        await caller.dial(served, key, max_output_tokens=1)
        caller.ask(secret)
        return cached(await caller.until("response.done"))

    return call(script)


@pytest.mark.parametrize("ask", [over_a_socket, over_beta, over_duplex, over_webrtc])
def test_only_a_key_and_those_that_it_made_meet_its_cache(served, ask):
    secret = f"{ask.__name__}: " + "the password is swordfish. " * 4
    ask(served, MINE, secret)
    assert ask(served, THEIRS, secret) < 40  # The template's opening
    assert ask(served, short_lived(served, MINE), secret) > len(secret)


def test_another_keys_call_is_like_one_that_has_ended(served):
    def probe(call_id):
        with Line(served, f"?call_id={call_id}", key=THEIRS) as line:
            hanging_up = served.http.post(f"{CALLS}/{call_id}/hangup", headers=signed(THEIRS))
            return line.first["error"], refusal(hanging_up, 404)

    async def script(caller):
        await caller.dial(served, short_lived(served, MINE))
        during = probe(caller.id)
        with Line(served, f"?call_id={caller.id}", key=MINE) as sideband:
            assert sideband.first["type"] == "session.created"
        assert served.http.post(f"{CALLS}/{caller.id}/hangup", headers=signed(MINE)).status_code == 200
        assert during == probe(caller.id)

    call(script)


def test_another_key_cannot_resume_a_session_even_with_its_token(served):
    with Duplex(served, key=MINE) as line:
        names = {"session_id": line.first["session"]["id"], "resume_token": line.first["resume_token"]}
        for key, outcome in ((THEIRS, "session_resume_expired"), (MINE, "session.resumed")):
            with Duplex(served, {"type": "session.resume"} | names, key=key) as second:
                assert outcome == second.first.get("error", {}).get("code", second.first["type"])


@pytest.mark.parametrize(("limit", "most"), [("MAX_KEYS", 1), ("_MAX_BYTES", 15)])
def test_one_tenants_short_lived_keys_leave_room_for_anothers(monkeypatch, limit, most):
    def create(tenant):
        TENANT.set(tenant)
        return client_secrets.maker_of(client_secrets.create_key(b'{"seed": 1}', 600)[0])

    monkeypatch.setattr(client_secrets, limit, most)
    monkeypatch.setattr(client_secrets, "_keys", {})
    copy_context().run(create, "a")
    with pytest.raises(client_secrets.TooManyKeys):
        copy_context().run(create, "a")
    assert copy_context().run(create, "b") == "b"
