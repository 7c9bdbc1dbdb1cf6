"""Passes each request to a replica, and its stages' calls on to theirs. Its user holds a lock."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from antiphon.executor.affinity import Affinity, Marks
from antiphon.executor.messages import WINDOW, Cancel, Emitted, Ended, HaveRead, More, Played, Submit, Taken
from antiphon.protocol.duplex import Reaction
from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.events import AudioDelta, Started


@dataclass(eq=False)
class Line:
    """One life of a worker. What is sent on it never reaches a later one."""

    stages: tuple[int, ...]
    send: Callable[[object], None]
    legs: set["_Leg"] = field(default_factory=set)
    last_chosen: int = 0


@dataclass(eq=False)
class _Leg:
    """A request's work on one worker."""

    id: int
    stage: int
    caller: "_Leg | None"
    deliver: Callable[[Emitted | Ended], object]  # To the request's client
    marks: Marks
    replay: list[object] | None  # All that it was sent, for as long as another replica could take over
    line: Line = field(init=False)
    calls: set["_Leg"] = field(default_factory=set)
    has_started: bool = False
    read: int = 0


class Router:
    def __init__(self, copies: list[int], absence: Callable[[int], AntiphonError]) -> None:
        """`copies` counts each placed stage's replicas, and `absence` says why a stage has none up."""
        self._copies, self._absence = copies, absence
        self._lines: list[Line] = []
        self._legs: dict[int, _Leg] = {}
        self._affinity, self._turns = Affinity(), itertools.count(1)

    @property
    def is_busy(self) -> bool:
        return bool(self._legs)

    def serves(self, stage: int) -> bool:
        return any(stage in line.stages for line in self._lines)

    def add(self, line: Line) -> None:
        self._lines.append(line)

    def remove(self, lines: list[Line], error: AntiphonError) -> None:
        """Work that has shown nothing goes elsewhere, but only once: it may be what kills workers."""
        self._lines = [line for line in self._lines if line not in lines]
        for leg in sorted((leg for line in lines for leg in line.legs), key=lambda leg: leg.stage):
            if leg.id not in self._legs:  # It went with its caller.
                continue
            if leg.replay is None or not self.serves(leg.stage):
                self._end(leg, Ended(leg.id, error))
                continue
            for call in list(leg.calls):
                self.cancel(call.id)
            messages, leg.replay, leg.read = leg.replay, None, 0
            self._place(leg)
            for message in messages:
                leg.line.send(message)

    def open(
        self,
        submission: Submit,
        deliver: Callable[[Emitted | Ended], object],
        marks: Marks,
        caller: _Leg | None = None,
    ) -> None:
        stage = min(submission.stage, len(self._copies) - 1)  # Later ones go with the last that was placed.
        if not self.serves(stage):
            raise self._absence(stage)
        leg = _Leg(
            submission.request_id, stage, caller, deliver, marks, [] if self._copies[stage] > 1 else None
        )
        self._place(leg)
        self._legs[leg.id] = leg
        if caller:
            caller.calls.add(leg)
        self.pass_on(submission)

    def pass_on(self, message: Submit | More | Cancel) -> None:
        if leg := self._legs.get(message.request_id):
            leg.line.send(message)
            if leg.replay is not None:
                leg.replay.append(message)

    def cancel(self, request_id: int) -> None:
        if leg := self._legs.get(request_id):
            leg.line.send(Cancel(request_id))
            self._forget(leg)

    def note_read(self, request_id: int) -> None:
        """Each worker may be `WINDOW` events ahead of the client."""
        if leg := self._legs.get(request_id):
            leg.read += 1
            if leg.read % (WINDOW // 2) == 0:
                leg.line.send(HaveRead(request_id, WINDOW // 2))

    def receive(self, line: Line, message: object) -> None:
        """From a worker, about its own work or about a stage that it calls."""
        match message:
            case Submit(caller=int(caller_id)) if caller := self._on(line, caller_id):
                try:
                    self.open(message, caller.deliver, Marks(), caller)
                except AntiphonError as error:
                    line.send(Ended(message.request_id, error))
            case More():
                self.pass_on(message)
            case Cancel(request_id):
                self.cancel(request_id)
            case Taken(request_id) if (leg := self._on(line, request_id)) and leg.caller:
                leg.caller.line.send(message)
            case Emitted(request_id) if leg := self._on(line, request_id):
                self._emit(leg, message)
            case Ended(request_id) if leg := self._on(line, request_id):
                self._end(leg, message)

    def _on(self, line: Line, request_id: int) -> _Leg | None:
        leg = self._legs.get(request_id)
        return leg if leg and leg.line is line else None

    def _place(self, leg: _Leg) -> None:
        able = sorted((each for each in self._lines if leg.stage in each.stages), key=lambda x: x.last_chosen)
        leg.line = self._affinity.choose({line: len(line.legs) for line in able}, leg.marks)
        leg.line.last_chosen = next(self._turns)
        leg.line.legs.add(leg)

    def _emit(self, leg: _Leg, message: Emitted) -> None:
        """Every stage's events go straight to the client."""
        event = message.event
        if isinstance(event, Started):
            if leg.has_started:  # On a replica that was lost
                return self.note_read(leg.id)
            leg.has_started = True
        else:
            leg.replay, caller = None, leg.caller
            while caller:
                if isinstance(event, AudioDelta):  # The stages before it schedule by the same listener.
                    caller.line.send(Played(caller.id, len(event.samples) / event.rate))
                elif isinstance(event, Reaction):
                    caller.line.send(Played(caller.id, 1))
                caller.replay, caller = None, caller.caller
        leg.deliver(message)

    def _end(self, leg: _Leg, message: Ended) -> None:
        self._forget(leg)
        (leg.caller.line.send if leg.caller else leg.deliver)(message)

    def _forget(self, leg: _Leg) -> None:
        for call in list(leg.calls):
            self.cancel(call.id)
        if leg.caller:
            leg.caller.calls.discard(leg)
        leg.line.legs.discard(leg)
        del self._legs[leg.id]
