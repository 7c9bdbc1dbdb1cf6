"""Schemathesis on the OpenAPI document, then random events on the sockets, for each family of models.

python -m benchmarks.load.soak.fuzz --schemathesis path/to/bin/schemathesis
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from benchmarks.harness.report import progress
from benchmarks.load.soak.babble import babble
from benchmarks.load.soak.models import add_model_arguments, serve_model

# Unbounded answers stay short, and no URL that is made up can be fetched.
_BOUNDS = """--max-model-len 320 --max-speech-chars 200 --max-generated-image-size 4096
--allowed-media-domains none.invalid"""
_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
_PATIENCE = 300


async def _babble(url: str, media: Path, seeds: range) -> list[str]:
    problems, left = [], iter(seeds)

    async def client(http: httpx.AsyncClient) -> None:
        for seed in left:
            try:
                await asyncio.wait_for(babble(http, random.Random(seed), media, 40), _PATIENCE)
            except Exception as error:
                problems.append(f"The events of seed {seed}: {error!r}")

    async with httpx.AsyncClient(base_url=url) as http:
        await asyncio.gather(*(client(http) for _ in range(4)))
    return problems


def main() -> None:
    add_model_arguments(parser := argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--schemathesis", default="schemathesis", help="the command")
    parser.add_argument("--examples", type=int, default=50, help="for each route")
    parser.add_argument("--sequences", type=int, default=100, help="of 40 events each")
    parser.add_argument("--paths", default=".", metavar="REGEX", help="the routes to try")
    parser.add_argument("--phases", default="coverage,fuzzing,stateful", help="as Schemathesis names them")
    flags, problems = parser.parse_args(), []
    media = (flags.shared / "media").resolve()
    hooks = Path(__file__).with_name("hooks.py").resolve()
    environment = os.environ | {"SCHEMATHESIS_HOOKS": str(hooks), "ANTIPHON_FUZZ_MEDIA": str(media)}
    for name in flags.models:
        with (
            serve_model(
                name, flags.shared, *_BOUNDS.split(), "--allowed-local-media-path", str(media)
            ) as server,
            tempfile.TemporaryDirectory() as folder,
        ):
            options = f"""run {server.url}/openapi.json --checks {_CHECKS} --seed {flags.seed}
            --max-examples {flags.examples} --request-timeout {_PATIENCE} --suppress-health-check all
            --continue-on-failure --include-path-regex {flags.paths} --phases {flags.phases}"""
            command = [flags.schemathesis, *options.split()]
            if flags.examples and subprocess.run(command, cwd=folder, env=environment).returncode:
                problems.append(f"{name}: Schemathesis found the faults above.")
            seeds = range(flags.seed, flags.seed + flags.sequences)
            found = asyncio.run(_babble(server.url, media, seeds))
            progress(f"{name}: {len(found)} of {len(seeds)} sequences of events failed.")
            problems += [f"{name}: {problem}" for problem in found]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
