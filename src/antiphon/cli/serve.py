"""`antiphon serve`."""

import asyncio
import contextlib
import json
import shlex
import socket
from argparse import Namespace

import uvicorn
from PIL import Image

from antiphon.api.app import build_app
from antiphon.api.realtime.calls import hang_up_all
from antiphon.api.realtime.origins import read_origin
from antiphon.api.realtime.peer import read_stun_server
from antiphon.api.service import Service
from antiphon.api.voices import SavedVoices
from antiphon.cli.flags import values_for
from antiphon.media.voice_activity import load_network
from antiphon.runtime.client import WorkerClient
from antiphon.types.config import EngineConfig
from antiphon.types.errors import AntiphonError, LoadError
from antiphon.types.limits import MAX_EVENT_BYTES, Limits, MediaAccess

_GRACE_SECONDS = 3  # For requests under way to finish


def _listen(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a taken port is reported at once."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0].rstrip(".")
        raise LoadError(f"Cannot listen on {host}, port {port}: {cause}.") from error
    # Connections inherit it; tokens are small.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _greeting(service: Service, address: tuple[str, int]) -> str:
    host, port = address[:2]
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
    if info.reads_aloud:
        examples.append(post("audio/speech", {"input": "Hello!", "response_format": "wav"}) + " -o hello.wav")
    if info.hears:
        examples.append(f"  curl {url}/v1/audio/transcriptions -F file=@hello.wav")
    # Browsers do not give the microphone to "any address".
    page = f"http://localhost:{port}" if host in ("0.0.0.0", "::") else url
    lines = [f"\nAntiphon is serving {service.names[0]} at {url}/v1", f"Open {page}/ to talk to it."]
    return "\n".join([*lines, "Try:", *examples, ""])


class _Server(uvicorn.Server):
    """Answers while the model loads. When told to stop, it ends requests by ways that print nothing."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            build_app(service),
            log_level="warning",
            lifespan="off",
            ws="websockets-sansio",
            ws_max_size=2 * MAX_EVENT_BYTES,  # So that an event somewhat over gets an answer
            ws_ping_timeout=None,  # A pong may queue behind sound. The idle limit ends dead connections.
            ws_per_message_deflate=False,  # Sound hardly shrinks, and the model needs the cores.
        )
        super().__init__(config)
        self._service = service
        self.failure: AntiphonError | None = None

    async def _announce(self) -> None:
        try:
            await asyncio.to_thread(load_network)  # A first conversation would stall the others for it.
            await asyncio.wrap_future(self._service.worker.ready)
            print(_greeting(self._service, self.servers[0].sockets[0].getsockname()), flush=True)
        except AntiphonError as error:
            self.failure, self.should_exit = error, True

    async def main_loop(self) -> None:
        announcing = asyncio.create_task(self._announce())
        await super().main_loop()
        announcing.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await hang_up_all()
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=_GRACE_SECONDS)
        self._service.worker.close()  # Whoever still reads gets an error.
        await asyncio.wait([draining], timeout=1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([draining, *self.server_state.tasks])


def serve(flags: Namespace) -> None:
    # Smaller blocks stay in the heap once freed: one 48-megapixel PNG would cost 600 MB for good.
    Image.core.set_block_size(64 * 2**20)
    config, listener = EngineConfig(**values_for(EngineConfig, flags)), _listen(flags.host, flags.port)
    limits, access = Limits(**values_for(Limits, flags)), MediaAccess(**values_for(MediaAccess, flags))
    origins = tuple(map(read_origin, flags.allowed_origins))
    stun_server = flags.stun_server and read_stun_server(flags.stun_server)
    with contextlib.closing(WorkerClient(config)) as worker:
        names = tuple(flags.served_model_name)
        voices = SavedVoices(flags.voices_dir)
        server = _Server(Service(worker, limits, access, names, flags.omni, origins, stun_server, voices))
        asyncio.run(server.serve([listener]))
    if server.failure:
        raise server.failure
