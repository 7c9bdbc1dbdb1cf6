"""Figures under the names of vLLM-Omni's benchmark."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from antiphon.bench.workloads import TimedReply
from antiphon.check.sound import starvation

METRICS = (
    "ttft_ms", "tpot_ms", "itl_ms", "e2el_ms",
    "audio_ttfp_ms", "audio_rtf", "audio_duration_s", "audio_underrun_s", "image_generation_ms",
)  # fmt: skip
_AUDIBLE_UNDERRUN = 0.1


@dataclass(frozen=True)
class Measured:
    """What is kept of a reply. A metric that does not apply to it is absent."""

    values: dict[str, list[float]]
    counts: Counter[str]
    error: str = ""


def measure(reply: TimedReply) -> Measured:
    if reply.error:
        return Measured({}, Counter(), reply.error)
    values, arrivals = {"e2el_ms": [1000 * (reply.ended - reply.sent)]}, reply.text_arrivals
    tokens = reply.output_tokens or len(arrivals)
    counts = Counter(total_input_tokens=reply.input_tokens, total_output_tokens=tokens)
    if arrivals:
        values["ttft_ms"] = [1000 * (arrivals[0] - reply.sent)]
        values["itl_ms"] = (1000 * np.diff(arrivals)).tolist()
    if arrivals and tokens > 1:
        # The last tokens may show no text, as an end token does. But speech goes on after its text.
        written = arrivals[-1] if reply.pieces else reply.ended
        values["tpot_ms"] = [1000 * (written - arrivals[0]) / (tokens - 1)]
    if reply.pieces:
        values["audio_ttfp_ms"] = [1000 * (reply.pieces[0][0] - reply.sent)]
        values["audio_rtf"] = [(reply.pieces[-1][0] - reply.sent) / reply.seconds]
        values["audio_duration_s"], values["audio_underrun_s"] = [reply.seconds], [starvation(reply.pieces)]
        counts.update(total_audio_frames=len(reply.pcm) // 2)
    if reply.pictures:
        values["image_generation_ms"] = values["e2el_ms"]
        counts.update(total_images=len(reply.pictures), pixels=sum(reply.pictures))
    return Measured(values, counts)


def summarise(replies: Sequence[Measured], seconds: float, percentiles: Sequence[float]) -> dict[str, Any]:
    errors = Counter(reply.error for reply in replies if reply.error)
    counts, completed = sum((reply.counts for reply in replies), Counter()), len(replies) - errors.total()
    values = {name: [value for reply in replies for value in reply.values.get(name, ())] for name in METRICS}
    read, written = counts["total_input_tokens"], counts["total_output_tokens"]
    result: dict[str, Any] = {
        "duration": seconds,
        "completed": completed,
        "failed": errors.total(),
        "request_throughput": completed / seconds,
    }
    if written:
        result |= {"total_input_tokens": read, "total_output_tokens": written}
        result |= {
            "output_throughput": written / seconds,
            "total_token_throughput": (read + written) / seconds,
        }
    if sound := sum(values["audio_duration_s"]):
        underruns = np.array(values["audio_underrun_s"])
        result |= {"total_audio_duration_s": sound, "total_audio_frames": counts["total_audio_frames"]}
        result["audio_throughput"] = sound / seconds
        result["audio_continuity_ok_rate"] = float((underruns <= _AUDIBLE_UNDERRUN).mean())
    if pictures := counts["total_images"]:
        result |= {"total_images": pictures, "image_throughput": pictures / seconds}
        result["average_pixels_per_image"] = counts["pixels"] / pictures
    for name, each in values.items():
        if each:
            figures = {"mean": np.mean(each), "median": np.median(each), "std": np.std(each)}
            figures |= {f"p{share:g}": np.percentile(each, share) for share in percentiles}
            result |= {f"{kind}_{name}": float(figure) for kind, figure in figures.items()}
    return result | {"errors": dict(errors.most_common())}
