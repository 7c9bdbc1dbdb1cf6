"""Sound that comes while the model has the floor, and what vLLM-Omni's clients are told of turns."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from antiphon.protocol.duplex import Unit
from antiphon.server.realtime.input.handler import InputHandler
from antiphon.server.schemas.fields import Fields, Json, Name

Action = Literal["barge_in", "listen", "drop"]
_ACTIONS: dict[str, Action] = {
    **dict.fromkeys(("barge_in", "interrupt", "cancel"), "barge_in"),
    **dict.fromkeys(("listen", "continue", "continue_output", "ack"), "listen"),
    **dict.fromkeys(("drop", "ignore", "silence"), "drop"),
}
_SIGNALLED_STATES = {
    "user_started": "user_speaking",
    "user_committed": "user_committed",
    "assistant_started": "assistant_generating",
    "assistant_done": "idle",
}


class Hints(Fields):
    """What an append or a commit may carry beside its sound."""

    unsupported = {"max_slice_nums": ()}  # noqa: RUF012

    is_speech: bool | None = None
    force_listen: bool = False
    force_barge_in: bool = False
    overlap_action: Name = Field(
        "", pattern=f"^({'|'.join(_ACTIONS)}|)$", validation_alias=AliasChoices("overlap_action", "overlap")
    )
    video_frames: Any = None
    response_create: bool = False

    @property
    def action(self) -> Action | None:
        return _ACTIONS.get(self.overlap_action)


class _Signal(Fields):
    event: str = Field(min_length=1, max_length=100)


class OverlapHandler(InputHandler):
    """Lets the client take the floor from the model."""

    async def obey(self, event: Json) -> bool:
        session = self._session
        match event["type"]:
            case "barge_in":
                self._turns.leave_unanswered()
                self._responder.interrupt("barge_in")
            case "output_audio_buffer.clear" if not session.player:
                answered = [item.response_id for item in session.history.items if item.response_id]
                self._responder.interrupt("client_cancelled")
                session.emit("output_audio_buffer.cleared", response_id=answered[-1] if answered else "")
            case _:
                return False
        return True

    @property
    def _yields(self) -> bool:
        """With turn detection, it is the detector that interrupts."""
        settings = self._session.settings
        return settings.overlap_policy == "barge_in_on_speech" and not settings.audio.input.turn_detection

    def _admits(self, hints: Hints, is_speech: bool, milliseconds: float) -> bool:
        """Judges an append as it arrives. False if its sound is to be dropped."""
        if hints.action:
            return self._decide(hints.action, "client_overlap_action", milliseconds)
        if hints.force_barge_in:
            return self._decide("barge_in", "client_force_barge_in", milliseconds)
        if self._session.settings.auto_response:
            return True
        if is_speech and self._yields:
            return self._decide("barge_in", "policy_barge_in_on_speech", milliseconds)
        return self._decide("listen", "policy_listen_only" if is_speech else "silence_or_noise", milliseconds)

    def _judge(self, unit: Unit) -> None:
        """When the model comes to the unit, and not when it arrives, so that its pace changes nothing."""
        if self._yields and self._session.settings.auto_response and not unit.is_aside:
            if unit.is_speech:
                self._decide("barge_in", "barge_in_on_speech", 1000)
            else:
                self._decide("listen", "auto_response_continuous", 1000)

    def _decide(self, action: Action, reason: str, milliseconds: float) -> bool:
        if not (self._responder.current or self._responder.unplayed):
            return True
        decision = {"policy": self._session.settings.overlap_policy, "action": action, "reason": reason}
        self._tell("overlap.decision", **decision, metadata=decision | {"duration_ms": round(milliseconds)})
        if action == "barge_in":
            self._responder.interrupt("barge_in")
        return action != "drop"

    def _echo_signal(self, given: Json, is_speaking: bool) -> bool:
        """Echoes a client's own idea of whose turn it is. The model still decides. False for other events."""
        if given["type"] != "turn.signal":
            return False
        event, responder = _Signal.read(given).event, self._responder
        state = "assistant_playing" if responder.unplayed else "user_speaking" if is_speaking else "idle"
        state = _SIGNALLED_STATES.get(event, "assistant_generating" if responder.current else state)
        self._tell("turn.event", event=event, turn_state=state)
        return True

    def _tell(self, kind: str, **fields: Any) -> None:
        self._session.emit(kind, session_id=self._session.id, epoch=self._responder.interruptions, **fields)
