"""`antiphon check`."""

import asyncio
import contextlib
from argparse import Namespace

import httpx

from antiphon.check.cases import all_cases
from antiphon.check.listener import Listener
from antiphon.check.replies import ask, first_model
from antiphon.check.report import Report, printable, say
from antiphon.check.verdict import judge
from antiphon.models.hub import Source
from antiphon.types.errors import AntiphonError, InvalidRequest, LoadError

_REFUSALS = (400, 415, 422)


def _connect(flags: Namespace) -> httpx.AsyncClient:
    headers = {"Authorization": f"Bearer {flags.api_key}"} if flags.api_key else {}
    if not flags.base_url.startswith(("http://", "https://")):
        raise InvalidRequest("--base-url must start with http:// or https://.")
    if not (flags.api_key.isascii() and flags.api_key.isprintable()) or " " in flags.api_key:
        raise InvalidRequest("--api-key must be printable ASCII, with no spaces.")
    try:  # A proxy from the environment would add gaps of its own.
        return httpx.AsyncClient(base_url=flags.base_url, headers=headers, timeout=None, trust_env=False)
    except httpx.InvalidURL as error:
        raise InvalidRequest(f"--base-url is not valid ({error}).") from error


async def _run(flags: Namespace) -> None:
    if flags.output.exists() and not flags.output.is_dir():
        raise InvalidRequest(f"{flags.output} is not a folder.")
    async with _connect(flags) as client:
        model = flags.model or await first_model(client)
        if (source := Source(flags.asr_model)).kind != "whisper":
            raise LoadError(f"--asr-model must be a Whisper checkpoint, not a {source.kind} model.")
        whisper = source.download()
        say(f"Asking {model} at {flags.base_url}")
        answered = [(case, await ask(client, model, flags.voice, case)) for case in all_cases()]
    say(f"Listening with {flags.asr_model}")
    report = Report(flags.output)
    # Whisper starts only now, since it would take the server's cores and cause gaps.
    with contextlib.closing(Listener(whisper)) as listener:
        await listener.wait_until_ready()
        report.begin()
        for case, replies in answered:
            if case.may_be_refused and replies[0].status in _REFUSALS:
                report.skip(case, replies[0].error)
                continue
            may_starve = flags.allow_starvation in (("all", "at-once") if case.at_once else ("all",))
            report.add(case, [await judge(listener, case, reply, may_starve) for reply in replies])
    if report.failures:
        raise AntiphonError(f"{report.failures} of {report.replies} replies failed: see {report.folder}.")
    say(f"All {report.replies} replies passed.")


def check(flags: Namespace) -> None:
    try:
        asyncio.run(_run(flags))
    except AntiphonError as error:  # Its message may quote the server.
        raise AntiphonError(printable(error.message)) from error
