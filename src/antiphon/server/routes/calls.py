"""The Realtime API's HTTP routes: WebRTC calls, and short-lived keys."""

import asyncio
import json
from typing import Annotated, Literal

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import Field

from antiphon.protocol.caller import TENANT
from antiphon.protocol.errors import InvalidRequest, LimitExceeded, NotFound
from antiphon.server.exchange import Current, Exchange
from antiphon.server.middleware.auth import offered_key
from antiphon.server.openapi import FORM, takes
from antiphon.server.realtime.outbox import new_id
from antiphon.server.realtime.settings import Settings
from antiphon.server.schemas.fields import Fields, Json, blaming, read_json_body, read_later
from antiphon.server.stores.client_secrets import create_key, settings_for
from antiphon.server.webrtc.peer import PeerCall

router = APIRouter(prefix="/v1/realtime")
_MAX_OFFER_BYTES = 64 * 1024
_MAX_SETTINGS_BYTES = 512 * 1024
_calls: dict[tuple[str, str], PeerCall] = {}  # By tenant and id


class _Expiry(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=600, ge=10, le=7200)


class _CallForm(Fields):
    sdp: str
    session: str = Field("{}", description="The session's settings, as JSON")


class _ClientSecretBody(Fields):
    expires_after: _Expiry = _Expiry()
    session: Annotated[Json, read_later(Settings)] = Field(default_factory=dict)


def find_call(call_id: str) -> PeerCall:
    if not (call := _calls.get((TENANT.get(), call_id))) or call.over.is_set():
        raise NotFound(f"There is no call {call_id[:100]!r} under way.", "call_id", "call_id_not_found")
    return call


async def hang_up_all() -> None:
    """Otherwise, callers would take half a minute to notice that the server had stopped."""
    await asyncio.gather(*(call.hang_up() for call in _calls.values()))


async def _read_offer(exchange: Exchange) -> _CallForm:
    """A body that is no multipart form is the offer itself."""
    body = await exchange.http.body()
    if len(body) > (most := _MAX_OFFER_BYTES + _MAX_SETTINGS_BYTES):
        raise LimitExceeded(f"The offer and its session are over the limit of {most:,} bytes.")
    if exchange.http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await exchange.read_form(_CallForm)
    return _CallForm(sdp=body.decode(errors="replace"), session="{}")


@router.post("/calls")
@takes(_CallForm, FORM)
async def create_call(exchange: Current) -> Response:
    http, service = exchange.http, exchange.service
    service.check_model(http.query_params.get("model"))
    settings = Settings.initial(service, settings_for(offered_key(http)))
    form = await _read_offer(exchange)
    if not (offer := form.sdp.removeprefix("\ufeff")):
        raise InvalidRequest("Send an SDP offer as the body, or as the field `sdp` of a form.", "sdp")
    if len(offer.encode()) > _MAX_OFFER_BYTES:
        raise LimitExceeded(f"The offer is over the limit of {_MAX_OFFER_BYTES:,} bytes.", "sdp")
    if http.query_params.get("intent") == "transcription":
        settings = settings.updated(service, {"type": "transcription"})
    with blaming("session"):
        settings = settings.updated(service, read_json_body(form.session.encode()))

    call, call_id = PeerCall(service, offer, settings.model_dump()), new_id("rtc")
    try:
        answer = await call.answer()
    except BaseException:
        await call.close()
        raise
    name = TENANT.get(), call_id
    _calls[name] = call
    call.start().add_done_callback(lambda _: _calls.pop(name))
    return Response(answer, 201, {"Location": f"/v1/realtime/calls/{call_id}"}, "application/sdp")


@router.post("/calls/{call_id}/hangup")
async def hang_up(call_id: str) -> Response:
    await find_call(call_id).hang_up()
    return Response()


@router.post("/client_secrets")
@takes(_ClientSecretBody)
async def client_secrets(exchange: Current) -> Json:
    service, given = exchange.service, read_json_body(await exchange.http.body() or b"{}")
    body = _ClientSecretBody.read(given)
    encoded = json.dumps(body.session, ensure_ascii=False).encode()
    if len(encoded) > _MAX_SETTINGS_BYTES:
        raise LimitExceeded(f"`session` is over the limit of {_MAX_SETTINGS_BYTES:,} bytes.", "session")
    shown = Settings.initial(service, body.session).shown(service)
    value, expires_at = create_key(encoded, body.expires_after.seconds)
    return {"value": value, "expires_at": expires_at, "session": {"id": new_id("sess")} | shown}
