"""Opens untrusted audio and video files with FFmpeg."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from antiphon.media.sniff import unreadable
from antiphon.media.yielding import give_way

# Playlists and scripts (hls, concat, dash) name other files, so only self-contained formats are listed.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,apng,asf,au,avi,caf,dts,dv,eac3,flac,flv,gif,h264,hevc,ivf,loas,m4v,matroska,"
    "mov,mp3,mpeg,mpegts,mpegvideo,mxf,nistsphere,nut,obu,ogg,rm,tta,voc,w64,wav,wv,yuv4mpegpipe"
)
# A file's tags need not be UTF-8. PyAV 19, which needs Python 3.12, takes any and has dropped the argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
_USUAL_FORMATS = {"audio": "WAV, MP3, FLAC, Ogg, WebM or M4A", "video": "MP4, MOV, WebM, MKV or GIF"}


def open_container(data: bytes, kind: str) -> InputContainer:
    """`kind` is "audio" or "video", for the error message."""
    try:
        return av.open(
            io.BytesIO(data),
            "r",
            container_options={"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"},
            # Probing would otherwise decode a picture before its size has been checked.
            options={"skip_frame": "all"},
            **_ANY_TAGS,
        )
    # A damaged file can ask for a seek that BytesIO refuses, which surfaces as a built-in error.
    except (av.FFmpegError, ValueError, OverflowError) as error:
        raise unreadable(data, kind, _USUAL_FORMATS[kind]) from error


def read_packets(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    """The stream's packets, up to the end of the file or the point where it is cut off."""
    with suppress(av.FFmpegError, ValueError, OverflowError):
        for packet in container.demux(stream):
            give_way()
            if packet.size:
                yield packet


def decode_packet(stream: Stream, packet: av.Packet | None) -> list:
    """The frames that `packet` completes, or none if it is damaged. `None` drains the decoder."""
    try:
        return stream.codec_context.decode(packet)  # type: ignore[attr-defined]
    except av.FFmpegError:
        return []
