"""The flags of `antiphon serve`."""

from argparse import ArgumentParser
from dataclasses import fields

from antiphon.cli.flags.model import MODEL_HELP, add_model_flags, positive
from antiphon.types.limits import Limits
from antiphon.types.voices import VOICES_DIR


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
    add_model_flags(serve)
    limits = serve.add_argument_group("limits")
    for field in fields(Limits):
        limits.add_argument(
            "--" + field.name.replace("_", "-"), type=positive, metavar="N", help=f"({field.default:,})"
        )
