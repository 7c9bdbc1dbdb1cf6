"""Turns any ordinary picture into upright RGB pixels, and pixels into a file."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from antiphon.media.sniff import PICTURE_FORMATS, unreadable
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.parts import Pixels

ImageFormat = Literal["png", "jpeg", "webp"]

# What Pillow raises for a damaged file
_DECODER_ERRORS = (
    OSError, SyntaxError, ValueError, TypeError, LookupError, EOFError, RuntimeError, ArithmeticError,
    struct.error,
)  # fmt: skip


def decode_image(data: bytes, max_pixels: int, max_side: int) -> Pixels:
    """Decodes a picture file, or the first frame of an animation."""
    try:
        with _own_pixel_limit(max_pixels), Image.open(io.BytesIO(data), formats=PICTURE_FORMATS) as image:
            _check_size(image, max_pixels)
            size = fit_within(*image.size, max_side)
            image.draft(None, size)  # Lets a JPEG decode at a fraction of its size.
            return _to_pixels(image, size)
    except _DECODER_ERRORS as error:
        raise unreadable(data, "picture", "JPEG, PNG, WebP, GIF, AVIF, TIFF or BMP") from error


def encode_image(pixels: Pixels, format: ImageFormat, quality: int = 100) -> bytes:
    """A PNG loses nothing at any quality. Packing it harder takes far longer, and saves little."""
    options = {"compress_level": 1} if format == "png" else {"quality": quality}
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def as_pil(picture: ArrayLike | Image.Image, allow_grey: bool = True) -> Image.Image:
    """An array may be grey, RGB or RGBA, with values to 255 or floats to 1."""
    if isinstance(picture, Image.Image):
        return picture
    expected = "A picture or a video frame must be numbers shaped (height, width, 3)"
    try:
        values = np.asarray(picture)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{expected}.") from error
    is_shaped = (allow_grey and values.ndim == 2) or values.shape[2:] in ((3,), (4,))
    if not is_shaped or values.dtype.kind not in "fiu" or not values.size:
        raise InvalidRequest(f"{expected}, not {values.shape}.")
    if values.dtype.kind == "f":
        values = np.nan_to_num(values * 255 if values.max() <= 1 else values).round()
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def image_from_pil(image: Image.Image, max_pixels: int, max_side: int) -> Pixels:
    _check_size(image, max_pixels)
    try:
        with _own_pixel_limit(max_pixels):
            return _to_pixels(image, fit_within(*image.size, max_side))
    except _DECODER_ERRORS as error:
        raise InvalidRequest(f"The picture cannot be read: {error}.") from error


def fit_within(width: float, height: float, max_side: int) -> tuple[int, int]:
    """The size with the same shape whose sides are at most `max_side`. It never enlarges."""
    scale = min(1, max_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


@contextmanager
def _own_pixel_limit(max_pixels: int) -> Iterator[None]:
    """Pillow warns from its own limit on, and refuses from twice that, which must not come before ours."""
    if Image.MAX_IMAGE_PIXELS and max_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError as error:
        raise LimitExceeded(f"The picture is over the limit of {max_pixels:,} pixels.") from error


def _check_size(image: Image.Image, max_pixels: int) -> None:
    width, height = image.size
    if not width * height:
        raise InvalidRequest("The picture has no pixels.")
    if width * height > max_pixels:
        raise LimitExceeded(f"The picture is {width}x{height}, over the limit of {max_pixels:,} pixels.")


def _to_pixels(image: Image.Image, size: tuple[int, int]) -> Pixels:
    image.load()  # Loading turns a TIFF upright and removes its tag, so it comes first.
    metadata = image.info.copy()
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")  # Converting always copies.
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    image = image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    image.info = metadata  # It is turned last, when it is small.
    with suppress(*_DECODER_ERRORS):  # Damaged metadata is no reason to refuse good pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return np.array(image)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255. Modes I and F state no range, so the peak suggests one."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    peak = float(values.max())
    usual_whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((level for level in usual_whites if peak <= level), peak)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    values.clip(0, out=values)
    values *= 255 / white
    return Image.fromarray(values.round(out=values).astype(np.uint8))
