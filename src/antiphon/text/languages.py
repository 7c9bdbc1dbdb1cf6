"""Whisper's languages: names by code, and codes by name."""

import json
from collections.abc import Container
from importlib.metadata import version

from antiphon.cache import remembered
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.requests import TranscriptionRequest


def _from_transformers() -> bytes:
    from transformers.models.whisper import tokenization_whisper as whisper  # It takes a second.

    return json.dumps([whisper.LANGUAGES, whisper.TO_LANGUAGE_CODE]).encode()


LANGUAGES: dict[str, str]
TO_LANGUAGE_CODE: dict[str, str]
LANGUAGES, TO_LANGUAGE_CODE = json.loads(
    remembered("languages", [version("transformers")], _from_transformers)
)


def _code(given: str) -> str:
    """From a code such as `en` or `en-GB`, or a name such as `English`."""
    spelled = given.strip().lower()
    return TO_LANGUAGE_CODE.get(spelled) or spelled.replace("_", "-").partition("-")[0]


def language_codes(request: TranscriptionRequest, known: Container[str] = LANGUAGES) -> tuple[str, ...]:
    """Those that the speech may be in, less any that the model does not know. None leaves it open."""
    param, given = ("language", [request.language]) if request.language else ("languages", request.languages)
    codes = tuple(code for code in dict.fromkeys(map(_code, given)) if code in known)
    if given and not codes:
        raise InvalidRequest(f"`{param}` {given[0][:40]!r} is not one that this model knows.", param)
    return codes
