"""Whose request this is. Each API key is a tenant, and tenants share no cache and no stored object."""

import hashlib
from contextvars import ContextVar

TENANT = ContextVar("tenant", default="")  # A digest of the key; empty where the server has no keys


def tenant_of(key: bytes) -> str:
    """It names a folder of saved voices, so it is the same at each start, and slow to guess a key from."""
    return hashlib.scrypt(key, salt=b"antiphon tenant", n=2**14, r=8, p=1, dklen=16).hex()
