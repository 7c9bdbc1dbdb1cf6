"""The WebSocket form of the Responses API."""

import json

import pytest
from websockets.exceptions import ConnectionClosedOK, InvalidStatus
from websockets.sync.client import connect

from tests.server.served import refusal, wait_until
from tests.server.test_production import puppet
from tests.server.test_responses import EVENT

ENDS = ("response.completed", "response.incomplete", "response.failed", "error")
GREEDY = {"temperature": 0, "max_output_tokens": 6}


@pytest.fixture(scope="module")
def obedient(tmp_path_factory):
    with puppet(tmp_path_factory.mktemp("obedient"), "--max-conversations", 2) as served:
        yield served


def dial(served):
    return connect(served.url.replace("http", "ws") + "/v1/responses?model=gpt-4.1")


def create(socket, **fields):
    socket.send(json.dumps({"type": "response.create", **fields}))


def until_end(socket):
    events = [json.loads(socket.recv(60))]
    while events[-1]["type"] not in ENDS:
        events.append(json.loads(socket.recv(60)))
    return events


def ask(socket, **fields):
    create(socket, **fields)
    return until_end(socket)[-1]


def text_of(response):
    return response["output"][0]["content"][0]["text"]


def test_the_stock_client_gets_what_http_gives(tiny):
    first = tiny.http.post("/v1/responses", json={"input": "Hi", **GREEDY}).json()
    follow_up = {"input": "More", "previous_response_id": first["id"], **GREEDY}
    second = tiny.http.post("/v1/responses", json=follow_up).json()
    client = tiny.client.with_options(websocket_base_url=tiny.url.replace("http", "ws") + "/v1")
    with client.responses.connect() as connection:
        connection.response.create(**follow_up)
        for number, event in enumerate(connection):
            assert EVENT.validate_python(event.to_dict()).sequence_number == number
            if event.type in ENDS:
                break
    assert event.response.output_text == text_of(second)
    assert tiny.http.get(f"/v1/responses/{event.response.id}").status_code == 200


def test_an_unstored_response_is_kept_for_its_own_socket(tiny):
    with dial(tiny) as socket, dial(tiny) as other:
        first = ask(socket, input="Hi", store=False, stream_id="a", **GREEDY)["response"]
        follow_up = {"input": "More", "previous_response_id": first["id"], "store": False, **GREEDY}
        refusal(tiny.http.get(f"/v1/responses/{first['id']}"), 404)
        assert ask(other, **follow_up)["error"]["code"] == "previous_response_not_found"
        forked = ask(socket, stream_id="b", **follow_up)["response"]
        whole = [{"role": "user", "content": "Hi"}, *first["output"], {"role": "user", "content": "More"}]
        resent = ask(socket, input=whole, store=False, stream_id="a", **GREEDY)["response"]
        assert forked["usage"]["input_tokens"] == resent["usage"]["input_tokens"]
        assert text_of(forked) == text_of(resent)
        replaced = ask(socket, stream_id="b", **follow_up)
        assert (replaced["error"]["code"], replaced["stream_id"]) == ("previous_response_not_found", "b")


def test_input_can_be_sent_ahead_with_no_answer(tiny):
    with dial(tiny) as socket:
        ahead = ask(socket, input="Hi", generate=False, store=False)["response"]
        assert (ahead["status"], ahead["output"]) == ("completed", [])
        later = ask(socket, previous_response_id=ahead["id"], **GREEDY)["response"]
        assert text_of(later) == text_of(ask(socket, input="Hi", **GREEDY)["response"])


def test_one_lane_keeps_its_order_and_does_not_hold_up_another(obedient, tmp_path):
    with dial(obedient) as socket:
        for lane, text in ("a", f"await {tmp_path}/go"), ("a", "second"), ("b", "beside"):
            create(socket, input=text, stream_id=lane)
        ends = [until_end(socket)[-1]]
        (tmp_path / "go").touch()
        ends += [until_end(socket)[-1] for _ in range(2)]
    told = [(end["stream_id"], text_of(end["response"])) for end in ends]
    assert told == [("b", "beside"), ("a", "await"), ("a", "second")]


def test_each_failure_is_one_last_event_and_the_socket_goes_on(obedient):
    with dial(obedient) as socket:
        for message in "{", "[]", '{"type": "response.steer"}', '{"type": "response.create", "top_p": "x"}':
            socket.send(message)
            (event,) = until_end(socket)
            assert (event["type"], event["status"]) == ("error", 400) and event["error"]["message"]
        assert ask(socket, input="raise it")["response"]["status"] == "failed"
        create(socket, input="hello")
        events = until_end(socket)
        assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")


def test_a_hang_up_stops_the_work_and_frees_the_place(obedient, tmp_path):
    def held():
        lines = obedient.http.get("/metrics").text.splitlines()
        names = "vllm:num_requests_running", "antiphon:conversations"
        return [float(line.split()[-1]) for name in names for line in lines if line.startswith(name)]

    wait_until(lambda: held() == [0, 0])
    with dial(obedient) as socket, dial(obedient):
        create(socket, input=f"await {tmp_path}/never")
        wait_until(lambda: held() == [1, 2])
        with pytest.raises(InvalidStatus, match="503"), dial(obedient):
            pass
    wait_until(lambda: held() == [0, 0])


def test_only_a_socket_with_nothing_under_way_is_idle(tmp_path):
    with puppet(tmp_path, "--max-idle-seconds", 2) as served, dial(served) as busy:
        create(busy, input=f"await {tmp_path}/go")
        with dial(served) as idle, pytest.raises(ConnectionClosedOK, match="max-idle-seconds"):
            idle.recv(60)
        (tmp_path / "go").touch()
        assert until_end(busy)[-1]["type"] == "response.completed"
        with pytest.raises(ConnectionClosedOK):
            busy.recv(60)
