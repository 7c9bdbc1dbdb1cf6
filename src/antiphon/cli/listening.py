"""The server's socket, and what guards it."""

import asyncio
import json
import logging
import os
import re
import socket
import ssl
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from antiphon.protocol.errors import LoadError
from antiphon.server.middleware.origins import read_origin

REFRESH_SECONDS = 5.0
logger = logging.getLogger(__name__)


def listen(host: str, port: int, max_idle_seconds: int) -> socket.socket:
    """Bound before the model loads, so that a taken port is reported at once."""
    if not host.strip():  # As from an unset variable. To a socket it would mean every address.
        raise LoadError("--host is empty: give 127.0.0.1 for this machine alone, or 0.0.0.0 for all.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0].rstrip(".")
        raise LoadError(f"Cannot listen on {host}, port {port}: {cause}.") from error
    # Connections inherit these. Tokens are small, and a client that never reads again must lose its place.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(1000 * max(max_idle_seconds, 60), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def read_keys(given: Sequence[str] | None, has_model: bool = True) -> tuple[str, ...]:
    last = given[-1] if given and len(given) > 1 and not has_model else ""
    if os.path.isdir(last) or re.fullmatch(r"[\w.-]+/[\w.-]+", last):  # A public name would be a key.
        raise LoadError("The last of the keys looks like a model: put MODEL first, before --api-key.")
    flag = "--api-key"
    if given is None and "VLLM_API_KEY" in os.environ:
        given, flag = [os.environ["VLLM_API_KEY"]], "VLLM_API_KEY"
    if given is None:
        return ()
    # A key that was read from a file may have kept its BOM or the end of its line.
    keys = tuple(key.strip("\ufeff \t\r\n") for key in given)
    if not (keys and all(keys)):
        raise LoadError(f"The API key in {flag} is empty.")
    if any(key.startswith("ek_") for key in keys):
        raise LoadError("An API key may not begin with ek_, which marks short-lived keys.")
    return keys


def read_origins(given: Sequence[str]) -> tuple[str, ...]:
    origins: list[object] = []
    for each in given:
        listed = [each]
        if each.startswith("["):  # As vLLM takes them
            with suppress(ValueError):
                listed = json.loads(each)
        origins += listed
    return tuple(read_origin(str(origin)) for origin in origins)


class Tls:
    def __init__(self, flags: Namespace) -> None:
        if not flags.ssl_certfile:
            raise LoadError("The other TLS flags need --ssl-certfile.")
        if flags.ssl_cert_reqs and not flags.ssl_ca_certs:
            raise LoadError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")
        self._flags = flags
        self._files = [*filter(None, (flags.ssl_certfile, flags.ssl_keyfile, flags.ssl_ca_certs))]
        self._edition = self._read_edition()
        self.context = self._fill(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    @classmethod
    def of(cls, flags: Namespace) -> "Tls | None":
        given = {name: value for name, value in vars(flags).items() if "ssl_" in name}
        if empty := next((name for name, value in given.items() if value == ""), None):
            raise LoadError(f"--{empty.replace('_', '-')} is empty.")  # Or it would serve with no TLS.
        return cls(flags) if any(given.values()) else None

    async def refresh(self) -> None:
        """New connections get a renewed certificate."""
        while self._flags.enable_ssl_refresh:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                if (edition := self._read_edition()) != self._edition:
                    self._edition = edition
                    self._fill(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))  # A failure would spoil the real one.
                    self._fill(self.context)
            except LoadError as error:
                logger.warning("%s The certificate stays as it was.", error.message)

    def _read_edition(self) -> list[int]:
        try:
            return [os.stat(file).st_mtime_ns for file in self._files]
        except OSError as error:
            raise LoadError(f"The TLS file {error.filename} cannot be read: {error.strerror}.") from error

    def _fill(self, context: ssl.SSLContext) -> ssl.SSLContext:
        flags = self._flags
        problem = "--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key, with no password"
        try:
            context.load_cert_chain(flags.ssl_certfile, flags.ssl_keyfile, password="")
            context.verify_mode = ssl.VerifyMode(flags.ssl_cert_reqs)
            if flags.ssl_ca_certs:
                problem = "--ssl-ca-certs must hold PEM certificates"
                context.load_verify_locations(flags.ssl_ca_certs)
            if flags.ssl_ciphers:
                problem = "--ssl-ciphers must name a cipher that OpenSSL has"
                context.set_ciphers(flags.ssl_ciphers)
        except OSError as error:
            raise LoadError(f"{problem} ({getattr(error, 'reason', None) or error.strerror}).") from error
        return context
