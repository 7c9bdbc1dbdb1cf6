"""The worker process: loads the model, then serves whoever started it, over its standard streams."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any

from antiphon.executor.messages import Ping, Pulse, read_messages, write_message
from antiphon.logs import start_logging
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import AntiphonError
from antiphon.protocol.info import ModelInfo
from antiphon.worker.host import Host

_PR_SET_PDEATHSIG = 1


async def _serve(config: EngineConfig, incoming: IO[bytes], send: Callable[[list[object]], None]) -> None:
    loop = asyncio.get_running_loop()
    turns = 0

    def turn() -> None:
        nonlocal turns
        turns += 1

    def deliver(message: Any) -> None:
        if message is None:
            os._exit(0)  # The parent has gone. Leave now, even in the middle of a download.
        if isinstance(message, Ping):
            is_overdue = any(each.pace.is_overdue() for each in engine.schedulers)
            is_stepping = asyncio.current_task(loop) is computing and not is_overdue
            send([Pulse(turns, is_stepping, engine.headway.look())])
            loop.call_soon_threadsafe(turn)
        else:
            loop.call_soon_threadsafe(host.receive, message)

    read_messages(incoming, deliver)
    # Imported only now: torch takes seconds, and what libraries print must not reach the pipe.
    gc.disable()  # Imports make no garbage, and looking for it takes a tenth of their time.
    from antiphon.worker.loading import load_model

    gc.freeze()
    gc.enable()
    loaded = load_model(config, lambda pins: send([pins]))
    host, engine = Host(loaded, send), loaded.engine
    computing = asyncio.create_task(engine.run())
    logging.getLogger("antiphon").info("Warming up")
    await host.warm_up()
    gc.collect()
    gc.freeze()  # Otherwise each full collection walks torch and transformers, and a stream stutters.
    send([loaded.model.info if loaded.model else ModelInfo("", 0, False, None, ())])
    await computing


def main() -> None:
    if sys.platform == "linux":  # A worker that hangs would never notice that its pipe had closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It logs to a terminal that its group does not own.
    # torch's threads would spin between operations, which is ruinous once anything else wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    start_logging()
    sending = threading.Lock()

    def send(messages: list[object]) -> None:
        try:
            with sending, contextlib.suppress(BrokenPipeError):
                write_message(outgoing, messages)
        except Exception:  # Half a message has gone, so nothing after it could be read.
            traceback.print_exc()
            os._exit(1)

    try:
        # Not asyncio.run, which after a failure would wait for every thread.
        asyncio.new_event_loop().run_until_complete(_serve(pickle.load(incoming), incoming, send))
    except AntiphonError as error:
        send([error])
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
