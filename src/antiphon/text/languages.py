"""Whisper's languages: names by code, and codes by name."""

import json
from collections.abc import Container
from importlib.metadata import version

from antiphon.cache import remembered
from antiphon.types.errors import InvalidRequest


def _from_transformers() -> bytes:
    from transformers.models.whisper import tokenization_whisper as whisper  # It takes a second.

    return json.dumps([whisper.LANGUAGES, whisper.TO_LANGUAGE_CODE]).encode()


LANGUAGES: dict[str, str]
TO_LANGUAGE_CODE: dict[str, str]
LANGUAGES, TO_LANGUAGE_CODE = json.loads(
    remembered("languages", [version("transformers")], _from_transformers)
)


def language_code(given: str, known: Container[str] = LANGUAGES) -> str:
    """From a code such as `en` or `en-GB`, or a name such as `English`."""
    spelled = given.strip().lower()
    code = TO_LANGUAGE_CODE.get(spelled) or spelled.replace("_", "-").partition("-")[0]
    if code not in known:
        raise InvalidRequest(f"`language` {given[:40]!r} is not one that this model knows.", "language")
    return code
