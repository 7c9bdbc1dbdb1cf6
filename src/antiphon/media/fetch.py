"""Gets the bytes that a media URL names."""

import asyncio
import base64
import os
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from antiphon.media.download import check_size, download
from antiphon.types.errors import InvalidRequest
from antiphon.types.limits import MediaAccess

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


async def fetch(url: str, access: MediaAccess, max_bytes: int) -> bytes:
    scheme, _, rest = url.strip().partition(":")
    match scheme.lower():
        case "data":
            data = await asyncio.to_thread(_decode_data_url, rest)
        case "file":
            data = await asyncio.to_thread(_read_file, url.strip(), access, max_bytes)
        case "http" | "https":
            data = await download(url.strip(), access.allowed_media_domains, max_bytes)
        case _:
            raise InvalidRequest("A media URL must start with data:, http:, https: or file:.")
    check_size(len(data), max_bytes)
    return data


def decode_base64(text: str) -> bytes:
    """Accepts either alphabet, whitespace and missing padding."""
    try:
        digits = text.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n\f\v").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise InvalidRequest("The media data is not valid base64.") from error


def _decode_data_url(rest: str) -> bytes:
    _, comma, payload = rest.partition(",")
    # Browsers write a comma into the type itself: video/webm;codecs=vp8,opus;base64,...
    marker = rest[:256].lower().find(";base64,")
    if marker >= 0:
        payload = rest[marker + len(";base64,") :]
    elif not comma:
        raise InvalidRequest("A data: URL needs a comma before its data, as in data:image/png;base64,....")
    data = unquote_to_bytes(payload.encode(errors="replace"))
    return decode_base64(data.decode("latin-1")) if marker >= 0 else data


def _read_file(url: str, access: MediaAccess, max_bytes: int) -> bytes:
    if not access.allowed_local_media_path:
        raise InvalidRequest("file: URLs are refused unless the server has --allowed-local-media-path.")
    # One answer for every failure, so that it says nothing about which files exist.
    refusal = InvalidRequest("The file: URL must name a readable file under --allowed-local-media-path.")
    try:
        parts = urlsplit(url)
        path = Path(os.path.realpath(url2pathname(parts.path)))
        inside = path.is_relative_to(os.path.realpath(os.path.expanduser(access.allowed_local_media_path)))
        if parts.netloc not in ("", "localhost") or not inside or not path.is_file():
            raise refusal
        check_size(path.stat().st_size, max_bytes)
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise refusal from error
