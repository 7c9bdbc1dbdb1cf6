"""Reads a checkpoint's tokenizer as transformers does, and remembers it, since that takes seconds."""

import copy
import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from antiphon.cache import remembered
from antiphon.protocol.errors import LoadError

_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "tokenizer.model.*", "additional_chat_templates/*.jinja")
_MARKER_FILES = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
_FEWEST_TOKENS = 16  # With no vocabulary file, transformers makes up a tokenizer of special tokens alone.


def _is_byte_level(described: str | bytes) -> bool:
    return '"ByteLevel"' in json.dumps(json.loads(described).get("decoder"))


def _open(folder: Path, config: Any, name: str) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    if config is not None and name:  # transformers knows some mislabelled tokenizers by their repository.
        config = copy.copy(config)
        config.name_or_path = name
    wrapper = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    # A copy or a fine-tune has another name. DeepSeek's say that they are Llama's, whose class drops spaces.
    path = folder / "tokenizer.json"
    is_mislabelled = (
        path.exists()
        and not _is_byte_level(wrapper.backend_tokenizer.to_str())
        and _is_byte_level(path.read_bytes())
    )
    return TokenizersBackend.from_pretrained(folder) if is_mislabelled else wrapper


def _convert(folder: Path, config: Any, name: str) -> bytes:
    wrapper = _open(folder, config, name)
    if wrapper.vocab_size < _FEWEST_TOKENS and not (folder / "tokenizer.json").exists():
        raise LoadError(f"{folder} has no tokenizer.json.")
    template = wrapper.chat_template
    if not template and (path := folder / "chat_template.json").exists():
        template = json.loads(path.read_bytes())["chat_template"]  # A processor's
    if template and not any((folder / file).exists() for file in _MARKER_FILES):
        raise LoadError(f"{folder} has no tokenizer_config.json, which names its template's special tokens.")
    core = wrapper.backend_tokenizer
    core.no_truncation()
    core.no_padding()
    facts = [wrapper.eos_token_id, template, wrapper.special_tokens_map]
    return f"{json.dumps(facts)}\n{core.to_str()}".encode()


def read_tokenizer(
    folder: Path, config: Callable[[], Any], name: str = ""
) -> tuple[Any, int | None, Any, dict[str, str]]:
    """The `tokenizers` object, the end token, what applies its templates, and the tokens that they name."""
    files = sorted(path for pattern in _FILES for path in folder.glob(pattern) if path.is_file())
    inputs: list[str | Path] = [version("transformers"), tokenizers.__version__, name, Path(__file__), *files]
    stored = remembered("tokenizers", inputs, lambda: _convert(folder, config(), name))
    facts, _, core = stored.partition(b"\n")
    eos_id, template, named_tokens = json.loads(facts)
    templates = PreTrainedTokenizerBase(chat_template=template)
    return tokenizers.Tokenizer.from_buffer(core), eos_id, templates, named_tokens
