"""The log of either process. Its lines name their request, and hold nothing that a client sent."""

import logging
import sys
import traceback
from contextvars import ContextVar
from typing import Any

from antiphon.protocol.errors import AntiphonError, OutOfMemory

REQUEST_ID = ContextVar("request_id", default="")
# These tell of types and shapes. Others, such as KeyError and ValueError, quote the value at fault.
_QUOTE_NO_INPUT = (
    ArithmeticError,
    AttributeError,
    IndexError,
    MemoryError,
    NameError,
    RuntimeError,
    TypeError,
)

logger = logging.getLogger(__name__)


def _innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = REQUEST_ID.get()
        line = f"[{request_id}] {record.message}" if request_id else record.message
        is_dated = request_id or record.levelno >= logging.ERROR or record.name.endswith(".supervisor")
        return f"{self.formatTime(record)} {line}" if is_dated else line

    def formatException(self, info: Any) -> str:
        error = _innermost(info[1])
        message = f": {error}" if isinstance(error, _QUOTE_NO_INPUT) else ""
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"Traceback (most recent call last):\n{frames}{type(error).__name__}{message}"


def start_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    logging.getLogger().addHandler(handler)
    logging.getLogger("antiphon").setLevel(logging.INFO)


def explained(error: BaseException) -> AntiphonError:
    """What to tell the client of any failure. One that was not foreseen is logged."""
    error = _innermost(error)
    if isinstance(error, AntiphonError):
        return error
    logger.error("A request failed", exc_info=error)
    # torch raises a RuntimeError, on a CPU as on a GPU.
    is_torchs = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )
    if is_torchs or isinstance(error, MemoryError):
        return OutOfMemory("The server ran out of memory for this request: send less, or try later.")
    return AntiphonError(f"The request failed with {type(error).__name__}; the server's log has the details.")
