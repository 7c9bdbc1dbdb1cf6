"""The OpenAPI document. FastAPI writes it, but for the bodies, which routes read and bound themselves."""

from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import Field
from pydantic.json_schema import models_json_schema
from starlette.routing import BaseRoute

from antiphon.protocol.info import Option
from antiphon.server.schemas.fields import Fields, Json
from antiphon.server.schemas.messages import ProcessorOptions

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
JSON, FORM, EVENTS = "application/json", "multipart/form-data", "text/event-stream"
_ABOUT = "Replies have OpenAI's shapes. WebSockets, such as /v1/realtime, are not described here."
_REFERENCE = "#/components/schemas/{model}"
_FAILURES = {
    "400": "The request is invalid, or past a limit",
    "401": "The key is missing or wrong",
    "403": "The page's origin is not allowed",
    "404": "There is no such model or object",
    "413": "The body is too large",
    "429": "The server is overloaded: see Retry-After",
    "503": "The model is loading, restarting or out of memory, or the server is stopping: see Retry-After",
}


class _ErrorDetails(Fields):
    message: str
    type: str
    param: str | None
    code: str | int = Field(description="The status, under --omni")


class _ErrorReply(Fields):
    error: _ErrorDetails


def takes(body: type[Fields], *media_types: str) -> Callable[[Endpoint], Endpoint]:
    """States the class that a route reads its body with."""

    def noting(endpoint: Endpoint) -> Endpoint:
        vars(endpoint).update(body=body, media_types=media_types or [JSON])
        return endpoint

    return noting


def gives(keys: str = "", *media_types: str, status: int = 200) -> dict[int | str, Json]:
    """A route's `responses`: the keys that its JSON always has, and what else it may send."""
    content = {JSON: {"schema": {"type": "object", "required": keys.split()}}} if keys else {}
    return {status: {"content": content | {kind: {} for kind in media_types}}}


def _schemas(bodies: Iterable[type[Fields]], options: Sequence[Option]) -> Json:
    wanted: list[Any] = [(body.taking(options), "validation") for body in bodies]
    return models_json_schema(wanted, ref_template=_REFERENCE)[1]["$defs"]


def _content(body: type[Fields], media_types: Iterable[str]) -> Json:
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    return {"content": {kind: {"schema": schema} for kind in media_types}}


def document(routes: Sequence[BaseRoute], options: Sequence[Option]) -> Json:
    """`options` are the served model's own fields."""
    written = get_openapi(title="Antiphon", version=version("antiphon"), description=_ABOUT, routes=routes)
    failures = {code: {"description": why} | _content(_ErrorReply, [JSON]) for code, why in _FAILURES.items()}
    bodies: list[type[Fields]] = [_ErrorReply]
    shown = (route for route in routes if isinstance(route, APIRoute) and route.include_in_schema)
    for route, method in ((each, method) for each in shown for method in each.methods or ()):
        operation, stated = written["paths"][route.path_format][method.lower()], vars(route.endpoint)
        operation["responses"].pop("422", None)  # FastAPI's own refusal, which no route gives
        operation["responses"] |= failures
        if body := stated.get("body"):
            operation["requestBody"] = {"required": True} | _content(body, stated["media_types"])
            bodies.append(body)
    components = {
        "schemas": _schemas(bodies, options) | _schemas([ProcessorOptions], options),
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    return written | {"components": components, "security": [{"key": []}, {}]}
