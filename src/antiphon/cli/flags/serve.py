"""The flags of `antiphon serve`."""

from argparse import ArgumentParser
from dataclasses import fields
from functools import partial

from antiphon.cli.flags.model import MODEL_HELP, add_model_flags, positive
from antiphon.protocol.config import VOICES_DIR
from antiphon.protocol.limits import MAX_STEP_SECONDS, Limits


def _add_security_flags(serve: ArgumentParser) -> None:
    add = serve.add_argument_group("keys and TLS").add_argument
    add("--api-key", nargs="+", metavar="KEY", help="clients must send one ($VLLM_API_KEY)")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--ssl-keyfile", metavar="FILE", help="its key, if that is in a file of its own")
    add("--ssl-ca-certs", metavar="FILE", help="who may sign clients' certificates")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), default=0, help="2: clients need a certificate")
    add("--ssl-ciphers", metavar="LIST", help="in OpenSSL's notation, for TLS 1.2")
    add("--enable-ssl-refresh", action="store_true", help="read these files again when they change")


def _add_production_flags(serve: ArgumentParser) -> None:
    group = serve.add_argument_group("load and failure")
    add, count = group.add_argument, partial(group.add_argument, type=positive, metavar="N")
    count("--max-concurrent-requests", default=1024, help="more get a 429 (%(default)s)")
    count("--min-concurrent-requests", default=8, help="let in even if speech breaks up (%(default)s)")
    count(
        "--max-step-seconds",
        default=MAX_STEP_SECONDS,
        help="so long with no progress is a hang (%(default)s)",
    )
    add("--shutdown-timeout", type=float, default=25, metavar="SECONDS", help="to drain (%(default)s)")
    add("--disable-uvicorn-access-log", action="store_true", help="log no line for each request")
    add("--enable-request-id-headers", action="store_true", help="accepted for vLLM's sake; always on")


def add_flags(serve: ArgumentParser) -> None:
    serve.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    serve.add_argument("--host", default="127.0.0.1", help="(%(default)s)")
    serve.add_argument("--port", type=int, default=8000, help="(%(default)s; 0 picks a free one)")
    serve.add_argument(
        "--served-model-name", nargs="+", default=[], metavar="NAME", help="what /v1/models lists"
    )
    serve.add_argument(
        "--omni", action="store_true", help="use vLLM-Omni's defaults where they differ from OpenAI's"
    )
    serve.add_argument(
        "--allowed-local-media-path", metavar="FOLDER", help="permit file: URLs under this folder"
    )
    serve.add_argument(
        "--allowed-media-domains",
        nargs="+",
        metavar="HOST",
        help="fetch media only from these hosts, public or not",
    )
    serve.add_argument(
        "--allowed-origins",
        nargs="+",
        default=[],
        metavar="ORIGIN",
        help="other sites whose pages may connect",
    )
    serve.add_argument(
        "--stun-server", metavar="HOST:PORT", help="tells WebRTC calls this machine's public address"
    )
    serve.add_argument(
        "--voices-dir", default=VOICES_DIR, metavar="FOLDER", help="for saved voices (%(default)s)"
    )
    _add_security_flags(serve)
    _add_production_flags(serve)
    add_model_flags(serve)
    limits = serve.add_argument_group("limits")
    for field in fields(Limits):
        limits.add_argument(
            "--" + field.name.replace("_", "-"), type=positive, metavar="N", help=f"({field.default:,})"
        )
