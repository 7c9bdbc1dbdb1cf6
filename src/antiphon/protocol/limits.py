"""How much input one request may bring. docs/limits.md explains each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 128 * 2**20
    max_image_pixels: int = 120_000_000
    max_audio_seconds: int = 2 * 3600
    max_chat_audio_seconds: int = 20 * 60
    max_video_seconds: int = 10 * 60
    max_video_frames: int = 36_000
    max_video_pixels: int = 4096 * 2304
    max_media_parts: int = 32
    max_speech_chars: int = 16_384
    max_conversations: int = 64
    max_idle_seconds: int = 600
    max_turn_seconds: int = 300


CHARS_PER_TOKEN = 32  # Text longer than this many characters a token of context is refused untokenised.
MAX_DECODED_PIXELS = 256_000_000  # In one request, once reduced to what the model can use
MAX_EVENT_BYTES = 24 * 2**20  # From the client of a live conversation
MAX_JSON_ESCAPES = 4_000_000
MAX_JSON_OBJECTS = 500_000  # Strings and arrays too
MAX_JSON_SYNTAX_BYTES = 24 * 2**20  # Outside strings
MAX_JSON_VALUES = 2_000_000
MAX_MESSAGES = 4096
MAX_NAME_CHARS = 1024  # Of a name, an id, a language or the like
MAX_SILENT_SECONDS = 30  # For a request's head to come, and for each next piece of its body
MAX_STEP_SECONDS = 600  # A step that makes no progress for longer is a hang.
MAX_VOICES = 1000  # That are saved
VOICE_SECONDS = (1, 30)  # The least and the most of a recording for a model to imitate


@dataclass(frozen=True)
class MediaAccess:
    """Where media URLs may point, beyond `data:` and the public internet."""

    allowed_local_media_path: str | None = None
    allowed_media_domains: tuple[str, ...] = ()
