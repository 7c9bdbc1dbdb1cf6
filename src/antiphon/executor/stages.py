"""A model's later stages. Its code calls one in the same way whether that runs here or on another worker."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol, TypeVar

from antiphon.engine.scope import Scope
from antiphon.engine.stream import Item, Sink
from antiphon.executor.messages import WINDOW, Cancel, Ended, More, Submit, Taken
from antiphon.logs import REQUEST_ID
from antiphon.protocol.config import Placement
from antiphon.protocol.events import Event

Opening = TypeVar("Opening", contravariant=True)
Input = TypeVar("Input", contravariant=True)


class Stage(Protocol[Opening, Input]):
    """Reads its inputs as they come, sends events to the client, and returns plain data.

    Its opening and inputs are plain data or tensors, which arrive on the CPU if they have travelled. An
    input may also be a `Kv`, which the caller gives away: the stage then has a `scheduler` to take it in.
    """

    async def __call__(
        self, scope: Scope, opening: Opening, inputs: AsyncIterator[Input], out: Sink[Event], /
    ) -> Any: ...

    async def warm_up(self, scope: Scope) -> None:
        """For a worker that lacks the stage before."""


async def given(*items: Item) -> AsyncIterator[Item]:
    """Inputs that are all at hand."""
    for item in items:
        yield item


class _StageCall:
    def __init__(self) -> None:
        self.ended: asyncio.Future[Ended] = asyncio.get_running_loop().create_future()
        self.taken = 0
        self.has_room = asyncio.Event()


class Calls:
    """A worker's calls to stages elsewhere. The API process chooses the replica."""

    def __init__(self, post: Callable[[object], None]) -> None:
        self._post = post
        self._calls: dict[int, _StageCall] = {}

    def receive(self, message: Taken | Ended) -> None:
        if call := self._calls.get(message.request_id):
            if isinstance(message, Taken):
                call.taken = max(call.taken, message.count)  # A replica that takes over counts from 0.
                call.has_room.set()
            elif not call.ended.done():
                call.ended.set_result(message)

    async def make(
        self, caller: int, out: Sink[Any], stage: int, scope: Scope, opening: Any, inputs: AsyncIterator[Any]
    ) -> Any:
        """Inputs wait in `out` behind the caller's own events, so speech cannot overtake its text."""
        from antiphon.executor.payloads import pack  # Imports torch.

        call_id = -1 - secrets.randbits(62)  # The API process counts up from 0.
        pickled = pack((opening, scope.cache_salt, scope.is_heard, scope.is_small))
        call = self._calls[call_id] = _StageCall()
        self._post(Submit(call_id, pickled, [], REQUEST_ID.get(), stage, caller, lane=scope.lane))
        sending = asyncio.create_task(self._send(call_id, call, inputs, out))
        try:
            either: list[asyncio.Future[Any]] = [sending, call.ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
            ended = await call.ended
        finally:
            del self._calls[call_id]
            self._post(Cancel(call_id))
            sending.cancel()
            await asyncio.wait([sending])
        if ended.error:
            raise ended.error
        return ended.result

    async def _send(self, call_id: int, call: _StageCall, inputs: AsyncIterator[Any], out: Sink[Any]) -> None:
        from antiphon.executor.payloads import pack_input

        sent = 0
        async for item in inputs:
            await out.send(More(call_id, await pack_input(item)))
            sent += 1
            while sent - call.taken >= WINDOW:
                call.has_room.clear()
                await call.has_room.wait()
        await out.send(More(call_id, None))


class Elsewhere:
    """Stands for a stage on other workers. Its events reach the client without coming back here."""

    def __init__(self, number: int) -> None:
        self._number = number

    async def __call__(self, scope: Scope, opening: Any, inputs: AsyncIterator[Any], out: Sink[Event]) -> Any:
        if scope.call_elsewhere:
            return await scope.call_elsewhere(self._number, scope, opening, inputs)
        async for _ in inputs:  # A rehearsal, which the other workers do for themselves
            pass

    async def warm_up(self, scope: Scope) -> None:
        pass


class Stages:
    """The later stages of one worker."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.own: dict[int, Stage[Any, Any]] = {}

    def reach(self, number: int, load: Callable[[], Stage[Opening, Input]]) -> Stage[Opening, Input]:
        """What to call for this stage. It is loaded only where it has been placed."""
        if self._placement.holds(number) and number not in self.own:
            self.own[number] = load()
        return self.at(number)

    def at(self, number: int) -> Stage[Any, Any]:
        is_here = number in self.own and number not in self._placement.routed
        return self.own[number] if is_here else Elsewhere(number)

    def unrehearsed(self) -> list[Stage[Any, Any]]:
        """Those that no stage of this worker calls directly."""
        placement = self._placement
        return [
            each for at, each in self.own.items() if not placement.holds(at - 1) or at in placement.routed
        ]
