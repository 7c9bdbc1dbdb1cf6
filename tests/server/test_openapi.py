"""The OpenAPI document."""

from types import SimpleNamespace

import pytest
from fastapi.openapi.models import OpenAPI
from fastapi.testclient import TestClient
from jsonschema import Draft202012Validator

from antiphon.protocol.errors import Unavailable
from antiphon.protocol.info import ModelInfo, Option
from antiphon.server.app import build_app
from antiphon.server.service import Service
from tests.server.served import HELLO, text_part, url_part

CHAT = "/v1/chat/completions"
OPTIONS = Option("grain", float, 0, 1), Option("tiles", int, group="mm_processor_kwargs")


def client_of(*options):
    info = ModelInfo("m", 99, False, None, (), drawing_side=64, options=options)
    return TestClient(build_app(Service(SimpleNamespace(info=info))))


def fits(document, body, place):
    schema = place["content"]["application/json"]["schema"]
    return Draft202012Validator(schema | {"components": document["components"]}).is_valid(body)


def test_every_route_is_described_even_while_the_model_loads():
    class Loading:
        @property
        def info(self):
            raise Unavailable("The model is still loading.")

    document = TestClient(build_app(Service(Loading()))).get("/openapi.json").raise_for_status().json()
    OpenAPI.model_validate(document)
    operations = [
        (method, path, each) for path, at in document["paths"].items() for method, each in at.items()
    ]
    assert len(operations) == 22
    for method, path, operation in operations:
        assert ("requestBody" in operation) == (method == "post" and not path.endswith("/hangup"))
        assert "400" in operation["responses"] and "422" not in operation["responses"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "grain": 2}),
        (CHAT, {"messages": HELLO, "mm_processor_kwargs": {"tiles": "many"}}),
        (f"{CHAT}/batch", {"messages": [HELLO], "grain": 2}),
        ("/v1/images/generations", {"prompt": "A", "grain": 2}),
    ],
)
def test_only_the_served_models_own_fields_are_described(path, body):
    for options in (), OPTIONS:
        document = client_of(*options).get("/openapi.json").json()
        assert fits(document, body, document["paths"][path]["post"]["requestBody"]) == (not options)


def test_the_page_can_ask_about_a_model_with_fields_of_its_own():
    assert client_of(*OPTIONS).get("/page/model").json()["drawing_side"] == 64


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, {"messages": [{"role": "user", "content": [text_part("Hi")]}], "max_tokens": 1}, "200"),
        (CHAT, {"messages": [{"role": "nobody", "content": "Hi"}]}, "400"),
        (CHAT, {"messages": [{"role": "user", "content": [url_part("smell", "data:,")]}]}, "400"),
        (f"{CHAT}/batch", {"messages": [HELLO], "max_tokens": 1}, "200"),
        (f"{CHAT}/batch", {"messages": HELLO}, "400"),
        ("/v1/completions", {"prompt": [1, 2], "max_tokens": 1}, "200"),
        ("/v1/responses", {"input": HELLO, "max_output_tokens": 1}, "200"),
        ("/v1/responses", {"input": [{"role": "user"}]}, "400"),
        ("/v1/realtime/client_secrets", {"session": {"instructions": "Hi"}}, "200"),
        ("/v1/realtime/client_secrets", {"session": {"temperature": 3}}, "400"),
    ],
)
def test_the_document_and_the_server_agree(tiny, path, body, status):
    document = tiny.http.get("/openapi.json").json()
    operation, reply = document["paths"][path]["post"], tiny.http.post(path, json=body)
    assert fits(document, body, operation["requestBody"]) == (status == "200")
    assert str(reply.status_code) == status
    assert fits(document, reply.json(), operation["responses"][status])
