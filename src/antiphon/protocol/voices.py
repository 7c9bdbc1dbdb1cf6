"""Recordings for a model to imitate."""

VOICE_SECONDS = (1, 30)  # The least and the most
MAX_VOICES = 1000
VOICES_DIR = "~/.local/share/antiphon/voices"
