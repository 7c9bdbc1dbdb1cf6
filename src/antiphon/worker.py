"""The worker process: loads the model, then serves whoever started it, over its standard streams."""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import IO, Any

from antiphon.runtime.protocol import read_messages, write_message
from antiphon.types.config import EngineConfig
from antiphon.types.errors import AntiphonError


async def _serve(config: EngineConfig, incoming: IO[bytes], send: Callable[[list[object]], None]) -> None:
    loop = asyncio.get_running_loop()

    def deliver(message: Any) -> None:
        if message is None:
            os._exit(0)  # The parent has gone. Leave now, even in the middle of a download.
        loop.call_soon_threadsafe(host.receive, message)

    read_messages(incoming, deliver)
    # Imported only now: torch takes seconds, and what libraries print must not reach the pipe.
    gc.disable()  # Imports make no garbage, and looking for it takes a tenth of their time.
    from antiphon.models.loading import load_model
    from antiphon.runtime.host import Host

    gc.freeze()
    gc.enable()
    model, engine = load_model(config)
    host = Host(model, engine, send)
    computing = asyncio.create_task(engine.run())
    logging.getLogger("antiphon").info("Warming up")
    await host.warm_up()
    gc.collect()
    gc.freeze()  # Otherwise each full collection walks torch and transformers, and a stream stutters.
    send([model.info])
    await computing


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    # torch's threads would spin between operations, which is ruinous once anything else wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    logger = logging.getLogger("antiphon")
    logger.addHandler(logging.StreamHandler(sys.stderr))
    logger.setLevel(logging.INFO)

    def send(messages: list[object]) -> None:
        with contextlib.suppress(BrokenPipeError):
            write_message(outgoing, messages)

    try:
        asyncio.run(_serve(pickle.load(incoming), incoming, send))
    except AntiphonError as error:
        send([error])
        os._exit(1)


if __name__ == "__main__":
    main()
