"""A client's word on how much of an answer it has played."""

import math

from pydantic import Field

from antiphon.protocol.errors import InvalidRequest
from antiphon.server.realtime.output.responder import Responder
from antiphon.server.realtime.session import Session
from antiphon.server.schemas.fields import Fields, Json, Name


class _Acknowledgement(Fields):
    played_ms: float = Field(ge=0)
    committed_ms: float | None = Field(None, ge=0)
    response_id: Name | None = None
    item_id: Name | None = None
    truncate: bool = False


def acknowledge(session: Session, responder: Responder, event: Json) -> None:
    ack = _Acknowledgement.read(event)
    named = (
        item
        for item in reversed(session.history.items)
        if item.response_id and ack.item_id in (None, item.id) and ack.response_id in (None, item.response_id)
    )
    item = next(named, None)
    if not item or (ack.truncate and not item.timeline):
        raise InvalidRequest(
            "There is no such spoken response to acknowledge.", "response_id", "item_not_found"
        )
    sent = math.ceil(1000 * item.timeline.seconds) if item.timeline else 0
    played, committed = (
        min(round(each), sent)
        for each in (ack.played_ms, ack.played_ms if ack.committed_ms is None else ack.committed_ms)
    )
    is_whole = committed + 1 >= sent  # Clients round their milliseconds down.
    if timeline := item.timeline:
        timeline.acknowledged = max(timeline.acknowledged, timeline.seconds if is_whole else committed / 1000)
    if ack.truncate:
        responder.truncate(item, committed)
    progress = {"played_ms": played, "committed_ms": committed}
    details = {
        "item_id": item.id,
        **progress,
        "truncate": ack.truncate,
        "playback": {"generated_ms": sent, "sent_ms": sent} | progress,
        "history_committed": item.status != "in_progress" and (ack.truncate or is_whole or bool(item.heard)),
    }
    session.emit("playback.acknowledged", event={"type": "playback.acknowledged"} | details)
