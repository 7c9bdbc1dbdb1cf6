"""Makes the files that the media tests decode."""

import io
import struct
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np


def tone(seconds=1.0, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def pitch(samples, rate=16_000):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def amplitude(samples):
    return float(np.sqrt(2 * np.mean(np.square(samples))))


def wav(channels, rate=16_000, size=None):
    """A float WAV with no channel layout, from an array shaped (channels, n)."""
    count, data = len(channels), np.asarray(channels, "<f4").T.tobytes()
    size = len(data) if size is None else size
    layout = struct.pack("<IHHIIHH", 16, 3, count, rate, 4 * count * rate, 4 * count, 32)
    return b"RIFF" + struct.pack("<I", size) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", size) + data


def _open(muxer, live):
    file = io.BytesIO()
    return file, av.open(SimpleNamespace(write=file.write) if live else file, "w", muxer)


def _write_sound(container, stream, samples):
    planes = np.tile(samples, (stream.layout.nb_channels, 1))
    frame = av.AudioFrame.from_ndarray(planes, "fltp", stream.layout.name)
    frame.sample_rate, frame.pts = stream.rate, 0
    container.mux(stream.encode(frame) + stream.encode(None))


def audio_file(muxer, codec, rate=48_000, layout="mono", seconds=1.0, live=False, cover=False):
    """A 440 Hz tone. A live file is written without seeking, so its header has no duration."""
    file, container = _open(muxer, live)
    with container:
        stream = container.add_stream(codec, rate, layout=layout)
        if cover:
            art = container.add_stream("png", width=8, height=8, pix_fmt="rgb24")
            art.disposition = av.stream.Disposition.attached_pic.value
            container.mux(art.encode(av.VideoFrame(8, 8, "rgb24")) + art.encode(None))
        _write_sound(container, stream, tone(seconds, rate))
    return file.getvalue()


def video_file(
    muxer="mp4",
    codec="libx264",
    stamps=range(40),
    *,
    pix_fmt="yuv420p",
    options=None,
    live=False,
    sound=None,
    rotation=0,
    pixel_shape=None,
):
    """64x48, stamped in tenths of a second. Frame n is grey 6n, with a white top left corner."""
    file, container = _open(muxer, live)
    with container:
        stream = container.add_stream(codec, 10, options, width=64, height=48, pix_fmt=pix_fmt)
        if rotation:
            stream.set_display_rotation(rotation)
        if pixel_shape:
            stream.codec_context.sample_aspect_ratio = pixel_shape
        if sound is not None:
            _write_sound(container, container.add_stream("aac", 16_000, layout="mono"), sound)
        for number, stamp in enumerate(stamps):
            pixels = np.full((48, 64, 3), 6 * number, np.uint8)
            pixels[:8, :8] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def picture_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
