"""Turns any recording into mono samples at `INPUT_RATE`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, groupby, islice

import av
import numpy as np
from numpy.typing import ArrayLike

from antiphon.media.container import decode_packet, open_container, read_packets
from antiphon.media.convert import Converter
from antiphon.media.sniff import is_picture
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.parts import INPUT_RATE, Audio, Samples

# Samples of any numeric type, shaped (channels, n), and their rate.
Block = tuple[np.ndarray, int]

_FRAMES_PER_BLOCK = 32
_SAMPLES_PER_BLOCK = 2**16
# Unrelated channels keep all their energy when summed, and opposite ones keep none.
_CANCELLED_ENERGY = 0.25
# Some float files hold integer-sized values. Anything larger, and NaN, is damage and becomes silence.
_LARGEST_SAMPLE = np.float32(2**31)


def decode_audio(data: bytes, max_seconds: float) -> Audio:
    """Decodes the first audio track of a file in any format."""
    sound = decode_sound_track(data, max_seconds)
    if sound is None:
        raise InvalidRequest(f"The file {'is a picture and ' if is_picture(data) else ''}has no audio track.")
    return _require_samples(sound)


def decode_sound_track(data: bytes, max_seconds: float) -> Audio | None:
    """Like `decode_audio`, but the track may be missing (None) or hold no samples."""
    with open_container(data, "audio") as container:
        if not container.streams.audio:
            return None
        stream = container.streams.audio[0]
        if (codec := stream.codec_context) is None or (codec.format and codec.format.name.startswith("s64")):
            raise InvalidRequest("The audio track uses a codec that is not supported.")
        # Headers overstate streamed and cut-off files, so the packets decide; counting them is quick.
        if not 0 < (container.duration or 0) <= max_seconds * av.time_base and stream.time_base:
            most_ticks = (max_seconds + 1) / stream.time_base  # Packets include the codec's padding.
            durations = (packet.duration or 0 for packet in read_packets(container, stream))
            if any(ticks > most_ticks for ticks in accumulate(durations)):
                raise _too_long(max_seconds)
    return _to_mono(lambda: _decode_blocks(data), max_seconds)


def audio_from_array(array: ArrayLike, rate: int, max_seconds: float) -> Audio:
    """Takes floats or integer PCM shaped (n,), (n, channels) or (channels, n)."""
    expected = "Audio must be an array of numbers shaped (samples,) or (samples, channels)."
    try:
        channels = np.atleast_2d(np.asarray(array))
    except (TypeError, ValueError) as error:
        raise InvalidRequest(expected) from error
    if channels.ndim > 2 or channels.dtype.kind not in "fiu":
        raise InvalidRequest(expected)
    if channels.shape[0] > channels.shape[1]:
        channels = channels.T
    starts = range(0, channels.shape[1] if channels.size else 0, _SAMPLES_PER_BLOCK)
    blocks = [(channels[:, start : start + _SAMPLES_PER_BLOCK], int(rate)) for start in starts]
    return _require_samples(_to_mono(lambda: blocks, max_seconds))


def decode_pcm16(data: bytes, rate: int, max_seconds: float) -> Audio:
    """Takes headerless little-endian mono samples. A trailing half sample is ignored."""
    return audio_from_array(np.frombuffer(data, "<i2", len(data) // 2), rate, max_seconds)


def _decode_blocks(data: bytes) -> Iterator[Block]:
    with open_container(data, "audio") as container:
        stream = container.streams.audio[0]
        packets = chain(read_packets(container, stream), [None])
        frames = (frame for packet in packets for frame in decode_packet(stream, packet))
        for (rate, count, _), run in groupby(
            frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels, frame.format.name)
        ):
            while batch := list(islice(run, _FRAMES_PER_BLOCK)):
                samples = np.concatenate([frame.to_ndarray() for frame in batch], axis=1)
                yield samples if batch[0].format.is_planar else samples.reshape(-1, count).T, rate


def _to_mono(read_blocks: Callable[[], Iterable[Block]], max_seconds: float) -> Audio:
    """The mean of the channels or, where that cancels, the loudest one, which takes a second reading."""
    samples, loudest = _mix(read_blocks(), max_seconds, {})
    if loudest:
        del samples
        samples, _ = _mix(read_blocks(), max_seconds, loudest)
    return Audio(samples)


def _mix(blocks: Iterable[Block], max_seconds: float, solo: dict[int, int]) -> tuple[Samples, dict[int, int]]:
    """`solo` and the second result map a channel count to the channel to use instead of the mean."""
    converter = Converter(INPUT_RATE)
    mixed = bytearray()  # Grows in place, where joining pieces would need twice the memory.
    seconds = 0.0
    energies: dict[int, np.ndarray] = {}  # Of each channel and, last, of their sum.
    for block, rate in blocks:
        if not 1000 <= rate <= 768_000:
            raise InvalidRequest(f"The audio's sample rate must be from 1000 to 768000 Hz, not {rate}.")
        count, length = block.shape
        seconds += length / rate
        if seconds > max_seconds + 1e-6:
            raise _too_long(max_seconds)
        channels = _to_float(block)
        total = channels.sum(axis=0)
        energy = np.append(np.square(channels).sum(axis=1), np.square(total).sum())
        energies[count] = energies.get(count, 0) + energy
        mixed += converter.write(channels[solo[count]] if count in solo else total / count, rate).tobytes()
    mixed += converter.close().tobytes()
    loudest = {
        count: int(energy[:-1].argmax())
        for count, energy in energies.items()
        if energy[-1] < _CANCELLED_ENERGY * energy[:-1].sum()
    }
    return np.frombuffer(mixed, np.float32), loudest


def _to_float(block: np.ndarray) -> Samples:
    if block.dtype.kind == "f":
        return np.where(np.abs(block) <= _LARGEST_SAMPLE, block, 0).astype(np.float32, order="C")
    # No recording has 64 bits: that is a list of Python integers, taken as 16-bit.
    full_scale = 2.0 ** (15 if block.itemsize == 8 else 8 * block.itemsize - 1)
    scaled = block.astype(np.float32, order="C") / full_scale
    return scaled - 1 if block.dtype.kind == "u" else scaled


def _require_samples(audio: Audio) -> Audio:
    if not len(audio.samples):
        raise InvalidRequest("The audio holds no samples.")
    return audio


def _too_long(max_seconds: float) -> LimitExceeded:
    return LimitExceeded(f"The audio is longer than the limit of {max_seconds:g} seconds.")
