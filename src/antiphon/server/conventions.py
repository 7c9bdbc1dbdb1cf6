"""What a request means where it gives no clue. OpenAI and vLLM-Omni differ, and `--omni` chooses."""

from dataclasses import dataclass
from typing import Literal

from antiphon.protocol.parts import INPUT_RATE, OUTPUT_RATE


@dataclass(frozen=True)
class Conventions:
    status_as_error_code: bool
    modalities: tuple[Literal["audio", "image"], ...]  # Besides text, the first that the model can give
    empty_last_content: bool  # For clients that print every chunk's `content`
    text_beside_picture: bool  # Not for clients that take every item of `content` for a picture
    speech_format: Literal["mp3", "wav"]
    image_edit_chunks: bool  # An edit streams as `image.edit.chunk`, not as named events.
    auto_response: bool  # In a Realtime session
    realtime_input_rate: int  # In a session that has no `type`
    ready_lines: tuple[str, ...]  # What launch scripts wait for


OPENAI = Conventions(
    status_as_error_code=False,
    modalities=(),
    empty_last_content=False,
    text_beside_picture=True,
    speech_format="mp3",
    image_edit_chunks=False,
    auto_response=True,
    realtime_input_rate=OUTPUT_RATE,
    ready_lines=(),
)
VLLM_OMNI = Conventions(
    status_as_error_code=True,
    modalities=("audio", "image"),
    empty_last_content=True,
    text_beside_picture=False,
    speech_format="wav",
    image_edit_chunks=True,
    auto_response=False,
    realtime_input_rate=INPUT_RATE,
    ready_lines=("Application startup complete.",),
)
