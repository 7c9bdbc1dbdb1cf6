"""The OpenAPI document."""

import re

import pytest
from fastapi.openapi.models import OpenAPI
from fastapi.openapi.utils import get_openapi
from jsonschema import Draft202012Validator

from antiphon.server.app import build_app
from antiphon.server.routes.openapi import ROUTES, document
from antiphon.server.service import Service
from tests.server.served import HELLO, text_part, url_part

CHAT = "/v1/chat/completions"


def fits(body, schema):
    return Draft202012Validator(schema | {"components": document()["components"]}).is_valid(body)


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")
def test_every_route_is_described(tiny):
    paths = get_openapi(title="-", version="-", routes=build_app(Service(None)).routes)["paths"]
    routed = {f"{method} {path}" for path, methods in paths.items() for method in methods}
    assert {line for line in routed if not re.fullmatch(r"head .+|get /(page/.+|openapi.json)?", line)} == {
        *ROUTES
    }
    assert (
        OpenAPI.model_validate(tiny.http.get("/openapi.json").json()).paths.keys()
        == document()["paths"].keys()
    )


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
    operation, reply = document()["paths"][path]["post"], tiny.http.post(path, json=body)
    assert fits(body, operation["requestBody"]["content"]["application/json"]["schema"]) == (status == "200")
    assert str(reply.status_code) == status
    assert fits(reply.json(), operation["responses"][status]["content"]["application/json"]["schema"])
