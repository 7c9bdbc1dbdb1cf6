"""Results in vLLM-Omni's shape: one output for each prompt and modality."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image

from antiphon.media.convert import Converter
from antiphon.protocol.events import AudioDelta, Drawn, Event, Finished, Logprob, Progress, Started, TextDelta
from antiphon.protocol.parts import OUTPUT_RATE, Samples
from antiphon.server.replies.choices import Choice

_KINDS = ("text", "audio", "image")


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
    images: list[Image.Image] = field(default_factory=list)
    error: str | None = None
    prompt: str | None = None
    progress: tuple[int, int] | None = None  # Of the pictures: steps done, and steps in all

    @property
    def multimodal_output(self) -> dict[str, Any]:
        return self.outputs[0].multimodal_output if self.outputs else {}

    @property
    def custom_output(self) -> dict[str, str]:
        plans = [each.reasoning or each.text for each in self.outputs if self.final_output_type == "image"]
        return {"think_text": plans[0]} if any(plans) else {}


class Gatherer:
    """Turns one request's events into outputs that each hold everything so far."""

    def __init__(self, blank: OmniOutput, choices: int, modalities: Sequence[str], stages: int) -> None:
        self._blank = blank
        self._modalities = [kind for kind in _KINDS if kind in modalities]
        self._stage_ids = {"text": 0, "audio": max(1, stages - 1), "image": stages - 1}
        self._choices = [Choice() for _ in range(choices)]
        self._converters = [Converter() for _ in range(choices)]
        self._audio: list[list[torch.Tensor]] = [[] for _ in range(choices)]
        self._images: dict[int, Image.Image] = {}
        self._steps_done = [0] * choices

    @property
    def progress(self) -> tuple[int, int] | None:
        return self._blank.progress

    def add(self, event: Event) -> str | None:
        """Returns the wanted modality that grew, if one did."""
        match event:
            case Started():
                self._blank.prompt_token_ids = list(event.prompt_token_ids)
            case TextDelta(choice):
                self._choices[choice].add(event)
                return "text" if "text" in self._modalities else None
            case AudioDelta(choice):
                self._add_audio(choice, self._converters[choice].write(event.samples, event.rate))
                return "audio"
            case Progress(choice, done, steps):
                self._steps_done[choice] = done
                self._blank.progress = sum(self._steps_done), steps * len(self._choices)
                return "image"
            case Drawn(choice, pixels, is_preview=False):
                self._images[choice] = Image.fromarray(pixels)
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
            extras = {"audio": _joined(audio) if join_audio else list(audio), "sr": OUTPUT_RATE}
            reason = choice.reason or ("abort" if finished else None)
            written = choice.text, list(choice.token_ids), list(choice.logprobs), reason
            outputs.append(
                CompletionOutput(
                    index, *written, extras if kind == "audio" else {}, choice.reasoning, choice.tool_calls
                )
            )
        return replace(
            self._blank,
            final_output_type=kind,
            stage_id=self._stage_ids[kind],
            finished=finished,
            outputs=outputs,
            images=[self._images[index] for index in sorted(self._images) if finished and kind == "image"],
        )

    def final_outputs(self, join_audio: bool) -> Iterator[OmniOutput]:
        return (self.output(kind, True, join_audio) for kind in self._modalities)


def _joined(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.zeros(0), *pieces])


def since(output: OmniOutput, earlier: OmniOutput | None) -> OmniOutput:
    """Only what is new: vLLM's outputs of the kind DELTA, whose audio is one tensor."""
    news = []
    for now in output.outputs:
        before = earlier.outputs[now.index] if earlier else CompletionOutput(now.index)
        extras, heard = dict(now.multimodal_output), len(before.multimodal_output.get("audio", ()))
        if extras:
            extras["audio"] = _joined(extras["audio"][heard:])
        new = {
            name: getattr(now, name)[len(getattr(before, name)) :]
            for name in ("text", "token_ids", "logprobs")
        }
        reasoning = (now.reasoning or "")[len(before.reasoning or "") :] or None
        news.append(replace(now, multimodal_output=extras, reasoning=reasoning, **new))
    return replace(output, outputs=news)
