"""What import-linter cannot hold: the shared layers do not know a model or its own fields, even by name."""

import re
from pathlib import Path

import antiphon

ROOT = Path(antiphon.__file__).parent
MODELS = "bagel|idefics|llama|minicpm|piper|qwen|siglip|smol(lm|vlm)|whisper"
NAMES = re.compile(
    MODELS + "|cfg_(text|img|interval|renorm)|timestep_shift|text_temperature|use_image_id", re.I
)
# What clients send: OpenAI's stock name
WIRE_NAME = "whisper-1"


def test_no_model_is_named_outside_its_family():
    found = []
    for layer in ("server", "engine", "executor", "protocol", "pipelines", "worker"):
        for path in (each for each in (ROOT / layer).rglob("*") if each.suffix in (".py", ".js", ".html")):
            where = path.relative_to(ROOT).as_posix()
            text = path.read_text().replace(WIRE_NAME, "")
            found += [f"{where}: {name[0]}" for name in NAMES.finditer(text)]
    assert not found
