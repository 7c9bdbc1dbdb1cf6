"""Loaded by Schemathesis. A body that is random all through is refused for its first field, so most become
a good body with one or two of the random fields, and reach the model."""

import os
import random
from pathlib import Path
from typing import Any

import schemathesis

_MEDIA = Path(os.environ["ANTIPHON_FUZZ_MEDIA"])
_SOUND = (_MEDIA / "common-voice-651325.mp3").read_bytes()
_HELLO, _BRIEF = [{"role": "user", "content": "Hello"}], {"max_tokens": 3}
_DRAWING = {"prompt": "A cat", "size": "64x64", "num_inference_steps": 2, "max_tokens": 3}
_GOOD: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": _HELLO, **_BRIEF},
    "/v1/chat/completions/batch": {"messages": [_HELLO], **_BRIEF},
    "/v1/completions": {"prompt": "Hello", **_BRIEF},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 3},
    "/v1/images/generations": _DRAWING,
    "/v1/images/edits": {**_DRAWING, "image": f"file://{_MEDIA}/rocket.jpg"},
    "/v1/audio/speech": {"input": "Hi."},
    "/v1/audio/speech/batch": {"items": [{"input": "Hi."}]},
    "/v1/audio/voices": {"name": "a", "audio_sample": _SOUND},
    "/v1/audio/transcriptions": {"file": _SOUND},
    "/v1/audio/translations": {"file": _SOUND},
}


@schemathesis.hook
def map_body(context: Any, body: Any) -> Any:
    chance, good = random.Random(repr(body)), _GOOD.get(context.operation.path)
    if not (good and body and isinstance(body, dict)) or chance.random() < 0.1:
        return body
    given = [item for item in body.items() if item[1] is not None]
    return good | dict(chance.sample(given, min(len(given), chance.choice([1, 1, 2]))))
