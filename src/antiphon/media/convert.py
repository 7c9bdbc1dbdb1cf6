"""Changes the sample rate and tempo of a stream of mono samples."""

from contextlib import suppress

import av
import numpy as np

from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.parts import OUTPUT_RATE, Samples

# atempo's output depends a little on the size of the frames it is given, so they are all one size.
_FRAME_SAMPLES = 512


def check_output_rate(rate: int) -> None:
    if not 8000 <= rate <= 48_000:
        raise InvalidRequest(f"The sample rate must be from 8000 to 48000 Hz, not {rate}.")


def mono_frame(samples: np.ndarray, sample_format: str, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], sample_format, "mono")
    frame.sample_rate = rate
    return frame


class Converter:
    """Resamples to `rate` and plays at `speed` with the pitch kept, however the input is cut."""

    def __init__(self, rate: int = OUTPUT_RATE, speed: float = 1.0) -> None:
        check_output_rate(rate)
        if not 0.25 <= speed <= 4:
            raise InvalidRequest(f"The speed must be from 0.25 to 4, not {speed:g}.")
        self._rate = rate
        self._speed = speed
        self._source_rate = 0
        self._graph: av.filter.Graph | None = None

    def write(self, samples: Samples, source_rate: int) -> Samples:
        samples = np.asarray(samples, np.float32)
        tail = self.close() if source_rate != self._source_rate else samples[:0]
        self._source_rate = source_rate
        if not len(samples) or (source_rate == self._rate and self._speed == 1):
            return np.concatenate([tail, samples])
        self._graph = self._graph or self._build_graph()
        return np.concatenate([tail, _run(self._graph, mono_frame(samples, "flt", source_rate))])

    def close(self) -> Samples:
        """The samples that the filters still hold."""
        graph, self._graph = self._graph, None
        return _run(graph, None) if graph else np.zeros(0, np.float32)

    def _build_graph(self) -> av.filter.Graph:
        # One atempo stage blends every sample only from half to double speed.
        tempos = [self._speed] if 0.5 <= self._speed <= 2 else [self._speed**0.5] * 2
        graph = av.filter.Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add("abuffer", f"sample_rate={self._source_rate}:sample_fmt=flt:channel_layout=mono"),
            *([graph.add("asetnsamples", f"n={_FRAME_SAMPLES}:p=0")] if self._speed != 1 else []),
            *(graph.add("atempo", str(tempo)) for tempo in tempos if tempo != 1),
            graph.add("aformat", f"sample_rates={self._rate}:sample_fmts=flt"),
            graph.add("abuffersink"),
        ).configure()
        return graph


def _run(graph: av.filter.Graph, frame: av.AudioFrame | None) -> Samples:
    graph.push(frame)
    pieces: list[np.ndarray] = [np.zeros(0, np.float32)]
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            pieces.append(graph.pull().to_ndarray()[0])
    return np.concatenate(pieces)
