"""The entry point."""

import os
import sys
from importlib import import_module

from antiphon.cli.flags import build_parser
from antiphon.compat.flags import read_flags
from antiphon.protocol.errors import AntiphonError


def main() -> None:
    try:
        flags = read_flags(build_parser())
        # Each command imports only what it needs, so that --help is instant.
        getattr(import_module(f"antiphon.cli.{flags.command}"), flags.command)(flags)
    except AntiphonError as error:
        sys.exit(f"antiphon: {error.message}")
    except BrokenPipeError:  # As under `head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        sys.exit(f"antiphon: {error}.")
    except KeyboardInterrupt:
        sys.exit(130)
