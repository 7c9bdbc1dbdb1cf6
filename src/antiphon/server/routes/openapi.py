"""The OpenAPI document. Routes read their own bodies, so this names the classes that they read them with."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from antiphon.server.middleware.auth import OPEN_PATHS
from antiphon.server.realtime.settings import Settings
from antiphon.server.routes import batches, calls, completions, speech
from antiphon.server.routes import transcriptions as transcription
from antiphon.server.routes import voices as voice_routes
from antiphon.server.routes.responses import items
from antiphon.server.routes.responses.body import ResponseBody
from antiphon.server.schemas import fields, messages
from antiphon.server.schemas import tools as functions
from antiphon.server.schemas.chat import ChatBody
from antiphon.server.schemas.fields import Fields, Json
from antiphon.server.schemas.images import ImageBody

router = APIRouter()
_JSON, _FORM, _EVENTS = "application/json", "multipart/form-data", "text/event-stream"


class _Problem(Fields):
    message: str
    type: str
    param: str | None
    code: str | int = Field(description="The status, under --omni")


class _Error(Fields):
    error: _Problem


class _Tool(Fields):
    type: Literal["function"]
    function: functions._Function


class _ChatBatch(ChatBody):
    messages: list[list[messages._Message]]


class _Recording(transcription._Form):
    file: bytes


class _Voice(voice_routes._Upload):
    audio_sample: bytes


class _Reasoning(items._Reasoning):
    type: Literal["reasoning"]


class _Call(items._Call):
    type: Literal["function_call"]


class _Result(items._Result):
    type: Literal["function_call_output"]


class _Reference(Fields):
    type: Literal["item_reference"] = "item_reference"
    id: str


class _Offer(Fields):
    sdp: str
    session: str = Field("{}", description="The session's settings, as JSON")


# Fields that are read in a second step, for better messages or to count them first
_STAGES, _CONTENT = list[fields._StageFields], str | list[items._Part]
_INNER: dict[tuple[type, str], Any] = {
    (ChatBody, "messages"): list[messages._Message],
    (ChatBody, "tools"): list[_Tool],
    (ChatBody, "sampling_params_list"): _STAGES,
    (completions._Body, "sampling_params_list"): _STAGES,
    (messages._Message, "content"): str | list[messages._Part] | None,
    (messages._Message, "tool_calls"): list[messages._Call],
    (ResponseBody, "input"): str | list[items._Message | _Reasoning | _Call | _Result | _Reference],
    (items._Message, "content"): _CONTENT,
    (_Result, "output"): _CONTENT,
    (batches._SpeechBatch, "items"): list[speech.SpeechItem],
    (calls.ClientSecretBody, "session"): Settings,
}


@dataclass(frozen=True)
class _Route:
    summary: str
    keys: str = ""  # That its JSON reply always has
    body: type | None = None
    takes: tuple[str, ...] = (_JSON,)
    also_gives: tuple[str, ...] = ()
    status: str = "200"


_ANSWER, _TEXTS = "id object created model choices usage", (_EVENTS, "text/plain", "text/vtt")
_PICTURES = _EVENTS, "image/*", "application/zip"
ROUTES = {
    "get /health": _Route("Whether a request would be served now", "status"),
    "get /metrics": _Route("Prometheus metrics", also_gives=("text/plain",)),
    "get /v1/models": _Route("List the model's names", "object data"),
    "get /v1/models/{name}": _Route("Describe the model", "id object created owned_by max_model_len"),
    "post /v1/chat/completions": _Route("Answer a conversation", _ANSWER, ChatBody, also_gives=(_EVENTS,)),
    "post /v1/chat/completions/batch": _Route("Answer several conversations", _ANSWER, _ChatBatch),
    "post /v1/completions": _Route(
        "Continue a raw prompt", _ANSWER, completions._Body, also_gives=(_EVENTS,)
    ),
    "post /v1/responses": _Route(
        "Create a response", "id status output", ResponseBody, also_gives=(_EVENTS,)
    ),
    "get /v1/responses/{response_id}": _Route("Read a stored response", "id status output"),
    "delete /v1/responses/{response_id}": _Route("Delete a stored response", "id deleted"),
    "post /v1/images/generations": _Route("Draw", "created data", ImageBody, also_gives=_PICTURES),
    "post /v1/images/edits": _Route("Edit pictures", "created data", ImageBody, (_JSON, _FORM), _PICTURES),
    "post /v1/audio/speech": _Route("Read text aloud", body=speech._Body, also_gives=(_EVENTS, "audio/*")),
    "post /v1/audio/speech/batch": _Route("Read several texts aloud", "id results", batches._SpeechBatch),
    "get /v1/audio/voices": _Route("List the voices", "voices uploaded_voices"),
    "post /v1/audio/voices": _Route("Save a voice to imitate", "id name voice", _Voice, (_FORM,)),
    "delete /v1/audio/voices/{name}": _Route("Delete a saved voice", "success"),
    "post /v1/audio/transcriptions": _Route("Transcribe a recording", "text", _Recording, (_FORM,), _TEXTS),
    "post /v1/audio/translations": _Route(
        "Put a recording into English", "text", _Recording, (_FORM,), _TEXTS
    ),
    "post /v1/realtime/client_secrets": _Route(
        "Make a short-lived key", "value expires_at", calls.ClientSecretBody
    ),
    "post /v1/realtime/calls": _Route(
        "Begin a WebRTC call", "", _Offer, (_FORM,), ("application/sdp",), "201"
    ),
    "post /v1/realtime/calls/{call_id}/hangup": _Route("End a call"),
}
_FAILURES = {
    "400": "The request is invalid, or past a limit",
    "401": "The key is missing or wrong",
    "403": "The page's origin is not allowed",
    "404": "There is no such model or object",
    "413": "The body is too large",
    "429": "The server is overloaded: see Retry-After",
    "503": "The model is loading, restarting or out of memory, or the server is stopping: see Retry-After",
}


class _Schemas(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        words = re.findall("[A-Za-z0-9]+", name.removeprefix("antiphon.server."))
        return "".join(word[0].upper() + word[1:] for word in words)


def _operation(path: str, route: _Route, schemas: dict[Any, Json]) -> Json:
    gives: Json = {kind: {} for kind in route.also_gives}
    if route.keys:
        gives[_JSON] = {"schema": {"type": "object", "required": route.keys.split()}}
    failure = {"content": {_JSON: {"schema": schemas[_Error]}}}
    operation: Json = {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            for name in re.findall(r"\{(\w+)\}", path)
        ],
        "responses": {route.status: {"description": "Done", "content": gives}}
        | {status: {"description": why} | failure for status, why in _FAILURES.items()},
        "security": [] if OPEN_PATHS.fullmatch(path) else [{"key": []}, {}],
    }
    if route.body:
        content = {kind: {"schema": schemas[route.body]} for kind in route.takes}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


@router.get("/openapi.json")
@cache
def document() -> Json:
    bodies = (route.body for route in ROUTES.values() if route.body)
    kinds = dict.fromkeys([_Error, *bodies, *_INNER.values(), *(owner for owner, _ in _INNER)])
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    for (owner, name), inner in _INNER.items():
        shared["$defs"][schemas[owner]["$ref"].rpartition("/")[2]]["properties"][name] = schemas[inner]
    paths: Json = {}
    for line, route in ROUTES.items():
        method, path = line.split()
        paths.setdefault(path, {})[method] = _operation(path, route, schemas)
    about = "Replies have OpenAI's shapes. WebSockets, such as /v1/realtime, are not described here."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Antiphon", "version": version("antiphon"), "description": about},
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
