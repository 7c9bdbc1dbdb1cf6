"""A checkpoint's tokenizer and chat template."""

import copy
import inspect
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from antiphon.protocol.errors import InvalidRequest
from antiphon.text.tokenizer_files import read_tokenizer

# Byte-level BPE shows printable bytes as themselves, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, folder: Path, config: Callable[[], Any] = lambda: None, name: str = "") -> None:
        self._core, self.eos_id, self._wrapper, self._named_tokens = read_tokenizer(folder, config, name)
        self._added = self._core.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        specials = sorted(
            (self._added[token_id].content for token_id in self.special_ids), key=len, reverse=True
        )
        self._special = re.compile("(" + ("|".join(map(re.escape, specials)) or "(?!)") + ")")
        self._is_byte_level = "ByteLevel" in repr(self._core.decoder)  # It may be one of a sequence.
        self._mark = secrets.token_hex(8)  # Stands around special tokens that were only typed
        self._trust = secrets.token_hex(8)

    @property
    def template(self) -> str:
        """The one that is used when there are functions, if the checkpoint has several."""
        return self._wrapper.get_chat_template(tools=[]) if self._wrapper.chat_template else ""

    def replace_template(self, template: str) -> None:
        render_jinja_template([], chat_template=template)  # Compiles it.
        self._wrapper.chat_template = template

    @cached_property
    def _plain(self) -> Any:
        plain = copy.deepcopy(self._core)
        plain.encode_special_tokens = True
        return plain

    def token_id(self, token: str) -> int | None:
        return self._core.token_to_id(token)

    def has_special_token(self, text: str) -> bool:
        return bool(self._special.search(text))

    def trusted(self, token: str) -> str:
        """Stands in a message for a special token that a model puts there, so that it stays a token."""
        return f"{self._trust}:{self.token_id(token)}:"

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Only the batch call releases the interpreter lock.
        return self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_plain(self, text: str) -> list[int]:
        """Tokens for text that stays text, even where it spells a special token."""
        core = self._plain if self.has_special_token(text) else self._core
        return core.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def spell(self, text: str) -> list[int]:
        """Tokens for text that follows other text, so with no space put before it."""
        return self._following(text, self.encode)

    def _following(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        wanted, plain = text.encode(), encode(text)
        for lead in ("", "\x02"):  # No token joins this character to what follows it.
            tokens = encode(lead + text) if lead else plain
            for start in range(3 if lead else 1):
                if b"".join(map(self.piece, tokens[start:])) == wanted:
                    return tokens[start:]
        return plain

    def piece(self, token_id: int) -> bytes:
        """A token's bytes, which may be only part of a character."""
        token = self._core.id_to_token(token_id) or ""  # Models pad their vocabularies.
        if self._is_byte_level:
            if token_id not in self._added:
                with suppress(KeyError):
                    return bytes(map(_BYTE_OF.__getitem__, token))
            return token.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes([int(token[3:5], 16)])
        return (token if token_id in self.special_ids else token.replace("▁", " ")).encode()

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        arguments: Mapping[str, Any],
        tools: list[Any] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        """The template's text, for `encode_rendered`. Special tokens that it was given are disguised."""
        if not self._wrapper.chat_template:
            message = (
                "This model has no chat template in tokenizer_config.json, chat_template.jinja or "
                "chat_template.json: use /v1/completions, or start with --chat-template."
            )
            raise InvalidRequest(message, "messages")
        # Those would not be variables for the template, but options: one of them replaces it.
        if reserved := sorted(
            arguments.keys() & inspect.signature(self._wrapper.apply_chat_template).parameters
        ):
            raise InvalidRequest(
                f"`chat_template_kwargs` may not set `{reserved[0]}`.", "chat_template_kwargs"
            )
        mark = self._mark
        try:
            messages, tools, arguments = _map_strings(
                [messages, tools, dict(arguments)],
                self._special,
                lambda typed: f"{mark}{typed.encode().hex()}{mark}",
            )
            return self._wrapper.apply_chat_template(
                messages,
                tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **self._named_tokens | arguments,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            cause = re.sub(f"(?i){mark}|{self._trust}", "", str(error))[:300]  # Both must stay secret.
            raise InvalidRequest(
                f"The model's chat template refused the request: {cause}", "messages"
            ) from error

    def encode_rendered(self, text: str) -> list[int]:
        """Only special tokens that the template itself wrote become tokens."""
        mark = self._mark
        text = re.sub(rf"{self._trust}:(\d+):", lambda match: self._core.id_to_token(int(match[1])), text)
        if mark not in text.lower():
            return self.encode(text)
        tokens: list[int] = []
        for index, part in enumerate(self._special.split(text)):
            # A template may have changed the case of what it was given.
            restored = re.sub(
                f"(?i){mark}([0-9a-f]+?){mark}", lambda match: bytes.fromhex(match[1]).decode(), part
            )
            if index % 2:
                tokens += self.encode(part)
            else:
                tokens += (
                    self._following(restored, self.encode_plain) if index else self.encode_plain(restored)
                )
        return tokens


def _map_strings(value: Any, pattern: re.Pattern[str], replace: Any) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda match: replace(match[0]), value)
    if isinstance(value, dict):
        return {
            _map_strings(key, pattern, replace): _map_strings(item, pattern, replace)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(item, pattern, replace) for item in value]
    return value
