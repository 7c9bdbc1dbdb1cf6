"""Explains why bytes could not be read."""

import re

from antiphon.protocol.errors import InvalidRequest

_PICTURE = rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF.{4}WEBP|II\*\0|MM\0\*|BM.{4}\0{4}|.{4}ftypavi[fs]"
_SIGNATURES = {
    "in HEIC format": rb".{4}ftyp(.{4}){0,6}he[iv][cxms]",
    "a picture": _PICTURE,
    "text": rb"[^\x00-\x08\x0e-\x1f\xff]+\Z",
}


def is_picture(data: bytes) -> bool:
    return bool(re.match(_PICTURE, data, re.DOTALL))


def unreadable(data: bytes, kind: str, formats: str) -> InvalidRequest:
    """The error for `data` that was sent as `kind` but is in none of `formats`."""
    if not data:
        return InvalidRequest(f"The {kind} is empty (0 bytes).")
    for content, signature in _SIGNATURES.items():
        if content != f"a {kind}" and re.match(signature, data[:512], re.DOTALL):
            return InvalidRequest(f"The {kind} cannot be read because the data is {content}; send {formats}.")
    return InvalidRequest(f"The {kind} is damaged or in an unknown format; send {formats}.")
