"""What a client's sound and items mean while the model takes turns."""

from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.parts import Samples
from antiphon.server.realtime.input.turns import Turns
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.output.responder import Responder
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Settings
from antiphon.server.schemas.fields import Json


class InputHandler:
    """A conversation has one at a time, chosen by its settings. Other modes extend this one."""

    answers_items = True  # The model's context is made of the items, so a turn's end may start a response.

    def __init__(self, session: Session, responder: Responder, turns: Turns) -> None:
        self._session, self._responder, self._turns = session, responder, turns

    async def obey(self, event: Json) -> bool:
        """It sees each event first. False leaves the event to the conversation."""
        return False

    def admit(self, settings: Settings) -> None:
        """Refuse settings that can no longer take effect."""

    def notice(self, item: Item) -> None:
        """The client has made this item itself."""

    async def hear(self, samples: Samples, rate: int) -> None:
        """From a microphone that never stops. Without turn detection, only the latest sound is kept."""
        await self._turns.hear(samples, rate)

    async def append(self, samples: Samples, rate: int, event: Json) -> None:
        if event.get("video_frames"):
            message = "`video_frames` needs a duplex conversation: send a picture as an item."
            raise InvalidRequest(message, "video_frames", "unsupported_parameter")
        self._turns.check_room(len(samples) / rate)
        await self._turns.hear(samples, rate)

    async def commit(self, event: Json) -> None:
        self._turns.commit()
