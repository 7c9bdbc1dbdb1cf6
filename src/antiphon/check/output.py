"""What `check` and `bench` print and save."""

import asyncio
import tempfile
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from antiphon.protocol.errors import AntiphonError


def printable(text: str) -> str:
    """A server's text must not move the cursor or start a line of its own."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(line: str) -> None:
    print(printable(line), flush=True)


def run_printably(command: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.run(command)
    except AntiphonError as error:  # Its message may quote the server.
        raise AntiphonError(printable(error.message)) from error


def new_folder(parent: Path) -> Path:
    """One for each run, so that old results are not taken for new."""
    parent.mkdir(parents=True, exist_ok=True)
    return parent / Path(tempfile.mkdtemp("", time.strftime("%Y%m%d-%H%M%S-"), parent)).name
