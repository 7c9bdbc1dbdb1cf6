"""`antiphon check`."""

import contextlib
from argparse import Namespace

from antiphon.check.cases import all_cases
from antiphon.check.listener import Listener
from antiphon.check.output import run_printably, say
from antiphon.check.replies import ask, connect, first_model
from antiphon.check.report import Scorecard
from antiphon.check.verdict import judge
from antiphon.loader.hub import Source
from antiphon.protocol.errors import AntiphonError, InvalidRequest, LoadError

_REFUSALS = (400, 415, 422)


async def _run(flags: Namespace) -> None:
    if flags.output.exists() and not flags.output.is_dir():
        raise InvalidRequest(f"{flags.output} is not a folder.")
    async with connect(flags.base_url, flags.api_key) as client:
        model = flags.model or await first_model(client)
        if (source := Source(flags.asr_model)).kind != "whisper":
            raise LoadError(f"--asr-model must be a Whisper checkpoint, not a {source.kind} model.")
        whisper = source.download()
        say(f"Asking {model} at {flags.base_url}")
        answered = [(case, await ask(client, model, flags.voice, case)) for case in all_cases()]
    say(f"Listening with {flags.asr_model}")
    report = Scorecard(flags.output)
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
    run_printably(_run(flags))
