"""What a recording must be, for a model to imitate it."""

VOICE_SECONDS = (1, 30)  # The least and the most
