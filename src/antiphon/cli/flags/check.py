"""The flags of `antiphon check`."""

from argparse import ArgumentParser
from pathlib import Path


def add_server_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1", metavar="URL", help="(%(default)s)")
    parser.add_argument("--model", metavar="NAME", help="by default, the first that the server lists")
    parser.add_argument("--api-key", default="", metavar="KEY", help="sent as a bearer token")
    parser.add_argument("--voice", metavar="NAME", help="by default, the server's own")


def add_flags(check: ArgumentParser) -> None:
    add_server_flags(check)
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
