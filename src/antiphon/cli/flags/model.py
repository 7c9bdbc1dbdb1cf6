"""The flags that choose and set up a model, which several commands take."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from typing import get_args

from antiphon.compat.deploy.keys import CHOICES, STORED_QUANTIZATIONS, VALUE_ALIASES, amount
from antiphon.protocol.config import (
    ContentFormat,
    Dtype,
    EngineConfig,
    Executor,
    Kernels,
    LoadFormat,
    ModelImpl,
    Quantization,
)

MODEL_HELP = "a Hugging Face name or a folder; by default, Whisper, SmolVLM and Piper together"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _add_deploy_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "as in vLLM-Omni",
        "Stage overrides outrank flags, and flags outrank the file. See docs/configuration.md.",
    )
    group.add_argument("--deploy-config", metavar="FILE", help="a YAML file of settings for each stage")
    group.add_argument("--stage-configs-path", metavar="FILE", help="its older form")
    for name, example in {
        "stage-overrides": '{"1": {"max_num_seqs": 8}}',
        "default-sampling-params": '{"0": {"temperature": 0.4}}',
        "override-generation-config": '{"temperature": 0.4}',
        "default-chat-template-kwargs": '{"enable_thinking": false}',
        "limit-mm-per-prompt": '{"image": 4, "video": 0}',
        "media-io-kwargs": '{"video": {"fps": 1, "num_frames": 32}}',
        "mm-processor-kwargs": '{"use_audio_in_video": true}',
    }.items():
        group.add_argument(f"--{name}", metavar="JSON", help=f"such as {example}")
    group.add_argument("--async-chunk", action=BooleanOptionalAction, help="speak while still writing (on)")
    group.add_argument("--enable-prefix-caching", action=BooleanOptionalAction, help="(on)")
    group.add_argument("--gpu-memory-utilization", metavar="SHARE", help="of the GPU, for all the stages")
    group.add_argument("--max-num-batched-tokens", type=amount, metavar="N", help="most prompt rows a step")
    group.add_argument("--max-generated-image-size", type=positive, metavar="PIXELS")
    group.add_argument("--tts-batch-max-items", type=positive, metavar="N", help="in a batch of speech (32)")
    group.add_argument("--cache-backend", help=SUPPRESS)


def _add_placement_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "many devices", "A deploy file places and copies each stage. See docs/deploy.md."
    )
    group.add_argument("--devices", metavar="0,1", help="for the replicas and their ranks, in turn")
    group.add_argument("--num-replicas", type=positive, metavar="N", help="copies of the whole model")
    group.add_argument(
        "--tensor-parallel-size", "-tp", type=positive, metavar="N", help="devices that share one decoder"
    )
    group.add_argument(
        "--distributed-executor-backend", choices=get_args(Executor), help="processes (mp), or Ray's actors"
    )
    group.add_argument(
        "--worker-backend", dest="distributed_executor_backend", help=SUPPRESS
    )  # vLLM-Omni's name
    group.add_argument("--ray-address", metavar="HOST:PORT", help="a cluster; by default, a Ray of our own")


def add_model_flags(parser: ArgumentParser) -> None:
    parser.set_defaults(omni=False)  # `Omni` has it on.
    parts = parser.add_argument_group(
        "parts",
        "Without MODEL, each replaces a part of the default cascade, and `none` removes it. "
        "With MODEL, each adds one.",
    )
    parts.add_argument("--asr-model", metavar="NAME", help="a speech recogniser, such as Whisper")
    parts.add_argument("--text-model", metavar="NAME", help="an LLM, for conversations with nothing to see")
    parts.add_argument("--vision-model", metavar="NAME", help="a VLM, such as SmolVLM")
    parts.add_argument(
        "--tts-model", metavar="NAME", help="a text-to-speech model; by default, Piper's voices"
    )
    parts.add_argument("--tts-voice", metavar="NAME", help="its default voice, or a Piper voice's .onnx file")
    engine = parser.add_argument_group("engine")
    engine.add_argument("--revision", metavar="NAME", help="MODEL's branch, tag or commit on the hub (main)")
    engine.add_argument(
        "--dtype",
        choices=(*get_args(Dtype), *VALUE_ALIASES["dtype"]),
        help="auto: float32 on a CPU, bfloat16 on a GPU",
    )
    engine.add_argument(
        "--quantization",
        "-q",
        choices=(*get_args(Quantization), *STORED_QUANTIZATIONS),
        help="auto: int8 on a CPU, unless --dtype is given",
    )
    engine.add_argument(
        "--kernels", choices=get_args(Kernels), help="torch: plain operations, with no native kernels"
    )
    engine.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    engine.add_argument(
        "--max-model-len", type=amount, metavar="N", help="tokens of context; the model's own if it fits"
    )
    engine.add_argument(
        "--max-num-seqs",
        type=positive,
        metavar="N",
        help=f"sequences in a batch ({EngineConfig.max_num_seqs})",
    )
    engine.add_argument(
        "--kv-cache-memory-bytes", type=amount, metavar="N", help="overrides the cache's own sizing"
    )
    engine.add_argument(
        "--enforce-eager", action=BooleanOptionalAction, help="on a GPU, record no CUDA graphs"
    )
    engine.add_argument(
        "--load-format",
        choices=(*get_args(LoadFormat), *VALUE_ALIASES["load_format"]),
        help="dummy: random weights, for timing",
    )
    engine.add_argument(
        "--model-impl",
        choices=(*get_args(ModelImpl), *VALUE_ALIASES["model_impl"]),
        help="auto: transformers for an LLM that we lack",
    )
    engine.add_argument(
        "--step-cache", type=float, metavar="DRIFT", help="draw faster and less exactly; try 0.1 (0: off)"
    )
    engine.add_argument("--trace", metavar="FILE", help="write a timeline of stages, which Perfetto opens")
    chat = parser.add_argument_group("chat", "By default, each is chosen from the checkpoint.")
    chat.add_argument("--chat-template", metavar="FILE", help="a Jinja template, or its text")
    chat.add_argument(
        "--chat-template-content-format",
        choices=get_args(ContentFormat),
        help="whether the template takes a string or a list of parts",
    )
    chat.add_argument("--reasoning-parser", choices=CHOICES["reasoning_parser"])
    chat.add_argument("--tool-call-parser", choices=CHOICES["tool_call_parser"])
    chat.add_argument(
        "--enable-auto-tool-choice",
        action="store_true",
        help="accepted for vLLM's sake; functions are always on",
    )
    _add_placement_flags(parser)
    _add_deploy_flags(parser)
