"""Results in vLLM-Omni's shape: one output for each prompt and modality."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from antiphon.api.answers import Choice
from antiphon.media.convert import Converter
from antiphon.types.events import AudioDelta, Event, Finished, Logprob, Started, TextDelta
from antiphon.types.parts import OUTPUT_RATE, Samples

_STAGES = {"text": 0, "audio": 1}


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    multimodal_output: dict[str, Any] = field(default_factory=dict)  # "audio" and "sr", for speech
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # As in a chat's message


@dataclass
class OmniOutput:
    request_id: str
    final_output_type: str = "text"
    stage_id: int = 0
    finished: bool = True
    outputs: list[CompletionOutput] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    error: str | None = None

    @property
    def request_output(self) -> Self:
        """Older vLLM-Omni scripts reach the same fields through this."""
        return self


class Gatherer:
    """Turns one request's events into outputs that each hold everything so far."""

    def __init__(self, request_id: str, choices: int, modalities: Sequence[str]) -> None:
        self._request_id = request_id
        self._modalities = [kind for kind in _STAGES if kind in modalities]
        self._prompt: list[int] = []
        self._choices = [Choice() for _ in range(choices)]
        self._converters = [Converter() for _ in range(choices)]
        self._audio: list[list[torch.Tensor]] = [[] for _ in range(choices)]

    def add(self, event: Event) -> str | None:
        """Returns the wanted modality that grew, if one did."""
        match event:
            case Started():
                self._prompt = list(event.prompt_token_ids)
            case TextDelta(choice):
                self._choices[choice].add(event)
                return "text" if "text" in self._modalities else None
            case AudioDelta(choice):
                self._add_audio(choice, self._converters[choice].write(event.samples, event.rate))
                return "audio"
            case Finished(choice):
                self._choices[choice].add(event)
                self._add_audio(choice, self._converters[choice].close())
        return None

    def _add_audio(self, choice: int, samples: Samples) -> None:
        if len(samples):
            self._audio[choice].append(torch.tensor(samples))

    def output(self, kind: str, finished: bool = False, join_audio: bool = False) -> OmniOutput:
        outputs = []
        for index, (choice, audio) in enumerate(zip(self._choices, self._audio, strict=True)):
            sound = torch.cat([torch.zeros(0), *audio]) if join_audio else list(audio)
            extras = {"audio": sound, "sr": OUTPUT_RATE} if kind == "audio" else {}
            reason = choice.reason or ("abort" if finished else None)
            written = choice.text, list(choice.token_ids), list(choice.logprobs)
            outputs.append(
                CompletionOutput(index, *written, reason, extras, choice.reasoning, choice.tool_calls)
            )
        return OmniOutput(self._request_id, kind, _STAGES[kind], finished, outputs, self._prompt)

    def final_outputs(self, join_audio: bool) -> Iterator[OmniOutput]:
        return (self.output(kind, True, join_audio) for kind in self._modalities)
