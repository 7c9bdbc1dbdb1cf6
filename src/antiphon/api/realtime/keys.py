"""Short-lived keys."""

from antiphon.api.fields import Json


def settings_for(key: str | None) -> Json:
    """The session settings that a key carries."""
    return {}
