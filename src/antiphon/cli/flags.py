"""Command-line flags, each named after the field that it fills."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from antiphon.types.config import (
    ContentFormat,
    Dtype,
    EngineConfig,
    Kernels,
    LoadFormat,
    ModelImpl,
    Quantization,
    ReasoningParser,
    ToolCallParser,
)
from antiphon.types.limits import Limits
from antiphon.types.voices import VOICES_DIR


def values_for(kind: Any, flags: Namespace) -> dict[str, Any]:
    """The given flags that are fields of this dataclass."""
    return {
        field.name: value for field in fields(kind) if (value := getattr(flags, field.name, None)) is not None
    }


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _add_model_flags(parser: ArgumentParser) -> None:
    parts = parser.add_argument_group(
        "parts",
        "Without MODEL, each replaces a part of the default cascade, and `none` removes it. "
        "With MODEL, each adds one.",
    )
    parts.add_argument("--asr-model", metavar="NAME", help="a Whisper checkpoint, to hear with")
    parts.add_argument("--text-model", metavar="NAME", help="an LLM, for conversations with nothing to see")
    parts.add_argument("--vision-model", metavar="NAME", help="a SmolVLM checkpoint, to see with")
    parts.add_argument(
        "--tts-voice", metavar="NAME", help="a Piper voice's name or .onnx file, to speak with"
    )
    engine = parser.add_argument_group("engine")
    engine.add_argument("--dtype", choices=get_args(Dtype), help="auto: float32 on a CPU, bfloat16 on a GPU")
    engine.add_argument(
        "--quantization", choices=get_args(Quantization), help="auto: int8 on a CPU, unless --dtype is given"
    )
    engine.add_argument(
        "--kernels", choices=get_args(Kernels), help="torch: plain operations, with no native kernels"
    )
    engine.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    engine.add_argument(
        "--max-model-len", type=_positive, metavar="N", help="tokens of context; the model's own if it fits"
    )
    engine.add_argument(
        "--max-num-seqs",
        type=_positive,
        metavar="N",
        help=f"sequences in a batch ({EngineConfig.max_num_seqs})",
    )
    engine.add_argument(
        "--kv-cache-memory-bytes", type=_positive, metavar="N", help="overrides the cache's own sizing"
    )
    engine.add_argument("--enforce-eager", action="store_true", help="on a GPU, record no CUDA graphs")
    engine.add_argument(
        "--load-format", choices=get_args(LoadFormat), help="dummy: random weights, for timing"
    )
    engine.add_argument(
        "--model-impl", choices=get_args(ModelImpl), help="auto: transformers for an LLM that we lack"
    )
    chat = parser.add_argument_group("chat", "By default, each is chosen from the checkpoint.")
    chat.add_argument("--chat-template", metavar="FILE", help="a Jinja template, or its text")
    chat.add_argument(
        "--chat-template-content-format",
        choices=get_args(ContentFormat),
        help="whether the template takes a string or a list of parts",
    )
    chat.add_argument("--reasoning-parser", choices=get_args(ReasoningParser))
    chat.add_argument("--tool-call-parser", choices=get_args(ToolCallParser))
    chat.add_argument(
        "--enable-auto-tool-choice",
        action="store_true",
        help="accepted for vLLM's sake; functions are always on",
    )


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("antiphon", description="Serve models that see, hear and speak.")
    parser.add_argument("--version", action="version", version=version("antiphon"))
    commands = parser.add_subparsers(dest="command", required=True)
    model_help = "a Hugging Face name or a folder; by default, Whisper, SmolVLM and Piper together"

    serve = commands.add_parser("serve", help="start an OpenAI-compatible server")
    serve.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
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
    _add_model_flags(serve)
    limits = serve.add_argument_group("limits")
    for field in fields(Limits):
        limits.add_argument(
            "--" + field.name.replace("_", "-"), type=_positive, metavar="N", help=f"({field.default:,})"
        )

    ask = commands.add_parser("ask", help="answer one question, with no server")
    ask.add_argument("question", nargs="?", default="")
    for kind in ("image", "audio", "video"):
        ask.add_argument(
            f"--{kind}", type=Path, action="append", default=[], metavar="FILE", help="may be repeated"
        )
    ask.add_argument(
        "--speak", type=Path, metavar="FILE", help="save the spoken answer, in the format of its suffix"
    )
    ask.add_argument("--model", help=model_help)
    ask.add_argument("--max-tokens", type=_positive, metavar="N")
    ask.add_argument("--temperature", type=float)
    ask.add_argument("--seed", type=int)
    _add_model_flags(ask)

    check = commands.add_parser("check", help="test the speech of a running OpenAI-compatible server")
    check.add_argument("--base-url", default="http://127.0.0.1:8000/v1", metavar="URL", help="(%(default)s)")
    check.add_argument("--model", metavar="NAME", help="by default, the first that the server lists")
    check.add_argument("--api-key", default="", metavar="KEY", help="sent as a bearer token")
    check.add_argument("--voice", metavar="NAME", help="by default, the server's own")
    check.add_argument(
        "--asr-model", default="openai/whisper-small", metavar="NAME", help="the listener (%(default)s)"
    )
    check.add_argument(
        "--allow-starvation",
        choices=("at-once", "all"),
        help="on a slow machine, report late audio without failing: for five at once, or for all checks",
    )
    check.add_argument(
        "--output",
        type=Path,
        default="antiphon-check",
        metavar="FOLDER",
        help="where failing replies are saved (%(default)s)",
    )
    return parser
