"""Gets the bytes that a media URL names."""

import asyncio
import base64
import io
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from antiphon.media.download import check_size, download
from antiphon.media.yielding import SMALL_BYTES, give_way
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import MediaAccess

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SCHEME, _BASE64 = re.compile(r"\s{0,4096}(\w{1,5}):"), re.compile(";base64,", re.IGNORECASE)
_MAX_URL_CHARS = 16_384  # Unless it is the data itself
_PIECE_CHARS = 2**18
_READERS = ThreadPoolExecutor(4, "fetch")  # Not the default threads, which encode speech


async def fetch(url: str, access: MediaAccess, max_bytes: int) -> bytes:
    loop, scheme = asyncio.get_running_loop(), _SCHEME.match(url)
    match scheme and scheme[1].lower():
        case "data":
            data = await loop.run_in_executor(_READERS, copy_context().run, _decode_data_url, url)
        case "file" | "http" | "https" if len(url) > _MAX_URL_CHARS:
            raise LimitExceeded(f"The URL is over the limit of {_MAX_URL_CHARS:,} characters.")
        case "file":
            data = await loop.run_in_executor(_READERS, _read_file, url.strip(), access, max_bytes)
        case "http" | "https":
            data = await download(url.strip(), access.allowed_media_domains, max_bytes)
        case _:
            raise InvalidRequest("A media URL must start with data:, http:, https: or file:.")
    check_size(len(data), max_bytes)
    return data


def decode_base64(text: str) -> bytes:
    """Accepts either alphabet, whitespace and missing padding."""
    return _from_base64(_pieces(text, 0))


def _pieces(text: str, start: int) -> Iterator[bytes]:
    """One `b64decode` of 100 MB takes 130 MB more, and holds the GIL for 0.4 s while others' audio waits."""
    while start < len(text):
        if start > SMALL_BYTES:
            give_way()
        end = start + _PIECE_CHARS
        end = escape if (escape := text.find("%", end - 2, end)) > 0 else end
        yield text[start:end].encode(errors="replace")
        start = end


def _from_base64(pieces: Iterable[bytes]) -> bytes:
    data, held = io.BytesIO(), b""
    try:
        for piece in pieces:
            padded = held + piece.translate(_FROM_URL_SAFE, b" \t\r\n\f\v")
            if b"=" in (digits := padded.rstrip(b"=")):
                raise ValueError("Padding in the middle")
            whole = len(digits) - len(digits) % 4
            data.write(base64.b64decode(digits[:whole], validate=True))
            held = padded[whole : len(digits) + 1]
        held = held.rstrip(b"=")
        data.write(base64.b64decode(held + b"=" * (-len(held) % 4), validate=True))
    except ValueError as error:
        raise InvalidRequest("The media data is not valid base64.") from error
    return data.getvalue()


def _decode_data_url(url: str) -> bytes:
    # Browsers write a comma into the type itself: video/webm;codecs=vp8,opus;base64,...
    if marker := _BASE64.search(url, 0, url.find(":") + 257):
        return _from_base64(map(unquote_to_bytes, _pieces(url, marker.end())))
    if (comma := url.find(",")) < 0:
        raise InvalidRequest("A data: URL needs a comma before its data, as in data:image/png;base64,....")
    return b"".join(map(unquote_to_bytes, _pieces(url.rstrip(), comma + 1)))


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
