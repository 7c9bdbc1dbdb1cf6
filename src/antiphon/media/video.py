"""Samples frames evenly from a video."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from antiphon.media.audio import decode_sound_track
from antiphon.media.container import decode_packet, open_container, read_packets
from antiphon.media.image import as_pil, fit_within, image_from_pil
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.limits import Limits
from antiphon.protocol.parts import Pixels, Video

# Bare frames carry no timing; this is the rate at which models usually sample.
BARE_FRAMES_PER_SECOND = 2
_UNSTATED_FRAME_RATE = 25


@dataclass(frozen=True)
class _Timeline:
    """What the packets say without being decoded. A packet's number is its place in the file."""

    times: list[float]
    keyframes: list[int]
    shown: list[int]  # In display order.
    seconds: float

    def sample(self, count: int) -> list[int]:
        """The packets on screen in the middle of `count` equal spans."""
        starts = [self.times[number] - self.times[self.shown[0]] for number in self.shown]
        middles = ((span + 0.5) * self.seconds / count for span in range(count))
        return [self.shown[bisect_right(starts, middle) - 1] for middle in middles]

    def needed_for(self, wanted: list[int]) -> set[int]:
        """The packets from each wanted one back to its keyframe."""
        needed: set[int] = set()
        for number in wanted:
            earlier = reversed(self.keyframes[: bisect_right(self.keyframes, number)])
            # A frame shown before the keyframe that it follows in the file also needs the group before.
            first = next((key for key in earlier if self.times[key] <= self.times[number]), 0)
            needed.update(range(first, number + 1))
        return needed


def decode_video(
    data: bytes, limits: Limits, *, fps: float, max_frames: int, max_side: int, with_sound: bool
) -> Video:
    """Keeps about `fps` frames a second, at least one and at most `max_frames`, all of one size."""
    with open_container(data, "video") as container:
        timeline = _read_timeline(container, limits)
    count = max(1, round(min(timeline.seconds * fps, max_frames, len(timeline.shown))))
    with open_container(data, "video") as container:
        frames = _keep_frames(container, timeline, timeline.sample(count), limits, max_side)
    # A sound track often runs a little past the last frame.
    sound = decode_sound_track(data, limits.max_video_seconds + 1) if with_sound else None
    return Video(frames, timeline.seconds, sound if sound and sound.seconds else None)


def video_from_frames(
    frames: np.ndarray | Sequence[np.ndarray | Image.Image], limits: Limits, *, max_frames: int, max_side: int
) -> Video:
    """Takes PIL images or arrays shaped (height, width, 3), with values to 255 or floats to 1."""
    if not isinstance(frames, Sized) or not len(frames):
        raise InvalidRequest("The video has no frames.")
    _check_frame_count(len(frames), limits)
    count = max(1, min(len(frames), max_frames))
    chosen = [frames[(2 * span + 1) * len(frames) // (2 * count)] for span in range(count)]
    images = (as_pil(frame, allow_grey=False) for frame in chosen)  # Or one picture's rows would be frames.
    kept = tuple(image_from_pil(image, limits.max_video_pixels, max_side) for image in images)
    if len({pixels.shape for pixels in kept}) > 1:
        raise InvalidRequest("The frames of a video must all be the same size.")
    return Video(kept, len(frames) / BARE_FRAMES_PER_SECOND)


def _video_stream(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            if stream.codec_context is None:
                raise InvalidRequest("The video track uses a codec that is not supported.")
            return stream
    raise InvalidRequest(
        f"The file has {'only audio and ' if container.streams.audio else ''}no video track."
    )


def _read_timeline(container: InputContainer, limits: Limits) -> _Timeline:
    stream = _video_stream(container)
    _check_frame_size(stream.codec_context.width, stream.codec_context.height, limits)
    tick = float(stream.time_base or 0)
    usual_duration = 1 / float(stream.guessed_rate or _UNSTATED_FRAME_RATE)
    times: list[float] = []
    keyframes: list[int] = []
    shown: list[int] = []
    next_time = end = 0.0
    for number, packet in enumerate(read_packets(container, stream)):
        _check_frame_count(number + 1, limits)
        stamp = packet.dts if packet.pts is None else packet.pts
        times.append(next_time if stamp is None else stamp * tick)
        next_time = times[-1] + (max(packet.duration or 0, 0) * tick or usual_duration)
        if packet.is_keyframe:
            keyframes.append(number)
        if not packet.is_discard:  # A trimmed MP4 keeps hidden frames that later ones depend on.
            end = max(end, next_time) if shown else next_time
            shown.append(number)
    if not shown:
        raise InvalidRequest("The video has no frames.")
    shown.sort(key=times.__getitem__)
    seconds = end - times[shown[0]]
    if round(seconds, 2) > limits.max_video_seconds:
        raise LimitExceeded(f"The video is longer than the limit of {limits.max_video_seconds} seconds.")
    return _Timeline(times, keyframes, shown, seconds)


def _keep_frames(
    container: InputContainer, timeline: _Timeline, wanted: list[int], limits: Limits, max_side: int
) -> tuple[Pixels, ...]:
    stream = _video_stream(container)
    # Frames can grow mid-stream. The margin covers the decoder's padding.
    stream.codec_context.options = {"max_pixels": str(min(2 * limits.max_video_pixels + 2**16, 2**31 - 1))}
    stream.codec_context.thread_type = "AUTO"
    kept: list[Pixels] = []
    frame = None
    for frame in _decode_only(container, stream, timeline.needed_for(wanted)):
        _check_frame_size(frame.width, frame.height, limits)
        time = timeline.times[frame.pts or 0]
        while len(kept) < len(wanted) and timeline.times[wanted[len(kept)]] <= time:
            kept.append(_to_pixels(frame, stream, max_side, kept))
    if frame is None:
        raise InvalidRequest("The video is damaged: none of its frames can be decoded.")
    while len(kept) < len(wanted):  # The end of the file is damaged.
        kept.append(_to_pixels(frame, stream, max_side, kept))
    return tuple(kept)


def _decode_only(
    container: InputContainer, stream: av.VideoStream, needed: set[int]
) -> Iterator[av.VideoFrame]:
    """Skips packets instead of seeking, which needs an index. Each frame's `pts` is its packet's number."""
    for number, packet in enumerate(read_packets(container, stream)):
        if number in needed:
            packet.pts = packet.dts = number
            yield from decode_packet(stream, packet)
            if number + 1 not in needed:
                yield from decode_packet(stream, None)
                stream.codec_context.flush_buffers()


def _to_pixels(frame: av.VideoFrame, stream: av.VideoStream, max_side: int, earlier: list[Pixels]) -> Pixels:
    turns = round(frame.rotation / 90)
    if earlier:
        height, width = np.rot90(earlier[0], -turns).shape[:2]
    else:
        shown_width = frame.width * float(stream.sample_aspect_ratio or 1)
        width, height = fit_within(shown_width, frame.height, max_side)
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="LANCZOS")
    return np.rot90(pixels, turns).astype(np.uint8, order="C")


def _check_frame_count(count: int, limits: Limits) -> None:
    if count > limits.max_video_frames:
        raise LimitExceeded(f"The video has more than the limit of {limits.max_video_frames:,} frames.")


def _check_frame_size(width: int, height: int, limits: Limits) -> None:
    if width * height > limits.max_video_pixels:
        raise LimitExceeded(
            f"The video is {width}x{height}, over the limit of {limits.max_video_pixels:,} pixels a frame."
        )
