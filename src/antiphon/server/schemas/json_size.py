"""Refuses JSON that would be slow to parse. The parser holds the GIL, so a thread would spare no one."""

from antiphon.protocol.errors import LimitExceeded
from antiphon.protocol.limits import (
    MAX_JSON_ESCAPES,
    MAX_JSON_OBJECTS,
    MAX_JSON_SYNTAX_BYTES,
    MAX_JSON_VALUES,
)

_PIECE_BYTES = 2**16


def check_json_size(body: bytes) -> None:
    """What is inside strings does not count, escapes aside. It stops at the first piece past a limit."""
    if len(body) <= MAX_JSON_OBJECTS:
        return
    values = brackets = quotes = escapes = syntax_bytes = start = 0
    while piece := body[start : start + _PIECE_BYTES]:
        start += _PIECE_BYTES
        if b"\\" in piece:
            escapes += piece.count(b"\\")
            piece = piece.replace(b"\\\\", b"")
            start += piece.endswith(b"\\")  # The next byte is escaped.
            piece = piece.replace(b'\\"', b"")
        stretches = piece.split(b'"') if b'"' in piece else [piece]  # `in` is far faster, and base64 is long.
        syntax = b"".join(stretches[quotes % 2 :: 2])
        values += syntax.count(b",")
        quotes += len(stretches) - 1
        brackets += syntax.count(b"[") + syntax.count(b"{")
        syntax_bytes += len(syntax)
        for count, most, what in (
            (values, MAX_JSON_VALUES, "comma-separated values"),
            (brackets + quotes // 2, MAX_JSON_OBJECTS, "strings, arrays and objects"),
            (escapes, MAX_JSON_ESCAPES, "backslashes"),
            (syntax_bytes, MAX_JSON_SYNTAX_BYTES, "bytes outside strings"),
        ):
            if count > most:
                raise LimitExceeded(f"The JSON is over the limit of {most:,} {what}.")
