"""`antiphon ask`."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

import numpy as np

import antiphon
from antiphon.cli.draw import draw
from antiphon.cli.flags import values_for
from antiphon.media.encode import FORMATS, encode_audio
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.limits import Limits
from antiphon.protocol.sampling import SamplingParams

_DRAWING_FLAGS = ("size", "num_inference_steps", "negative_prompt", "cfg_text_scale", "cfg_img_scale")


def _check_output(path: Path, flag: str, suffixes: Collection[str]) -> None:
    if path.suffix[1:].lower() not in suffixes:
        raise InvalidRequest(f"The name given to {flag} must end in one of .{', .'.join(suffixes)}.")
    if path.is_dir():
        raise InvalidRequest(f"{path} is a folder.")
    if not path.parent.is_dir():
        raise InvalidRequest(f"There is no folder {path.parent}.")


def _check(flags: Namespace) -> None:
    """What can be refused is refused before the model loads."""
    files = [*flags.image, *flags.audio, *flags.video]
    if not (flags.question.strip() or files):
        raise InvalidRequest("Give a question, or a file with --audio, --image or --video.")
    for path in files:
        if not path.exists():
            raise InvalidRequest(f"There is no file {path}.")
    if flags.speak:
        _check_output(flags.speak, "--speak", FORMATS)
    if flags.draw:
        _check_output(flags.draw, "--draw", ("png", "jpg", "jpeg", "webp"))
    for name in ("speak", "audio", "video") if flags.draw else _DRAWING_FLAGS:
        if getattr(flags, name) not in (None, []):
            fault = "does not go with" if flags.draw else "needs"
            raise InvalidRequest(f"--{name.replace('_', '-')} {fault} --draw.")


async def _converse(omni: "antiphon.AsyncOmni", flags: Namespace, sampling: SamplingParams) -> None:
    hears = flags.asr_model != "none" if flags.asr_model else not flags.model
    prompt = {
        "messages": [{"role": "user", "content": flags.question}],
        "multi_modal_data": {"image": flags.image, "audio": flags.audio, "video": flags.video},
        "mm_processor_kwargs": {"use_audio_in_video": hears},
        "modalities": ["text", "audio"] if flags.speak else ["text"],
        "think": flags.think,
        "max_think_tokens": flags.max_think_tokens,
    }
    printed = reasoned = 0
    async for output in omni.generate(prompt, sampling):
        answer = output.outputs[0]
        reasoning = answer.reasoning or ""
        ending = "\n\n" if reasoning and answer.text and not printed else ""
        print(reasoning[reasoned:], end=ending, file=sys.stderr, flush=True)  # A pipe gets only the answer.
        reasoned = len(reasoning)
        print(answer.text[printed:], end="", flush=True)
        printed = len(answer.text)
        if output.final_output_type == "audio" and output.finished:
            samples = np.concatenate(
                [np.zeros(0, np.float32), *(piece.numpy() for piece in answer.multimodal_output["audio"])]
            )
            flags.speak.write_bytes(encode_audio(samples, flags.speak.suffix[1:].lower()))
    print()
    if reasoned and not printed and answer.finish_reason == "length":
        raise InvalidRequest("The model ran out of tokens while it was still reasoning: raise --max-tokens.")
    if answer.finish_reason == "length":
        print("The answer or its speech was cut short, at a limit on its length.", file=sys.stderr)


def ask(flags: Namespace) -> None:
    _check(flags)
    if flags.draw:
        return draw(flags)
    sampling = SamplingParams(**values_for(SamplingParams, flags))
    config = EngineConfig(**values_for(EngineConfig, flags))
    with antiphon.AsyncOmni(config, **values_for(Limits, flags)) as omni:
        asyncio.run(_converse(omni, flags, sampling))
