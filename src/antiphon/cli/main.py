"""The entry point."""

import sys
from importlib import import_module

from antiphon.cli.flags import build_parser
from antiphon.types.errors import AntiphonError


def main() -> None:
    flags = build_parser().parse_args()
    try:
        # Each command imports only what it needs, so that --help is instant.
        getattr(import_module(f"antiphon.cli.{flags.command}"), flags.command)(flags)
    except AntiphonError as error:
        sys.exit(f"antiphon: {error.message}")
    except KeyboardInterrupt:
        sys.exit(130)
