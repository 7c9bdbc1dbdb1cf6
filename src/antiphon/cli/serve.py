"""`antiphon serve`."""

import asyncio
import contextlib
import json
import logging
import shlex
import ssl
from argparse import Namespace
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING

from antiphon.cli.flags import values_for
from antiphon.cli.listening import Tls, listen, read_keys, read_origins
from antiphon.executor.client import WorkerClient
from antiphon.logs import start_logging
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.limits import Limits, MediaAccess

if TYPE_CHECKING:
    from antiphon.media.smart_turn import SmartTurn
    from antiphon.server.service import Service

logger = logging.getLogger(__name__)


def _greeting(service: "Service", address: tuple[str, int], scheme: str = "http") -> str:
    host, port = address[:2]
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    curl = '  curl -H "Authorization: Bearer $VLLM_API_KEY"' if service.api_keys else "  curl"

    def post(route: str, body: object) -> str:
        return (
            f"{curl} {url}/v1/{route} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
        )

    info, examples = service.info, []
    if info.max_model_len:
        examples.append(
            post("chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]})
        )
    if info.reads_aloud:
        examples.append(post("audio/speech", {"input": "Hello!", "response_format": "wav"}) + " -o hello.wav")
    if info.hears:
        recording = "hello.wav" if info.reads_aloud else "YOUR-RECORDING.wav"
        examples.append(f"{curl} {url}/v1/audio/transcriptions -F file=@{recording}")
    # Browsers do not give the microphone to "any address".
    page = f"{scheme}://localhost:{port}" if host in ("0.0.0.0", "::") else url
    lines = [f"\nAntiphon is serving {service.names[0]} at {url}/v1", f"Open {page}/ to talk to it."]
    return "\n".join([*lines, *service.conventions.ready_lines, "Try:", *examples, ""])


def _load_turn_model(name: str) -> "SmartTurn":
    from antiphon.loader.hub import Source, explaining
    from antiphon.media.smart_turn import FILE, SmartTurn

    source = Source(name, [FILE])
    with explaining(f"--turn-model {name} is not Smart Turn v3"):
        return SmartTurn(source.path if source.path.is_file() else source.file(FILE))


def serve(flags: Namespace) -> None:
    start_logging()
    logging.getLogger("antiphon.access").disabled = bool(flags.disable_uvicorn_access_log)
    config = EngineConfig(**values_for(EngineConfig, flags))
    limits, access = Limits(**values_for(Limits, flags)), MediaAccess(**values_for(MediaAccess, flags))
    origins = read_origins(flags.allowed_origins or ())
    keys = read_keys(flags.api_key, bool(config.model))
    tls = Tls.of(flags)
    listener = listen(flags.host, flags.port, limits.max_idle_seconds)
    host, port = listener.getsockname()[:2]
    is_loopback = ip_address(host).is_loopback
    if not (is_loopback or keys or flags.ssl_cert_reqs == ssl.CERT_REQUIRED):
        logger.warning(
            "Warning: anyone who can reach %s, port %d, can use this server. Set --api-key.", host, port
        )
    with contextlib.closing(WorkerClient(config, flags.max_step_seconds)) as worker:
        # Imported only now, so that the worker loads during the seconds that they take.
        from PIL import Image

        from antiphon.cli.running import Server
        from antiphon.server.admission import Admission
        from antiphon.server.conventions import OPENAI, VLLM_OMNI
        from antiphon.server.service import Service
        from antiphon.server.stores.voices import SavedVoices
        from antiphon.server.webrtc.peer import read_stun_server

        # Smaller blocks stay in the heap once freed: one 48-megapixel PNG would cost 600 MB for good.
        Image.core.set_block_size(64 * 2**20)
        service = Service(
            worker,
            limits,
            access,
            served_names=tuple(flags.served_model_name or ()),
            conventions=VLLM_OMNI if flags.omni else OPENAI,
            allowed_origins=origins,
            stun_server=flags.stun_server and read_stun_server(flags.stun_server),
            turn_model=_load_turn_model(flags.turn_model) if flags.turn_model else None,
            saved_voices=SavedVoices(flags.voices_dir),
            api_keys=keys,
            loopback_port=port if is_loopback else None,
            admission=Admission(
                flags.min_concurrent_requests,
                flags.max_concurrent_requests,
                max(32, 4 * config.sequences_at_once),
            ),
        )
        greeting = partial(_greeting, service, (host, port), "https" if tls else "http")
        server = Server(service, tls, flags.shutdown_timeout, greeting)
        asyncio.run(server.serve([listener]))
    if server.failure:
        raise server.failure
