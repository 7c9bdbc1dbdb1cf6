"""`antiphon ask`: one answer, in words or as a picture."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from tqdm import tqdm

import antiphon
from antiphon.cli.flags import values_for
from antiphon.compat.deploy.keys import as_flag
from antiphon.executor.client import WorkerClient
from antiphon.media.encode import FORMATS, encode_audio
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Drawn, Progress, TextDelta
from antiphon.protocol.limits import Limits
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.replies.choices import Plan
from antiphon.server.schemas.images import ImageBody
from antiphon.server.service import Service

_DRAWING_FLAGS = ("size", "num_inference_steps", "negative_prompt", "guidance_scale", "cfg_img_scale")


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
            raise InvalidRequest(f"{as_flag(name)} {fault} --draw.")
    if flags.draw and not flags.model:
        raise InvalidRequest("The default models cannot draw: name one that can with --model.")
    if flags.draw and not flags.question.strip():
        raise InvalidRequest("Say what to draw.")


async def _converse(omni: "antiphon.AsyncOmni", flags: Namespace, sampling: SamplingParams) -> None:
    has_asr = flags.asr_model != "none" if flags.asr_model else not flags.model
    prompt = {
        "messages": [{"role": "user", "content": flags.question}],
        "multi_modal_data": {"image": flags.image, "audio": flags.audio, "video": flags.video},
        "mm_processor_kwargs": {"use_audio_in_video": has_asr},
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


async def _draw(service: Service, body: ImageBody, flags: Namespace) -> None:
    request = await body.typed(service, [("image", path) for path in flags.image])
    plan, bar = Plan(), None
    with ExitStack() as shown, body.naming_size():
        async for event in service.worker.run(request):
            if isinstance(event, TextDelta):
                print(plan.add(event), end="", file=sys.stderr, flush=True)
            elif isinstance(event, Progress):
                if bar is None:
                    print(end="\n\n" if plan.text else "", file=sys.stderr)
                    bar = shown.enter_context(tqdm(desc="Drawing", total=event.steps, unit="step"))
                bar.update(event.done - bar.n)
            elif isinstance(event, Drawn):
                flags.draw.write_bytes(body.encode(event.pixels))


def ask(flags: Namespace) -> None:
    _check(flags)
    config, limits = EngineConfig(**values_for(EngineConfig, flags)), values_for(Limits, flags)
    if flags.draw:
        named = {"prompt": flags.question, "output_format": flags.draw.suffix[1:], "image": None}
        Drawing(**ImageBody.read(vars(flags) | named).given_drawing())  # Refuses before the model loads.
        with closing(WorkerClient(config)) as worker:
            worker.ready.result()
            service = Service(worker, Limits(**limits))
            asyncio.run(_draw(service, ImageBody.of(service).read(vars(flags) | named), flags))
    else:
        sampling = SamplingParams(**values_for(SamplingParams, flags))
        with antiphon.AsyncOmni(config, **limits) as omni:
            asyncio.run(_converse(omni, flags, sampling))
