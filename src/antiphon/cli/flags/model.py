"""The flags that are also keys of a deploy file, and those of them that choose and set up a model."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from antiphon.compat.deploy.keys import AMOUNTS, OURS, SERVER, STORED_QUANTIZATIONS, VALUE_ALIASES, amount
from antiphon.protocol.config import EngineConfig

MODEL_HELP = "a Hugging Face name or a folder; by default, Whisper, SmolVLM and Piper together"
_PARTS = {
    "--asr-model NAME": "a speech recogniser, such as Whisper",
    "--text-model NAME": "an LLM, for conversations with nothing to see",
    "--text-model-url URL": "another server that runs it; any key goes in ANTIPHON_TEXT_MODEL_KEY",
    "--text-model-timeout SECONDS": f"for that server's next word ({EngineConfig.text_model_timeout})",
    "--vision-model NAME": "a VLM, such as SmolVLM",
    "--tts-model NAME": "a text-to-speech model; by default, Piper's voices",
    "--tts-voice NAME": "its default voice, or a Piper voice's .onnx file",
}
_ENGINE = {
    "--revision NAME": "MODEL's branch, tag or commit on the hub (main)",
    "--dtype": "auto: float32 on a CPU, bfloat16 on a GPU",
    "--quantization -q": "auto: int8 on a CPU, unless --dtype is given",
    "--kernels": "torch: plain operations, with no native kernels",
    "--device": "auto, cpu, cuda or cuda:N",
    "--max-model-len N": "tokens of context; the model's own if it fits",
    "--max-num-seqs N": f"sequences in a batch ({EngineConfig.max_num_seqs})",
    "--kv-cache-memory-bytes N": "overrides the cache's own sizing",
    "--enforce-eager": "on a GPU, record no CUDA graphs",
    "--load-format": "dummy: random weights, for timing",
    "--model-impl": "auto: transformers for an LLM that we lack",
    "--step-cache DRIFT": "draw faster and less exactly; try 0.1 (0: off)",
    "--trace FILE": "write a timeline of stages, which Perfetto opens",
}
_CHAT = {
    "--chat-template FILE": "a Jinja template, or its text",
    "--chat-template-content-format": "whether the template takes a string or a list of parts",
    "--reasoning-parser": "how the model marks its reasoning",
    "--tool-call-parser": "how the model marks its tool calls",
    "--enable-auto-tool-choice": "accepted for vLLM's sake; tools are always on",
}
_PLACEMENT = {
    "--devices 0,1": "for the replicas and their ranks, in turn",
    "--num-replicas N": "copies of the whole model",
    "--tensor-parallel-size -tp N": "devices that share one decoder",
    "--distributed-executor-backend --worker-backend": "processes (mp), or Ray's actors",
    "--ray-address HOST:PORT": "a cluster; by default, a Ray of our own",
}
_DEPLOY = {
    "--deploy-config FILE": "a YAML file of settings for each stage",
    "--stage-configs-path FILE": "its older name",
    "--stage-overrides JSON": 'such as {"1": {"max_num_seqs": 8}}',
    "--default-sampling-params JSON": 'such as {"0": {"temperature": 0.4}}',
    "--override-generation-config JSON": 'such as {"temperature": 0.4}',
    "--default-chat-template-kwargs JSON": 'such as {"enable_thinking": false}',
    "--limit-mm-per-prompt JSON": 'such as {"image": 4, "video": 0}',
    "--media-io-kwargs JSON": 'such as {"video": {"fps": 1, "num_frames": 32}}',
    "--mm-processor-kwargs JSON": 'such as {"use_audio_in_video": true}',
    "--async-chunk": "speak while still writing (on)",
    "--enable-prefix-caching": "(on)",
    "--gpu-memory-utilization SHARE": "of the GPU, for all the stages",
    "--max-num-batched-tokens N": "most prompt rows a step",
    "--max-generated-image-size PIXELS": "(no limit)",
    "--tts-batch-max-items N": f"in a batch of speech ({EngineConfig.tts_batch_max_items})",
    "--cache-backend": SUPPRESS,
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _options(name: str) -> dict[str, Any]:
    """What a flag takes follows from its setting's type. Text is checked later, as a file's would be."""
    kind = (OURS | SERVER).get(name)
    if get_origin(kind) is Literal:
        aliases = STORED_QUANTIZATIONS if name == "quantization" else VALUE_ALIASES.get(name, ())
        choices = *get_args(kind), *aliases
        return {"choices": choices, "type": type(choices[0])}
    if get_origin(kind) in (list, tuple):
        return {"nargs": "+"}
    if kind is bool:
        return {"action": BooleanOptionalAction}
    if kind in (int, int | None):
        return {"type": amount if name in AMOUNTS else int if name == "port" else positive}
    return {"type": float} if kind is float else {}


def add_settings(
    parser: ArgumentParser, title: str, flags: Mapping[str, str], note: str | None = None
) -> None:
    """`flags` gives the help of each, by its spellings and then any name for its value."""
    group = parser.add_argument_group(title, note)
    for usage, help in flags.items():
        spellings = usage.split()
        options = _options(spellings[0].removeprefix("--").replace("-", "_"))
        if not spellings[-1].startswith("-"):
            options["metavar"] = spellings.pop()
        group.add_argument(*spellings, help=help, **options)


def add_model_flags(parser: ArgumentParser) -> None:
    roles = "Without MODEL, each replaces a part of the default cascade, and `none` removes it."
    add_settings(parser, "parts", _PARTS, f"{roles} With MODEL, each adds one.")
    add_settings(parser, "engine", _ENGINE)
    add_settings(parser, "chat", _CHAT, "By default, each is chosen from the checkpoint.")
    add_settings(parser, "many devices", _PLACEMENT, "A deploy file places each stage. See docs/deploy.md.")
    ranks = "Stage overrides outrank flags, and flags outrank the file. See docs/configuration.md."
    add_settings(parser, "as in vLLM-Omni", _DEPLOY, ranks)
