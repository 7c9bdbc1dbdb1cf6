"""How a conversation behaves otherwise in vLLM-Omni's duplex protocol, beyond the names of its events."""

from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.parts import Samples
from antiphon.server.realtime.conversation import Conversation
from antiphon.server.realtime.duplex.handler import DuplexHandler, camera_frame
from antiphon.server.realtime.duplex.overlap import Hints, OverlapHandler
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.settings import Settings
from antiphon.server.schemas.fields import Json, Name
from antiphon.server.service import Service


class OmniSettings(Settings):
    sliding_window_mode: Name | None = "off"  # Its clients ask for their window.

    def _wants_duplex(self) -> bool:
        return True

    def _interrupts_by_default(self, service: Service) -> bool:
        return True

    def first_item_id(self, response_id: str) -> str:
        """Its clients work this id out for themselves."""
        return f"item_{response_id}"


class _OmniTurnHandler(OverlapHandler):
    """For a model that takes turns. Of overlapping sound, only the client's own word is acted on."""

    async def obey(self, event: Json) -> bool:
        return self._echo_signal(event, is_speaking=False) or await super().obey(event)

    async def append(self, samples: Samples, rate: int, event: Json) -> None:
        hints = Hints.read(event)
        is_judged = (hints.action or hints.force_barge_in) and not hints.video_frames  # Those are refused.
        if not is_judged or self._admits(hints, True, 1000 * len(samples) / rate):
            await super().append(samples, rate, event)

    async def commit(self, event: Json) -> None:
        settings = self._session.settings
        is_asked = Hints.read(event).response_create or settings.auto_response
        self._turns.commit(is_answered=is_asked and settings.type != "transcription")


class _OmniDuplexHandler(DuplexHandler):
    """It tells of speech even without turn detection, and answers no typed message."""

    _heard_ms, _is_speaking = 0.0, False

    async def obey(self, event: Json) -> bool:
        self._is_speaking &= event["type"] != "input_audio_buffer.clear"
        return self._echo_signal(event, self._is_speaking) or await super().obey(event)

    def notice(self, item: Item) -> None:
        super().notice(item)
        if camera_frame(item):
            self._typed = None

    def _notice_sound(self, is_speech: bool, seconds: float) -> None:
        if is_speech and not self._is_speaking and not self._session.settings.audio.input.turn_detection:
            self._is_speaking = True
            self._announce("speech_started", audio_start_ms=round(self._heard_ms))
        self._heard_ms += 1000 * seconds

    async def commit(self, event: Json) -> None:
        if self._is_speaking:
            self._is_speaking = False
            self._announce("speech_stopped", audio_end_ms=round(self._heard_ms))
        await super().commit(event)

    def _announce(self, change: str, **moment: int) -> None:
        self._session.emit(f"input_audio_buffer.{change}", **moment, item_id=self._turns.item_id)

    async def _respond(self, given: Json) -> bool:
        if self._follows_typing:
            self._typed = None
            message = "A duplex conversation answers sound: text goes in `initial_user_text`."
            raise InvalidRequest(message, code="text_only_turn_unsupported")
        return await super()._respond(given)


class OmniConversation(Conversation):
    _settings_type = OmniSettings
    _turn_handler, _duplex_handler = _OmniTurnHandler, _OmniDuplexHandler
    _withheld = frozenset()
