"""transformers' Whisper in float32, greedy: the yardstick for transcripts."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from benchmarks.inputs.audio import RATE

WINDOW = 30 * RATE


def english_normaliser() -> Callable[[str], str]:
    spellings = Path(hf_hub_download("openai/whisper-base", "normalizer.json")).read_text(encoding="utf-8")
    return EnglishTextNormalizer(json.loads(spellings))


class ReferenceWhisper:
    def __init__(self, name: str) -> None:
        self._processor = WhisperProcessor.from_pretrained(name)
        self._model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def transcribe(self, clips: Sequence[np.ndarray], languages: Sequence[str | None]) -> list[list[str]]:
        """For each language (None detects it), the text of each clip.

        The clips are one batch. If any is over 30 s, all take the sequential long-form path.
        """
        if max(map(len, clips)) > WINDOW:
            inputs = self._processor(
                list(clips),
                sampling_rate=RATE,
                return_tensors="pt",
                truncation=False,
                padding="longest",
                return_attention_mask=True,
            )
            first_window = self._processor(
                [c[:WINDOW] for c in clips], sampling_rate=RATE, return_tensors="pt"
            )
            encoded = self._encode(first_window.input_features) if None in languages else None
            options = {**inputs, "return_timestamps": True}
        else:
            inputs = self._processor(list(clips), sampling_rate=RATE, return_tensors="pt")
            encoded = self._encode(inputs.input_features)
            options = {"encoder_outputs": encoded}

        choices = [(code,) * len(clips) if code else self._detect(encoded) for code in languages]
        texts = {}
        for choice in set(choices):  # Detection mostly agrees with the given language: decode that once.
            tokens = self._model.generate(
                **options, language=list(choice), task="transcribe", do_sample=False, num_beams=1
            )
            texts[choice] = [
                t.strip() for t in self._processor.batch_decode(tokens, skip_special_tokens=True)
            ]
        return [texts[choice] for choice in choices]

    def _encode(self, features: torch.Tensor) -> BaseModelOutput:
        return self._model.get_encoder()(features)

    def _detect(self, encoded: BaseModelOutput) -> tuple[str, ...]:
        ids = self._model.detect_language(encoder_outputs=encoded).tolist()
        return tuple(token.strip("<|>") for token in self._processor.tokenizer.convert_ids_to_tokens(ids))
