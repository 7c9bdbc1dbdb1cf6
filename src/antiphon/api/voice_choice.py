"""Chooses a voice by its language."""

from antiphon.types.config import ModelInfo
from antiphon.types.errors import InvalidRequest


def voice_for(language: str, info: ModelInfo) -> str:
    if not info.voice_languages:
        return info.voices[0]
    tag = language.strip().lower().replace("_", "-")
    for wanted in tag, tag.partition("-")[0]:
        for voice, spoken in zip(info.voices, info.voice_languages, strict=True):
            if wanted in (spoken.lower(), spoken.partition("-")[0]):
                return voice
    raise InvalidRequest(
        f"No voice speaks the `language` {language[:40]!r}: see /v1/audio/voices.", "language"
    )
