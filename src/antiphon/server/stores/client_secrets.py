"""Short-lived keys, which an application's own server hands to its pages. Each carries session settings."""

import json
import secrets
import time
from dataclasses import dataclass
from typing import Any

from antiphon.protocol.caller import TENANT
from antiphon.protocol.errors import InvalidRequest, LimitExceeded

MAX_KEYS = 4096  # For each tenant
_MAX_BYTES = 64 * 2**20  # For a tenant's keys together
_PREFIX = "ek_"


class BadKey(InvalidRequest):
    status = 401
    code = "invalid_api_key"


class TooManyKeys(LimitExceeded):
    status = 429


@dataclass(frozen=True)
class _ClientSecret:
    expires_at: int
    settings: bytes  # As JSON, whose size is known
    tenant: str


_keys: dict[str, _ClientSecret] = {}


def create_key(settings: bytes, seconds: int) -> tuple[str, int]:
    """A key that carries these settings, in JSON, and the time at which it expires."""
    now = time.time()
    for expired in [value for value, key in _keys.items() if key.expires_at <= now]:
        del _keys[expired]
    tenant = TENANT.get()
    sizes = [len(key.settings) for key in _keys.values() if key.tenant == tenant]
    if len(sizes) >= MAX_KEYS or sum(sizes) + len(settings) > _MAX_BYTES:
        raise TooManyKeys("The server holds as many of your keys as it can: wait for some to expire.")
    value, expires_at = _PREFIX + secrets.token_hex(16), int(now) + seconds
    _keys[value] = _ClientSecret(expires_at, settings, tenant)
    return value, expires_at


def _find(value: str) -> _ClientSecret:
    if not (key := _keys.get(value)) or key.expires_at <= time.time():
        raise BadKey("That key is unknown or has expired: get another from /v1/realtime/client_secrets.")
    return key


def maker_of(value: str) -> str:
    """The tenant whose key made this one, and for whom it acts."""
    return _find(value).tenant


def settings_for(value: str | None) -> dict[str, Any]:
    """The session settings that a key carries. Any other kind of token carries none, and is let in."""
    if not value or not value.startswith(_PREFIX):
        return {}
    return json.loads(_find(value).settings)
