"""What to serve, what that turns out to be able to do, and how busy it is."""

from dataclasses import dataclass
from typing import Literal, get_args

from antiphon.types.errors import LoadError

Dtype = Literal["auto", "float32", "bfloat16"]
Kernels = Literal["auto", "torch"]
Quantization = Literal["auto", "int8", "none"]


@dataclass(frozen=True)
class EngineConfig:
    """Each field is the flag of the same name. docs/serving.md describes them."""

    model: str | None = None
    text_model: str | None = None
    vision_model: str | None = None
    asr_model: str | None = None
    tts_voice: str | None = None
    dtype: Dtype = "auto"
    quantization: Quantization = "auto"
    device: str = "auto"
    kernels: Kernels = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 32
    kv_cache_memory_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, kind in (("dtype", Dtype), ("quantization", Quantization), ("kernels", Kernels)):
            if getattr(self, name) not in (choices := get_args(kind)):
                raise LoadError(f"--{name} must be one of {', '.join(choices)}, not {getattr(self, name)}.")
        for name in ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise LoadError(f"--{name.replace('_', '-')} must be at least 1.")


@dataclass(frozen=True)
class Sight:
    """How much of a picture or video a model can use, so that no more is decoded."""

    image_side: int
    video_side: int
    video_fps: float
    video_frames: int


@dataclass(frozen=True)
class ModelInfo:
    name: str
    max_model_len: int  # 0 if the model writes no answers
    hears: bool
    sight: Sight | None
    voices: tuple[str, ...]  # The default comes first; none if the model does not speak


@dataclass(frozen=True)
class Load:
    requests: int
    waiting: int
    open_streams: int
    pages_held: int
    pages: int
    prefix_queries: int
    prefix_hits: int
    preemptions: int
