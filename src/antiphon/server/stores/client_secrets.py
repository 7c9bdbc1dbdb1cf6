"""Short-lived keys, which an application's own server hands to its pages. Each carries session settings."""

import json
import secrets
import time
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from antiphon.executor.tenant import TENANT
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.server.realtime.outbox import new_id
from antiphon.server.realtime.settings import Settings
from antiphon.server.schemas.fields import Fields, Json
from antiphon.server.service import Service

MAX_KEYS = 4096  # For each tenant
MAX_SETTINGS_BYTES = 512 * 1024
_MAX_BYTES = 64 * 2**20  # For a tenant's keys together
_PREFIX = "ek_"


class BadKey(InvalidRequest):
    status = 401
    code = "invalid_api_key"


class TooManyKeys(LimitExceeded):
    status = 429


class _Expiry(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=600, ge=10, le=7200)


class _Body(Fields):
    expires_after: _Expiry = _Expiry()
    session: Json = Field(default_factory=dict)


@dataclass(frozen=True)
class _Key:
    expires_at: int
    settings: bytes  # As JSON, whose size is known
    tenant: str


_keys: dict[str, _Key] = {}


def create_key(service: Service, given: object) -> Json:
    body, now = _Body.read(given), time.time()
    encoded = json.dumps(body.session, ensure_ascii=False).encode()
    if len(encoded) > MAX_SETTINGS_BYTES:
        raise LimitExceeded(f"`session` is over the limit of {MAX_SETTINGS_BYTES:,} bytes.", "session")
    shown = Settings.initial(service, body.session).shown(service)
    for expired in [value for value, key in _keys.items() if key.expires_at <= now]:
        del _keys[expired]
    tenant = TENANT.get()
    sizes = [len(key.settings) for key in _keys.values() if key.tenant == tenant]
    if len(sizes) >= MAX_KEYS or sum(sizes) + len(encoded) > _MAX_BYTES:
        raise TooManyKeys("The server holds as many of your keys as it can: wait for some to expire.")
    value, expires_at = _PREFIX + secrets.token_hex(16), int(now) + body.expires_after.seconds
    _keys[value] = _Key(expires_at, encoded, tenant)
    return {"value": value, "expires_at": expires_at, "session": {"id": new_id("sess")} | shown}


def _find(value: str) -> _Key:
    if not (key := _keys.get(value)) or key.expires_at <= time.time():
        raise BadKey("That key is unknown or has expired: get another from /v1/realtime/client_secrets.")
    return key


def maker_of(value: str) -> str:
    """The tenant whose key made this one, and for whom it acts."""
    return _find(value).tenant


def settings_for(value: str | None) -> Json:
    """The session settings that a key carries. Any other kind of token carries none, and is let in."""
    if not value or not value.startswith(_PREFIX):
        return {}
    return json.loads(_find(value).settings)
