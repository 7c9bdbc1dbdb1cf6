"""How a recording reads in a prompt."""


def quote_recording(words: str) -> str:
    return f'The recording says: "{words}"'
