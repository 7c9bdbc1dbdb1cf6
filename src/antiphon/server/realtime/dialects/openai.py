"""OpenAI's two dialects, GA and beta."""

from functools import reduce

from antiphon.media.raw import encode_raw
from antiphon.server.realtime.outbox import AudioChunk
from antiphon.server.realtime.settings import FLAT_NAMES, FORMAT_NAMES
from antiphon.server.replies.speech import to_base64
from antiphon.server.schemas.fields import Json

BETA_FORMATS = {new: old for old, new in FORMAT_NAMES.items()}


def encoded(chunk: AudioChunk) -> str:
    return to_base64(encode_raw(chunk.samples, chunk.encoding))


class Dialect:
    """GA, which needs only its audio encoded."""

    def inward(self, event: Json) -> list[Json]:
        return [event]

    def outward(self, event: Json) -> list[Json]:
        if event["type"] == "response.output_audio.delta":
            return [event | {"delta": encoded(event["delta"])}]
        return [event]


def _beta_item(item: Json) -> Json:
    if "content" not in item:
        return item
    return item | {
        "content": [part | {"type": part["type"].removeprefix("output_")} for part in item["content"]]
    }


def _flat(nested: Json) -> Json:
    """A session or a response. Beta's `model` can hold only OpenAI's names."""
    flat = {
        name: value
        for name, value in nested.items()
        if name not in ("audio", "output_modalities", "model", "type")
    }
    for name, path in FLAT_NAMES.items():
        *parents, last = path.split(".")
        if last in (parent := reduce(lambda values, step: values.get(step, {}), parents, nested)):
            flat[name] = BETA_FORMATS[parent[last]["type"]] if last == "format" else parent[last]
    if flat.get("modalities") == ["audio"]:
        flat["modalities"] = ["text", "audio"]
    if isinstance(flat.get("tool_choice"), dict):
        flat["tool_choice"] = "required"
    return flat | ({"output": list(map(_beta_item, flat["output"]))} if "output" in flat else {})


class Beta(Dialect):
    def inward(self, event: Json) -> list[Json]:
        if event.get("type") == "transcription_session.update" and isinstance(event.get("session"), dict):
            return [
                event | {"type": "session.update", "session": event["session"] | {"type": "transcription"}}
            ]
        return [event]

    def outward(self, event: Json) -> list[Json]:
        [event] = super().outward(event)
        kind = event["type"].replace(".output_audio", ".audio").replace(".output_text", ".text")
        if kind == "conversation.item.done":
            return []
        beta = event | {"type": kind.replace("conversation.item.added", "conversation.item.created")}
        for name, translate in (("item", _beta_item), ("session", _flat), ("response", _flat)):
            if name in event:
                beta[name] = translate(event[name])
        if kind == "session.updated" and event["session"]["type"] == "transcription":
            beta["type"] = "transcription_session.updated"
            beta["session"]["client_secret"] = {"value": "", "expires_at": 0}  # The SDK's type requires one.
        return [beta]
