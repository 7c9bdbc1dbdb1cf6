"""What the server is asked."""

import base64
import io
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw

Content = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Case:
    name: str
    questions: list[Content]
    max_tokens: int = 128
    words: range = range(1, 1000)  # An answer of another length tests less than was meant
    at_once: bool = False
    is_cut: bool = False
    may_be_refused: bool = False


def _picture() -> str:
    picture, file = Image.new("RGB", (448, 448), "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((96, 96, 352, 352), "red")
    picture.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def all_cases() -> list[Case]:
    one_word = "What is the capital of France? Answer with one word."
    caption: Content = [
        {"type": "image_url", "image_url": {"url": _picture()}},
        {"type": "text", "text": "Describe this picture in one sentence."},
    ]
    long = "Write a story of about 150 words about a dog who finds his way home."
    topics = ("a garden", "a library", "a mountain", "a kitchen", "a river")
    return [
        Case("one-word", [one_word] * 30, words=range(1, 2)),
        Case("caption", [caption], may_be_refused=True),
        Case("long", [long], max_tokens=256, words=range(80, 1000)),
        Case("cut", ["Explain in detail why people keep pets."], max_tokens=20, is_cut=True),
        Case("five-at-once", [f"Describe {topic} in two sentences." for topic in topics], at_once=True),
    ]
