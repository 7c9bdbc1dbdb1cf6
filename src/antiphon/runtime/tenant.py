"""Whose request this is. Each API key is a tenant, and tenants share no cache and no stored object."""

from contextvars import ContextVar

TENANT = ContextVar("tenant", default="")  # A digest of the key; empty where the server has no keys
