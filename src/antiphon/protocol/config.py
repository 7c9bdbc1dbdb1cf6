"""What to serve, where its workers are, and how busy they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, get_args, get_origin

from antiphon.protocol.errors import LoadError
from antiphon.protocol.info import Sight

ContentFormat = Literal["auto", "string", "openai"]
Executor = Literal["mp", "uni", "ray"]
Dtype = Literal["auto", "float32", "bfloat16"]
Kernels = Literal["auto", "torch"]
LoadFormat = Literal["auto", "dummy"]
ModelImpl = Literal["auto", "antiphon", "transformers"]
Quantization = Literal["auto", "int8", "int4", "fp8", "none"]

MAX_STAGES = 8  # That a deploy file or a request may name
VOICES_DIR = "~/.local/share/antiphon/voices"


class Precision(NamedTuple):
    quantization: Quantization
    spares_others: bool = False  # Beside a part that was published in int4, the others keep int8.


@dataclass(frozen=True)
class Placement:
    """One worker's place among the others."""

    stages: tuple[int, ...] = (0,)
    routed: tuple[int, ...] = ()  # The stages that it calls by way of the API process
    devices: tuple[int, ...] = ()  # One for each tensor-parallel rank; none leaves it to `device`.
    sharers: int = 1  # Workers on its GPU, itself too. On a CPU: processes that compute on its machine.
    replica: int = 0  # Its number among the workers that hold its first stage
    called: tuple[int, ...] = ()  # Those of its stages that are called by way of the API process
    colocated: int = 1  # Workers that hold its first stage on its device, itself too
    is_last: bool = True  # It holds the last stage that was placed, and so any that the model has after that.

    def holds(self, stage: int) -> bool:
        return stage in self.stages or (self.is_last and stage > self.stages[-1])

    @property
    def name(self) -> str:
        return f"stage {self.stages[0]}, replica {self.replica}"


@dataclass(frozen=True)
class Pins:
    """What a revision and `auto` turned out to mean when the server started."""

    commits: Mapping[str, str] = field(default_factory=dict)  # By repository
    device: str = "auto"  # Its kind
    precision: Precision | None = None


@dataclass(frozen=True)
class EngineConfig:
    """But for `placement` and `pins`, a field is the flag of its name."""

    model: str | None = None
    text_model: str | None = None
    text_model_url: str | None = field(default=None, repr=False)
    text_model_timeout: int = 60
    vision_model: str | None = None
    asr_model: str | None = None
    tts_model: str | None = None
    tts_voice: str | None = None
    dtype: Dtype = "auto"
    quantization: Quantization = "auto"
    device: str = "auto"
    kernels: Kernels = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 32
    kv_cache_memory_bytes: int | None = None
    enforce_eager: bool = False
    load_format: LoadFormat = "auto"
    model_impl: ModelImpl = "auto"
    chat_template: str | None = None
    chat_template_content_format: ContentFormat = "auto"
    reasoning_parser: str = "auto"
    tool_call_parser: str = "auto"
    enable_auto_tool_choice: bool = False
    omni: bool = False
    step_cache: float = 0.0
    trace: str | None = None
    gpu_memory_utilization: float | None = None
    max_num_batched_tokens: int | None = None
    talker_max_num_seqs: int | None = None
    enable_prefix_caching: bool = True
    async_chunk: bool = True
    pipeline: str = "auto"  # One of the forms in which a family can be served
    session_mode: Literal["turn", "duplex"] = "turn"
    default_sampling_params: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)  # By stage
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    limit_mm_per_prompt: Mapping[str, int] = field(default_factory=dict)
    media_io_kwargs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_generated_image_size: int | None = None
    tts_batch_max_items: int = 32
    devices: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # By stage
    num_replicas: Mapping[int, int] = field(default_factory=dict)  # By stage
    stage_shares: Mapping[int, Mapping[str, float]] = field(default_factory=dict)  # Of memory, if placed
    tensor_parallel_size: int = 1  # Of the first stage
    distributed_executor_backend: Executor = "mp"
    ray_address: str | None = None
    revision: str = "main"  # Of `model`
    placement: Placement = Placement()
    pins: Pins = field(default_factory=Pins)

    @property
    def default_max_tokens(self) -> int | None:
        return self.default_sampling_params.get(0, {}).get("max_tokens")

    @property
    def sequences_at_once(self) -> int:
        return self.max_num_seqs * self.num_replicas.get(0, 1)

    def narrow(self, sight: Sight) -> Sight:
        """What `media_io_kwargs` leave of a model's sight."""
        video = self.media_io_kwargs.get("video", {})
        fps, frames = video.get("fps", -1), video.get("num_frames", -1)  # vLLM takes -1 for no limit.
        return replace(
            sight,
            video_fps=fps if fps > 0 else sight.video_fps,
            video_frames=frames if 0 < frames < sight.video_frames else sight.video_frames,
        )

    def __post_init__(self) -> None:
        for each in fields(self):
            flag, value = each.name.replace("_", "-"), getattr(self, each.name)
            if get_origin(each.type) is Literal and value not in (choices := get_args(each.type)):
                raise LoadError(f"--{flag} must be one of {', '.join(choices)}, not {value}.")
        for name in ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes", "tensor_parallel_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise LoadError(f"--{name.replace('_', '-')} must be at least 1.")
        if not self.revision:
            raise LoadError("--revision is empty.")
        if self.revision != "main" and not self.model:
            raise LoadError("--revision is that of MODEL, and there is none.")
        if self.text_model_url and self.model:
            raise LoadError("With --text-model-url, give the model's name as --text-model, not as MODEL.")
        if self.text_model_url == "":
            raise LoadError("--text-model-url is empty.")
        if self.ray_address and self.distributed_executor_backend != "ray":
            raise LoadError("--ray-address needs --distributed-executor-backend ray.")
        width, listed = self.tensor_parallel_size, self.devices.get(0, ())
        if len(listed) % width or any(
            len({*listed[at:][:width]}) < width for at in range(0, len(listed), width)
        ):
            raise LoadError(
                f"With a tensor_parallel_size of {width}, stage 0's `devices` must come {width} a replica."
            )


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
    waiting_by_stage: tuple[int, ...] = ()
