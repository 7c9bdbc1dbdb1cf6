"""Command-line flags, each named after the field that it fills."""

from argparse import Namespace
from dataclasses import fields
from importlib.metadata import version
from typing import Any

from antiphon.cli.flags import ask, bench, check, serve
from antiphon.compat.flags import Parser


def values_for(kind: Any, flags: Namespace) -> dict[str, Any]:
    """The given flags that are fields of this dataclass."""
    return {
        field.name: value for field in fields(kind) if (value := getattr(flags, field.name, None)) is not None
    }


def build_parser() -> Parser:
    parser = Parser("antiphon", description="Serve models that see, hear, speak and draw.")
    parser.add_argument("--version", action="version", version=version("antiphon"))
    commands = parser.add_subparsers(dest="command", required=True)
    serve.add_flags(commands.add_parser("serve", help="start an OpenAI-compatible server"))
    ask.add_flags(commands.add_parser("ask", help="answer one question, with no server"))
    check.add_flags(
        commands.add_parser("check", help="test the speech of a running OpenAI-compatible server")
    )
    bench.add_flags(commands.add_parser("bench", help="time a running OpenAI-compatible server under load"))
    return parser
