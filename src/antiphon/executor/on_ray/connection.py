"""This process's one connection to Ray, which lasts until it exits."""

import atexit
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from importlib.util import find_spec
from urllib.parse import urlsplit

from antiphon.protocol.errors import LoadError

# Ray reads its settings when it is imported.
_SETTINGS = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A call that came after the end would start a new Ray.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # SIGTERM is the server's, to drain by.
}
LOCAL_SETTINGS = {
    # Despite its name, this keeps Ray to loopback on Linux too. It then seeks no route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # Its ports run any code, and the machine's other users can reach them.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # A model may fill the machine on purpose.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
}
HEAD_COMMAND = [sys.executable, "-P", "-m", "antiphon.executor.on_ray.head"]
_ANSWER_SECONDS = 10

_lock = threading.Lock()
_head: "subprocess.Popen[str] | None" = None
_addresses: list[str | None] = []  # The one that we connected by


def prepare(address: str | None) -> None:
    """Comes before Ray is imported."""
    if not find_spec("ray"):
        raise LoadError('--distributed-executor-backend ray needs Ray: in a clone, pip install ".[ray]".')
    if "://" in (address or ""):
        raise LoadError(f"--ray-address must be auto or the head's host:port, not {address}.")
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    if not address and "ray" not in sys.modules:
        os.environ.update(LOCAL_SETTINGS)


def connect(address: str | None) -> bool:
    """With no address, Ray is started here, unless the program has joined one. Returns whether it was."""
    import ray

    with _lock:
        if _addresses and _addresses != [address]:
            raise LoadError("This process is already connected to another Ray, and can have only one.")
        if ray.is_initialized():
            return bool(_head)
        atexit.unregister(ray.shutdown)  # It would come before the workers are stopped.
        target = address or _start_head()
        try:
            if target != "auto":  # Where nothing listens, Ray would try for minutes.
                head = urlsplit(f"//{target}")
                socket.create_connection((head.hostname, head.port or 0), _ANSWER_SECONDS).close()
            ray.init(target, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise LoadError(
                f"Could not join the Ray cluster at {target}: {str(error).rstrip('.')}. "
                "This machine must be one of its nodes, with the same versions of Ray and Python."
            ) from error
        _addresses.append(address)
        return bool(_head)


def _start_head() -> str:
    global _head
    if not LOCAL_SETTINGS.items() <= os.environ.items():
        raise LoadError("Ray was imported before it could be kept to this machine: call ray.init() first.")
    # In a group of its own, so that it outlasts a signal for as long as the server drains
    pipe = subprocess.PIPE
    _head = subprocess.Popen(HEAD_COMMAND, stdin=pipe, stdout=pipe, text=True, process_group=0)
    if not (_head.stdout and (address := _head.stdout.readline().strip())):
        raise LoadError("Ray could not be started on this machine: the lines above say why.")
    return address


@atexit.register
def _leave() -> None:
    if _addresses:
        sys.modules["ray"].shutdown()
    if _head:
        _head.communicate()
