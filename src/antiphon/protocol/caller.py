"""Who makes a request, and what kind of wait theirs is."""

import enum
import hashlib
from contextvars import ContextVar


class Lane(enum.Enum):
    LIVE = enum.auto()  # A turn of an open conversation
    USUAL = enum.auto()
    BULK = enum.auto()  # One item of a batch, whose caller waits for all of them


LANE = ContextVar("lane", default=Lane.USUAL)  # Of the requests that are submitted from here
# Each API key is a tenant, and tenants share no cache and no stored object.
TENANT = ContextVar("tenant", default="")  # A digest of the key; empty where the server has no keys


def tenant_of(key: bytes) -> str:
    """It names a folder of saved voices, so it is the same at each start, and slow to guess a key from."""
    return hashlib.scrypt(key, salt=b"antiphon tenant", n=2**14, r=8, p=1, dklen=16).hex()
