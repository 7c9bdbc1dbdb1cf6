"""The flags of `antiphon serve`."""

from argparse import ArgumentParser
from dataclasses import fields

from antiphon.cli.flags.model import MODEL_HELP, add_model_flags, add_settings
from antiphon.protocol.config import VOICES_DIR
from antiphon.protocol.limits import MAX_STEP_SECONDS, Limits

_SERVER = {
    "--host": "(%(default)s)",
    "--port": "(%(default)s; 0 picks a free one)",
    "--served-model-name NAME": "what /v1/models lists",
    "--omni": "use vLLM-Omni's defaults where they differ from OpenAI's",
    "--allowed-local-media-path FOLDER": "permit file: URLs under this folder",
    "--allowed-media-domains HOST": "fetch media only from these hosts, public or not",
    "--allowed-origins ORIGIN": "other sites whose pages may connect",
    "--stun-server HOST:PORT": "tells WebRTC calls this machine's public address",
    "--turn-model MODEL": "Smart Turn's .onnx file or repository, for semantic_vad",
    "--voices-dir FOLDER": "for saved voices (%(default)s)",
}
_SECURITY = {
    "--api-key KEY": "clients must send one ($VLLM_API_KEY)",
    "--ssl-certfile FILE": "serve HTTPS with this PEM certificate",
    "--ssl-keyfile FILE": "its key, if that is in a file of its own",
    "--ssl-ca-certs FILE": "who may sign clients' certificates",
    "--ssl-cert-reqs": "2: clients need a certificate",
    "--ssl-ciphers LIST": "in OpenSSL's notation, for TLS 1.2",
    "--enable-ssl-refresh": "read these files again when they change",
}
_PRODUCTION = {
    "--max-concurrent-requests N": "more get a 429 (%(default)s)",
    "--min-concurrent-requests N": "let in even if speech breaks up (%(default)s)",
    "--max-step-seconds N": "so long with no progress is a hang (%(default)s)",
    "--shutdown-timeout SECONDS": "to drain (%(default)s)",
    "--disable-uvicorn-access-log": "log no line for each request",
    "--enable-request-id-headers": "accepted for vLLM's sake; always on",
}
_LIMITS = {f"--{field.name.replace('_', '-')} N": f"({field.default:,})" for field in fields(Limits)}


def add_flags(serve: ArgumentParser) -> None:
    serve.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add_settings(serve, "server", _SERVER)
    serve.set_defaults(host="127.0.0.1", port=8000, voices_dir=VOICES_DIR)
    add_settings(serve, "keys and TLS", _SECURITY)
    serve.set_defaults(ssl_cert_reqs=0)
    add_settings(serve, "load and failure", _PRODUCTION)
    serve.set_defaults(max_concurrent_requests=1024, min_concurrent_requests=8)
    serve.set_defaults(max_step_seconds=MAX_STEP_SECONDS, shutdown_timeout=25)
    add_model_flags(serve)
    add_settings(serve, "limits", _LIMITS)
