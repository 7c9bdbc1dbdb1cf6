"""`antiphon ask --draw`."""

import asyncio
import sys
from argparse import Namespace
from contextlib import ExitStack, closing

from tqdm import tqdm

from antiphon.cli.flags import values_for
from antiphon.executor.client import WorkerClient
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.events import Drawn, Progress, TextDelta
from antiphon.server.replies.choices import Plan
from antiphon.server.schemas.images import ImageBody
from antiphon.server.service import Service


async def _follow(service: Service, body: ImageBody, flags: Namespace) -> None:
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


def draw(flags: Namespace) -> None:
    if not flags.model:
        raise InvalidRequest("The default models cannot draw: name one that can with --model.")
    if not flags.question.strip():
        raise InvalidRequest("Say what to draw.")
    named = {"prompt": flags.question, "output_format": flags.draw.suffix[1:], "image": None}
    Drawing(**ImageBody.read(vars(flags) | named).given_drawing())  # Refuses before the model loads.
    with closing(WorkerClient(EngineConfig(**values_for(EngineConfig, flags)))) as worker:
        worker.ready.result()
        service = Service(worker)
        asyncio.run(_follow(service, ImageBody.of(service).read(vars(flags) | named), flags))
