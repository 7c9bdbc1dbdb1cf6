"""vLLM-Omni's turn mode."""

from antiphon.protocol.info import ModelInfo, Task
from antiphon.protocol.parts import INPUT_RATE
from antiphon.server.realtime.dialects.openai import Dialect, encoded
from antiphon.server.schemas.fields import Json


class TurnMode(Dialect):
    """Each turn stands alone: sound until a final commit, then the answer, which it calls a transcription."""

    def __init__(self, info: ModelInfo) -> None:
        self._answers = info.does(Task.GENERATE)  # If not, the transcription really is one.
        self._has_audio = False
        self._item_ids: set[str] = set()

    @staticmethod
    def is_chosen_by(event: Json) -> bool:
        return event.get("type") == "session.update" and "model" in event and "session" not in event

    def inward(self, event: Json) -> list[Json]:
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
                self._has_audio = False
            case "response.output_audio_transcript.delta" | "response.output_text.delta" if event["delta"]:
                return [_text_delta(event["delta"])]
            case "response.output_audio.delta":
                self._has_audio = True
                sound = {"audio": encoded(event["delta"]), "sample_rate_hz": event["delta"].rate}
                return [{"type": event["type"], "format": "pcm16"} | sound]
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
