import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from antiphon.media.image import decode_image, image_from_pil
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from tests.media.inputs import picture_file

pytestmark = pytest.mark.filterwarnings("error")

NOISE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def decode(data, max_side=512):
    return decode_image(data, 120_000_000, max_side)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP", "PPM"])
def test_small_pictures_are_exact(format):
    np.testing.assert_array_equal(decode(picture_file(Image.fromarray(NOISE), format, lossless=True)), NOISE)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("1", 1, "PNG", 255),
        ("L", 100, "JPEG", 100),
        ("LA", (0, 128), "PNG", 127),
        ("RGBA", (9, 9, 9, 0), "PNG", 255),
        ("RGBA", (255, 0, 0, 128), "WEBP", (255, 127, 127)),
        ("RGB", (200, 100, 50), "AVIF", (200, 100, 50)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("I;16", 100 * 257, "PNG", 100),
        ("I;16B", 100 * 257, "TIFF", 100),
        ("I", 100 * 257, "TIFF", 100),
        ("I", 100, "TIFF", 100),
        ("F", 0.4, "TIFF", 102),
    ],
)
def test_modes(mode, colour, format, expected):
    pixels = decode(picture_file(Image.new(mode, (6, 4), colour), format))
    assert (pixels.shape, pixels.dtype) == ((4, 6, 3), np.uint8)
    np.testing.assert_allclose(pixels[2, 2], expected, atol=3)


@pytest.mark.parametrize(("mode", "format"), [("P", "PNG"), ("P", "GIF"), ("L", "PNG"), ("I;16", "PNG")])
def test_a_transparent_colour_is_white(mode, format):
    assert decode(picture_file(Image.new(mode, (2, 2)), format, transparency=0)).min() == 255


@pytest.mark.parametrize("format", ["GIF", "MPO", "WEBP", "TIFF"])
def test_the_first_of_several_frames_is_used(format):
    first, second = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    pixels = decode(picture_file(first, format, save_all=True, append_images=[second]))
    np.testing.assert_allclose(pixels[4, 4], (255, 0, 0), atol=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    file = picture_file(Image.fromarray(NOISE), format, exif=exif)
    pixels = decode(file)
    assert pixels.shape == ((30, 20, 3) if orientation > 4 else (20, 30, 3))
    np.testing.assert_array_equal(pixels, ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert decode(file, 15).shape == ((15, 10, 3) if orientation > 4 else (10, 15, 3))


def test_a_picture_is_turned_though_another_tag_is_damaged_or_it_is_transparent():
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert decode(picture_file(Image.new("RGBA", (30, 20)), exif=exif)).shape == (30, 20, 3)


def test_damaged_exif_is_ignored():
    np.testing.assert_array_equal(decode(picture_file(Image.fromarray(NOISE), exif=b"not exif")), NOISE)


@pytest.mark.parametrize(
    ("size", "shape"),
    [((1, 1), (1, 1)), ((20_000, 1), (1, 512)), ((2, 9000), (512, 1)), ((8000, 6000), (384, 512))],
)
def test_large_pictures_are_reduced(size, shape):
    pixels = decode(picture_file(Image.new("L", size, 90), "JPEG"))
    assert pixels.shape == (*shape, 3)
    assert (pixels == 90).all()


def claiming_size(format, side):
    file = bytearray(picture_file(Image.new("L", (1, 1)), format))
    if format == "GIF":
        start = file.index(b",\0\0\0\0") + 5
        file[start : start + 4] = struct.pack("<HH", side, side)
    else:
        file[16:24] = struct.pack(">II", side, side)
        file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
@pytest.mark.parametrize("side", [12_000, 40_000])
def test_the_pixel_limit_is_read_from_the_header(format, side):
    with pytest.raises(LimitExceeded, match="limit of 120,000,000 pixels"):
        decode(claiming_size(format, side))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("pillows_limit", [400, 100], ids=["warning", "refusal"])
def test_pillows_own_limit_gives_way_to_ours(format, pillows_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    np.testing.assert_array_equal(decode_image(picture_file(Image.fromarray(NOISE), format), 600, 30), NOISE)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<svg></svg>", "is text"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "send JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC"),
        (picture_file(Image.fromarray(NOISE))[:200], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(data, cause):
    with pytest.raises(InvalidRequest, match=cause):
        decode(data)


def test_a_callers_image_is_left_as_it_was():
    image = Image.open(io.BytesIO(picture_file(Image.new("RGB", (64, 32)), "JPEG")))
    assert image_from_pil(image, 10_000, 8).shape == (4, 8, 3)
    assert image.size == (64, 32)
    with pytest.raises(LimitExceeded, match="100 pixels"):
        image_from_pil(image, 100, 8)
