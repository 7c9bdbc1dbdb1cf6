"""vLLM-Omni's duplex protocol, as a translation of GA's events."""

from typing import Any

import numpy as np

from antiphon.media.encode import encode_audio
from antiphon.media.fetch import decode_base64
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.info import ModelInfo
from antiphon.protocol.parts import Samples
from antiphon.server.realtime.dialects.openai import BETA_FORMATS, encoded
from antiphon.server.realtime.outbox import AudioChunk
from antiphon.server.realtime.settings import Settings
from antiphon.server.replies.speech import to_base64
from antiphon.server.schemas.fields import Json, blaming

_FLOAT, _WAV = "pcm_f32le", "wav"
_SPECIAL_FORMATS = {"input": _FLOAT, "output": _WAV}
_ITEM_EVENTS = [f"conversation.item.{verb}" for verb in ("create", "delete", "truncate", "retrieve")]
_SIGNALLED = {"playback_ack": "playback.ack"} | {
    kind: kind for kind in ("barge_in", "input.cancel", "response.cancel", "session.update", *_ITEM_EVENTS)
}
_FOLLOW_THEIR_ITEM = ("input_audio_buffer.committed", "response.output_item.added")


def _capabilities(info: ModelInfo) -> Json:
    takes_turns = not info.is_duplex
    return ({} if takes_turns else {"implementation_level": "model_native_duplex"}) | {
        "supports_input_append": True,
        "supports_barge_in": True,
        "supports_session_resume": True,
        "supports_turn_commit_only": takes_turns,
        "supports_text_only_turn": takes_turns,
        "supports_image_input": takes_turns and bool(info.sight),
        "chunk_period_ms": 1000,
    }


def _from_floats(audio: str) -> Samples:
    with blaming("audio"):
        if len(data := decode_base64(audio)) % 4:
            raise InvalidRequest("The audio does not hold whole 32-bit samples.")
    return np.nan_to_num(np.frombuffer(data, "<f4")).clip(-1, 1)


def _unwrapped(signal: Json) -> Json:
    """A `turn.signal` may carry an ordinary event."""
    kind, payload = signal.get("event"), signal.get("payload")
    if not isinstance(kind, str) or kind not in _SIGNALLED:
        return signal
    payload = payload if isinstance(payload, dict) else {}
    return (
        signal | ({"session": payload} if kind == "session.update" else payload) | {"type": _SIGNALLED[kind]}
    )


class DuplexDialect:
    """Floats and WAV are its own formats. To the conversation, both are `audio/pcm`."""

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._spoken_ms = 0.0  # In this response
        self._is_special = dict.fromkeys(_SPECIAL_FORMATS, False)
        self._asked: dict[str, bool] = {}
        self._sends_wav = False  # As the client was last told
        self._held: list[Json] = []

    def session(self, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        session: Json = dict(given)
        for name, special in _SPECIAL_FORMATS.items():
            side = session["audio"].get(name) if isinstance(session.get("audio"), dict) else None
            if (format := session.get(f"{name}_audio_format")) is not None:
                self._asked[name] = format == special
                session[f"{name}_audio_format"] = "pcm16" if format == special else format
            if isinstance(side, dict) and "sample_rate_hz" in side and "format" not in side:
                rated = side | {"format": {"rate": side["sample_rate_hz"]}}
                session["audio"] = session["audio"] | {name: rated}
        return session

    def accept(self) -> None:
        """The last event was obeyed, so the formats that it asked for now hold."""
        self._is_special |= self._asked

    def _format(self, side: str, encoding: str) -> str:
        return (
            _SPECIAL_FORMATS[side]
            if self._is_special[side] and encoding == "audio/pcm"
            else BETA_FORMATS[encoding]
        )

    def inward(self, event: Json, settings: Settings) -> list[Json]:
        self._asked, event = {}, _unwrapped(event) if event.get("type") == "turn.signal" else event
        match event.get("type"):
            case "session.update":
                return [event | {"session": self.session(event.get("session"))}]
            case "input.commit":
                return [{"response_create": True} | event | {"type": "input_audio_buffer.commit"}]
            case "input.cancel":
                return [event | {"type": "barge_in"}, {"type": "input_audio_buffer.clear"}]
            case "input.text.append":
                place = "`initial_user_text`" if self._info.is_duplex else "an item"
                message = f"A duplex conversation hears sound: text goes in {place}."
                raise InvalidRequest(message, "type", "native_text_append_unsupported")
            case "input_audio_buffer.append" if event.get("video_frames") and not event.get("audio"):
                return [event | {"audio": ""}]  # So that the frames are blamed
            case "input_audio_buffer.append" if isinstance(event.get("audio"), str):
                usual = self._format("input", settings.audio.input.format.type)
                format = event.get("format") or event.get("input_audio_format") or usual
                is_linear = usual in ("pcm16", _FLOAT)
                if format == _FLOAT and is_linear:
                    return [event | {"audio": _from_floats(event["audio"])}]
                if format != usual and not (is_linear and format in ("pcm16", "pcm_s16le", "s16le")):
                    raise InvalidRequest(f"The session's input format is {usual}.", "format")
        return [event]

    def outward(self, event: Json) -> list[Json]:
        held, self._held = self._held, []
        if event["type"] in _FOLLOW_THEIR_ITEM:
            self._held = [event]
            return held
        if event["type"] == "conversation.item.added":
            return [event, event | {"type": "conversation.item.created"}, *held]
        return [*held, *self._extended(event)]

    def _extended(self, event: Json) -> list[Json]:
        match event["type"]:
            case "session.created" | "session.updated" if event["session"]["type"] != "transcription":
                session = event["session"]
                heard, spoken = (session["audio"][side]["format"] for side in ("input", "output"))
                self._sends_wav = self._is_special["output"]
                flat = {
                    "modalities": sorted({"text", *session["output_modalities"]}),
                    "input_audio_format": self._format("input", heard["type"]),
                    "output_audio_format": self._format("output", spoken["type"]),
                    "capabilities": _capabilities(self._info),
                }
                return [event | {"session": session | flat}]
            case "response.output_audio.delta":
                return [event | self._sound(event["delta"])]
            case "response.created":
                self._spoken_ms = 0.0
                return [event | {"response_id": event["response"]["id"]}]
            case "response.done":
                limits = {"type": "rate_limits.updated", "event_id": event["event_id"], "rate_limits": []}
                return [event | {"response_id": event["response"]["id"]}, limits]
            case "error" if event["error"]["code"] == "input_audio_buffer_commit_empty":
                return [event | {"error": event["error"] | {"code": "input_audio_buffer_empty"}}]
        return [event]

    def _sound(self, chunk: AudioChunk) -> Json:
        is_wav = self._sends_wav and chunk.encoding == "audio/pcm"
        self._spoken_ms += 1000 * len(chunk.samples) / chunk.rate
        return {
            "delta": to_base64(encode_audio(chunk.samples, _WAV, chunk.rate)) if is_wav else encoded(chunk),
            "format": _WAV if is_wav else BETA_FORMATS[chunk.encoding],
            "sample_rate_hz": chunk.rate,
            "metadata": {"model_speak": True, "audio_duration_ms": round(self._spoken_ms)},
        }
