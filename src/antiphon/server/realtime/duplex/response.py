"""A turn that the model took by itself, as a response."""

import asyncio

from antiphon.protocol.duplex import Reaction
from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.events import Finished
from antiphon.protocol.parts import OUTPUT_RATE
from antiphon.server.realtime.output.response import Order, Response
from antiphon.server.realtime.session import Session


class DuplexResponse(Response):
    piece_seconds = 8  # More than any unit's sound, so that each is one delta

    def __init__(self, session: Session, order: Order) -> None:
        super().__init__(session, order)
        self.silent_units = 0  # That the server fed to keep it going
        self.is_cut = False  # The server has stopped doing that.
        self._reactions: asyncio.Queue[Reaction] = asyncio.Queue()
        self._shown_last = asyncio.Event()
        self._task.add_done_callback(lambda _: self._shown_last.set())

    async def add(self, reaction: Reaction) -> None:
        """Returns once it has been sent, or the response has ended. Listening ends the response."""
        self._shown_last.clear()
        self._reactions.put_nowait(reaction)
        await self._shown_last.wait()

    def fail(self, error: AntiphonError) -> None:
        if not self.done.is_set():
            self._task.cancel()
            self._finish(
                "failed", {"error": {"type": "server_error", "code": error.code, "message": error.message}}
            )

    async def _relay(self) -> Finished:
        message = self._open_message()
        self._emit("speak", message)
        while (reaction := await self._reactions.get()).decision == "speak":
            self._input_tokens += reaction.input_tokens
            self._output_tokens += len(reaction.token_ids)
            if self._speaks:
                await self._speak(self._converter.write(reaction.samples, OUTPUT_RATE), reaction.text)
            message.text += reaction.text
            self._emit(self._text_event, message, delta=reaction.text)
            if reaction.ends_turn:
                break
            self._shown_last.set()
        return Finished(0, "length" if self.is_cut else "stop")
