"""What a family is given to build its model from."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from antiphon.engine.engine import Engine
from antiphon.executor.stages import Stages
from antiphon.kernels.paged import pages_for
from antiphon.loader.hub import Source, explaining, read_json
from antiphon.nn.checkpoint import Checkpoint
from antiphon.protocol.config import EngineConfig, Placement
from antiphon.protocol.errors import LoadError
from antiphon.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Materials:
    name: str
    folder: Path
    config: Any
    _tokenizer: Tokenizer | None
    checkpoint: Checkpoint
    engine: Engine
    context: int
    cache_tokens: int
    flags: EngineConfig
    stages: Stages = field(default_factory=lambda: Stages(Placement()))
    speakers_bytes: int = 0  # Left for speakers, beyond the footprint's `working_bytes`

    @property
    def pages(self) -> int:
        return pages_for(self.cache_tokens) + 1  # One spare, for copying a shared page.

    @property
    def tokenizer(self) -> Tokenizer:
        if not self._tokenizer:
            raise LoadError(f"{self.folder} has no tokenizer.json, nor both vocab.json and merges.txt.")
        return self._tokenizer


def find_tokenizer(source: Source, folder: Path) -> Tokenizer | None:
    forms = (
        ("tokenizer.json",),
        ("vocab.json", "merges.txt"),
        ("*.model",),
        ("tokenizer.model.*",),
        ("vocab.txt",),
    )
    is_whole = any(all(any(folder.glob(name)) for name in form) for form in forms)
    if not (is_whole or (folder / "tokenizer_config.json").exists()):
        return None
    with explaining(f"The tokenizer in {folder} could not be loaded"):
        try:
            # For a kind that it does not know, transformers frets about the keys of config.json.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                return Tokenizer(folder, lambda: source.config, "" if source.is_local else source.name)
        except Exception:
            for pattern in ("*token*.json", "vocab.json", "chat_template.json"):
                for path in folder.glob(pattern):
                    read_json(path)  # Names the damaged file, which transformers does not.
            if is_whole:
                raise
            return None
