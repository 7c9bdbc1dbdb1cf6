"""Prints verdicts, and saves the replies that failed."""

import json
from functools import cached_property
from pathlib import Path

from antiphon.check.cases import Case
from antiphon.check.output import new_folder, say
from antiphon.check.verdict import MAX_STARVATION, Verdict
from antiphon.media.encode import encode_audio
from antiphon.media.raw import decode_raw

_ROW = "{:<14}{:<8}{:>7}{:>9}{:>12}{:>10}{:>10}{:>10}"


def _ending(text: str) -> str:
    return text if len(text) <= 100 else "..." + text[-97:]


class Scorecard:
    def __init__(self, output: Path) -> None:
        self.replies = self.failures = 0
        self._output = output

    @cached_property
    def folder(self) -> Path:
        return new_folder(self._output)

    def begin(self) -> None:
        say(_ROW.format("Check", "Result", "Passed", "Audio", "Similarity", "Bad ends", "Starved", "Silence"))

    def skip(self, case: Case, reason: str) -> None:
        say(f"{case.name:<14}skip    the server refuses pictures ({reason})")

    def add(self, case: Case, verdicts: list[Verdict]) -> None:
        failed = {number: each for number, each in enumerate(verdicts, 1) if each.faults}
        self.replies += len(verdicts)
        self.failures += len(failed)
        figures = (
            f"{len(verdicts) - len(failed)}/{len(verdicts)}",
            f"{sum(each.reply.seconds for each in verdicts):.1f} s",
            f"{min(each.similarity for each in verdicts):.3f}",
            sum(bool(each.ending_fault) for each in verdicts),
            f"{max(each.starvation for each in verdicts):.2f} s",
            f"{max(each.silence for each in verdicts):.2f} s",
        )
        say(_ROW.format(case.name, "FAIL" if failed else "pass", *figures))
        if odd := [each.words for each in verdicts if each.words and each.words not in case.words]:
            say(f"  note: an answer of {odd[0]} words is not the length asked for, so this check shows less")
        if excused := sum(each.starvation > MAX_STARVATION and not each.faults for each in verdicts):
            say(f"  note: {excused} starved, and passed only because of --allow-starvation")
        alike: dict[tuple[str, ...], list[str]] = {}
        for number, each in failed.items():
            name = f"{case.name}-{number:02}"
            self._save(name, each)
            alike.setdefault((each.reply.text, each.heard, *each.faults), []).append(name)
        for (text, heard, *faults), (name, *others) in alike.items():
            say(f"  {name}{f' and {len(others)} more' if others else ''}: {'; '.join(faults)}")
            if text or heard:
                say(f"    text:  {_ending(text.strip())}")
                say(f"    heard: {_ending(heard)}")

    def _save(self, name: str, verdict: Verdict) -> None:
        reply = verdict.reply
        samples = decode_raw(bytes(reply.pcm), "audio/pcm")
        (self.folder / f"{name}.wav").write_bytes(encode_audio(samples, "wav", reply.rate))
        facts = {"text": reply.text, "heard": verdict.heard, "faults": verdict.faults}
        (self.folder / f"{name}.json").write_text(json.dumps(facts, indent=2) + "\n")
