"""Whisper's control tokens, and the rules on which token may come next."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from antiphon.plugin import LoadError, Logits, TranscriptionRequest, language_codes, read_json

SECONDS_A_TIMESTAMP = 0.02


class Controls:
    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / "generation_config.json")
        try:
            self.start: int = settings["decoder_start_token_id"]
            self.end: int = settings["eos_token_id"]
            self._no_timestamps: int = settings["no_timestamps_token_id"]
        except KeyError as error:
            raise LoadError(f"{folder} needs a generation_config.json that gives {error}.") from error
        self.previous_text, self.no_speech = self._no_timestamps - 2, self._no_timestamps - 1
        self.first_timestamp = self._no_timestamps + 1
        self._languages: dict[str, int] = {
            name[2:-2]: token for name, token in settings.get("lang_to_id", {}).items()
        }
        self._tasks: dict[str, int] = settings.get("task_to_id", {})
        self._never = [*(settings.get("suppress_tokens") or ()), *range(self.end + 1, self.first_timestamp)]
        self._never_first = settings.get("begin_suppress_tokens") or []
        self._latest_first_timestamp = self.first_timestamp + settings.get("max_initial_timestamp_index", 50)

    def settled(self, request: TranscriptionRequest) -> TranscriptionRequest:
        """With codes for its languages, and `language` if only one is possible."""
        codes = language_codes(request, self._languages or ["en"])
        return replace(request, language=codes[0] if len(codes) == 1 else None, languages=codes)

    def detect_language(self, logits: Logits, among: Sequence[str]) -> str:
        return max(among or self._languages, key=lambda code: logits[self._languages[code]], default="en")

    def task(self, language: str, translate: bool, timestamps: bool) -> list[int]:
        """What follows the start token. An English-only model takes no language and no task."""
        tokens = [] if timestamps else [self._no_timestamps]
        if not self._languages:
            return tokens
        return [self._languages[language], self._tasks["translate" if translate else "transcribe"], *tokens]

    def constrain(self, logits: Logits, written: Sequence[int], timestamps: bool) -> None:
        logits[self._never] = -np.inf
        if not written:
            logits[self._never_first] = -np.inf
        text, times = logits[: self.first_timestamp], logits[self.first_timestamp :]
        if not timestamps:
            times[:] = -np.inf
        elif not written:
            text[:] = logits[self._latest_first_timestamp + 1 :] = -np.inf
        else:
            # A segment is a time, text and a later time. The next may begin where it ended.
            is_time = [token >= self.first_timestamp for token in written[-2:]]
            has_closed = is_time == [False, True]
            times[: max(written) - self.first_timestamp + (not has_closed)] = -np.inf
            if has_closed:
                text[: self.end] = -np.inf
            elif is_time[-1]:
                times[:] = -np.inf
            if np.logaddexp.reduce(times) > text.max():
                text[:] = -np.inf
