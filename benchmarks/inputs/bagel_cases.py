"""BAGEL's reference cases, as requests to the model. Needs no library of the server's."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from antiphon.models.bagel.flow import OPTIONS
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.parts import Message, Part, Picture, Pixels
from antiphon.protocol.requests import ChatRequest, CompletionRequest
from antiphon.protocol.sampling import SamplingParams

Case = dict[str, Any]


def _fields_of(kind: Any, body: dict[str, Any]) -> Any:
    return kind(**{field.name: body[field.name] for field in fields(kind) if field.name in body})


class Cases:
    def __init__(self, source: Path) -> None:
        self.tiny, self.golden = source / "tiny", source / "golden"
        self.file = json.loads((self.golden / "cases.json").read_bytes())
        self.all: dict[str, Case] = {case["id"]: case for case in self.file["cases"]}

    def pixels(self, name: str) -> Pixels:
        layer = Image.open(self.golden / name).convert("RGBA")
        white = Image.new("RGB", layer.size, "white")
        white.paste(layer, mask=layer)
        return np.array(white)

    def _parts(self, content: Any) -> tuple[Part, ...]:
        if isinstance(content, str):
            return (content,)
        return tuple(part.get("text") or Picture(self.pixels(part["image_url"]["url"])) for part in content)

    def request(self, case: Case) -> ChatRequest | CompletionRequest:
        body, draws = case["request"], "image" in case
        messages = tuple(Message(each["role"], self._parts(each["content"])) for each in body["messages"])
        sampling = _fields_of(SamplingParams, body | {"logprobs": 0})
        if case["layout"] == "native" and not draws:
            *pictures, text = messages[0].parts
            system = f"<|im_start|>{self.file['system_prompts']['vlm_think']}<|im_end|>" * case["think"]
            prompt = f"{system}{'<|image_pad|>' * len(pictures)}<|im_start|>{text}<|im_end|><|im_start|>"
            media = tuple(each for each in pictures if isinstance(each, Picture))
            return CompletionRequest(prompt=prompt, media=media, sampling=sampling)
        return ChatRequest(
            messages=messages,
            sampling=sampling,
            template_arguments={"enable_thinking": body["think"]},
            thinking_budget=body.get("max_think_tokens"),
            **drawing_fields(body) if draws else {},
        )

    def pixel_error(self, case: Case, pixels: Pixels) -> int:
        return int(np.abs(pixels.astype(int) - self.pixels(case["image"])).max())

    def write_config(self, folder: Path, **decoder: int) -> dict[str, Any]:
        """The published configuration, for random weights. Returns the decoder's, with these changes."""
        layout = json.loads((self.golden / "real_layout.json").read_bytes())
        for path in [*self.tiny.glob("tokenizer*"), self.tiny / "config.json"]:
            (folder / path.name).write_bytes(path.read_bytes())
        (folder / "vit_config.json").write_text(json.dumps(layout["vit_config"]))
        (folder / "llm_config.json").write_text(json.dumps(settings := layout["llm_config"] | decoder))
        return settings


def drawing_fields(given: dict[str, Any]) -> dict[str, Any]:
    """A request's `drawing` and `options`, from a body's fields."""
    own = {option.name: given[option.name] for option in OPTIONS if option.name in given}
    return {"drawing": _fields_of(Drawing, given), "options": own}


def picture_request(text: str, seed: int = 0, **drawing: Any) -> ChatRequest:
    messages = (Message("user", (text,)),)
    return ChatRequest(messages=messages, sampling=SamplingParams(seed=seed), **drawing_fields(drawing))
