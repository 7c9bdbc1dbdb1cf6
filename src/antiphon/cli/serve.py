"""`antiphon serve`."""

import asyncio
import contextlib
import json
import shlex
import socket
from argparse import Namespace

import uvicorn

from antiphon.api.app import build_app
from antiphon.api.service import Service
from antiphon.cli.flags import values_for
from antiphon.runtime.client import WorkerClient
from antiphon.types.config import EngineConfig
from antiphon.types.errors import LoadError
from antiphon.types.limits import Limits, MediaAccess


def _listen(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a taken port is reported at once."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise LoadError(f"Cannot listen on {host}, port {port}: {error}.") from error
    listener.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )  # Connections inherit it; tokens are small.
    return listener


def _greeting(service: Service, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def post(route: str, body: object) -> str:
        return (
            f"  curl {url}/v1/{route} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
        )

    info, examples = service.info, []
    if info.max_model_len:
        examples.append(
            post("chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]})
        )
    if info.voices:
        examples.append(post("audio/speech", {"input": "Hello!", "response_format": "wav"}) + " -o hello.wav")
    if info.hears:
        examples.append(f"  curl {url}/v1/audio/transcriptions -F file=@hello.wav")
    return "\n".join([f"\nAntiphon is serving {service.names[0]} at {url}/v1", "Try:", *examples, ""])


async def _run(service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(
        build_app(service), log_level="warning", lifespan="off", timeout_graceful_shutdown=5
    )
    server = uvicorn.Server(config)

    async def announce() -> None:
        try:
            await asyncio.wrap_future(service.worker.ready)
            print(_greeting(service, listener), flush=True)
        except Exception:
            server.should_exit = True
            raise

    announcing = asyncio.create_task(announce())
    await server.serve([listener])
    if announcing.done():
        announcing.result()


def serve(flags: Namespace) -> None:
    config, listener = EngineConfig(**values_for(EngineConfig, flags)), _listen(flags.host, flags.port)
    limits, access = Limits(**values_for(Limits, flags)), MediaAccess(**values_for(MediaAccess, flags))
    with contextlib.closing(WorkerClient(config)) as worker:
        asyncio.run(
            _run(Service(worker, limits, access, tuple(flags.served_model_name), flags.omni), listener)
        )
