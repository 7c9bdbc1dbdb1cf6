"""Has one of examples/agents hold a conversation with a running server, and checks it. See docs/talk.md."""

import argparse
import asyncio
import logging
import os

from websockets.asyncio.server import serve

from tests.frameworks import drivers
from tests.frameworks.caller import Caller


async def check(example, url):
    caller = Caller(url.rstrip("/"))
    async with serve(caller.relay, "127.0.0.1", 0) as relay, asyncio.TaskGroup() as tasks:
        os.environ["REALTIME_URL"] = f"ws://127.0.0.1:{relay.sockets[0].getsockname()[1]}/v1/realtime"
        agent = tasks.create_task(getattr(drivers, example)(caller))
        async with asyncio.timeout(600):  # Only so that a failure ends.
            await caller.converse(is_greeted=example == "pipecat")
        agent.cancel()
    print("Passed.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("example", choices=["pipecat", "livekit", "agents_sdk", "phone_line"])
parser.add_argument("url", help="such as http://127.0.0.1:8000")
parser.add_argument("--trace", metavar="FILE", help="where to list the events")
arguments = parser.parse_args()
if arguments.trace:
    logger = logging.getLogger(Caller.__module__)
    logger.addHandler(logging.FileHandler(arguments.trace, "w"))
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
asyncio.run(check(arguments.example, arguments.url))
