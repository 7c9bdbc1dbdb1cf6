"""The beta dialect and vLLM-Omni's turn mode, as translations of GA's events."""

from functools import reduce

from antiphon.protocol.config import ModelInfo
from antiphon.protocol.parts import INPUT_RATE, OUTPUT_RATE
from antiphon.server.realtime.settings import FLAT_NAMES, FORMAT_NAMES
from antiphon.server.schemas.fields import Json

_BETA_FORMATS = {new: old for old, new in FORMAT_NAMES.items()}


class Dialect:
    """GA, which needs no translation."""

    def inward(self, event: Json) -> list[Json]:
        return [event]

    def outward(self, event: Json) -> list[Json]:
        return [event]

    def repeats(self) -> list[Json]:
        """What to send a client that has stayed silent for a while."""
        return []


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
            flat[name] = _BETA_FORMATS[parent[last]["type"]] if last == "format" else parent[last]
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


class TurnMode(Dialect):
    """Each turn stands alone: sound until a final commit, then the answer, which it calls a transcription."""

    def __init__(self, info: ModelInfo, may_be_old: bool) -> None:
        self._answers = bool(info.max_model_len)  # If not, the transcription really is one.
        self._has_audio = False
        self._item_ids: set[str] = set()
        self._may_be_old = may_be_old
        self._audio_events: list[Json] = []  # Of the last answer, for `repeats`

    @staticmethod
    def is_chosen_by(event: Json) -> bool:
        return event.get("type") == "session.update" and "model" in event and "session" not in event

    def repeats(self) -> list[Json]:
        """Clients of earlier releases wait for `response.audio.*`, and say nothing to set them apart.

        Both names at once would double the sound for the many that take either.
        """
        if not self._has_ended_unheard():
            return []
        events, self._audio_events = self._audio_events, []
        return [event | {"type": event["type"].replace(".output_audio", ".audio")} for event in events]

    def _has_ended_unheard(self) -> bool:
        return bool(self._audio_events) and self._audio_events[-1]["type"].endswith(".done")

    def inward(self, event: Json) -> list[Json]:
        if self._has_ended_unheard():  # It goes on, so it knows the present names.
            self._may_be_old, self._audio_events = False, []
        if self.is_chosen_by(event):
            session = (
                {"sample_rate_hz": INPUT_RATE}
                | event
                | {"type": None, "turn_detection": None, "auto_response": False}
            )
            return [{"type": "session.update", "session": session}]
        if event.get("type") != "input_audio_buffer.commit":
            return [event]
        if not event.get("final"):
            return []
        forgetting = [{"type": "conversation.item.delete", "item_id": each} for each in self._item_ids]
        return [event, *forgetting, *([{"type": "response.create"}] if self._answers else [])]

    def outward(self, event: Json) -> list[Json]:
        events = self._translate(event)
        if self._may_be_old:
            self._audio_events += (each for each in events if ".output_audio." in each["type"])
        return events

    def _translate(self, event: Json) -> list[Json]:
        match event["type"]:
            case "session.created":
                return [event]
            case "conversation.item.added":
                self._item_ids.add(event["item"]["id"])
            case "conversation.item.deleted":
                self._item_ids.discard(event["item_id"])
            case "error" | "conversation.item.input_audio_transcription.failed":
                return [_plain_error(event["error"])]
            case "conversation.item.input_audio_transcription.completed" if not self._answers:
                return [
                    _text_delta(event["transcript"]),
                    {"type": "transcription.done", "text": event["transcript"]},
                ]
            case "response.created":
                self._has_audio, self._audio_events = False, []
            case "response.output_audio_transcript.delta" | "response.output_text.delta" if event["delta"]:
                return [_text_delta(event["delta"])]
            case "response.output_audio.delta":
                self._has_audio = True
                return [
                    {
                        "type": event["type"],
                        "audio": event["delta"],
                        "format": "pcm16",
                        "sample_rate_hz": OUTPUT_RATE,
                    }
                ]
            case "response.done":
                return [
                    _ending(event["response"]),
                    {"type": "response.output_audio.done", "has_audio": self._has_audio},
                ]
        return []


def _text_delta(text: str) -> Json:
    return {"type": "transcription.delta", "delta": text}


def _plain_error(error: Json) -> Json:
    return {"type": "error", "error": error["message"], "code": error["code"]}


def _ending(response: Json) -> Json:
    if response["status"] == "failed":
        return _plain_error(response["status_details"]["error"])
    parts = [part for item in response["output"] for part in item.get("content", ())]
    names = {
        "prompt_tokens": "input_tokens",
        "completion_tokens": "output_tokens",
        "total_tokens": "total_tokens",
    }
    return {
        "type": "transcription.done",
        "text": "".join(part.get("text") or part.get("transcript", "") for part in parts),
        "usage": {name: response["usage"][ours] for name, ours in names.items()},
    }
