"""Explains why bytes could not be read."""

import io
import re
from contextlib import suppress

from PIL import Image

from antiphon.protocol.errors import InvalidRequest

PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "TIFF", "BMP", "PPM")
# The usual mistakes, which neither Pillow nor FFmpeg names: an iPhone's photo, and an error page.
_SIGNATURES = {
    "in HEIC format": rb".{4}ftyp(.{4}){0,6}he[iv][cxms]",
    "text": rb"[^\x00-\x08\x0e-\x1f\xff]+\Z",
}


def is_picture(data: bytes) -> bool:
    with suppress(Exception), Image.open(io.BytesIO(data), formats=PICTURE_FORMATS):
        return True
    return False


def unreadable(data: bytes, kind: str, formats: str) -> InvalidRequest:
    """The error for `data` that was sent as `kind` but is in none of `formats`."""
    if not data:
        return InvalidRequest(f"The {kind} is empty (0 bytes).")
    matches = (name for name, signature in _SIGNATURES.items() if re.match(signature, data[:512], re.DOTALL))
    if content := "a picture" if kind != "picture" and is_picture(data) else next(matches, None):
        return InvalidRequest(f"The {kind} cannot be read because the data is {content}; send {formats}.")
    return InvalidRequest(f"The {kind} is damaged or in an unknown format; send {formats}.")
