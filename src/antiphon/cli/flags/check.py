"""The flags of `antiphon check`."""

from argparse import ArgumentParser
from pathlib import Path


def add_flags(check: ArgumentParser) -> None:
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
