"""vLLM-Omni's offline prompts, as typed requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from antiphon.api.attachments import Attachments
from antiphon.api.messages import read_messages, read_video_sound
from antiphon.api.service import Service
from antiphon.types.errors import InvalidRequest
from antiphon.types.parts import Audio, Picture, Video
from antiphon.types.requests import ChatRequest, CompletionRequest
from antiphon.types.sampling import SamplingParams

Prompt = str | Mapping[str, Any]
_FORMS = {"prompt", "prompt_token_ids", "messages"}
_KEYS = _FORMS | {"multi_modal_data", "mm_processor_kwargs", "modalities", "voice"}


def _each(kind: str, value: Any) -> list[Any]:
    """A list holds several items, except that one video may be a list of frames."""
    is_frames = kind == "video" and isinstance(value, list) and any(_is_frame(item) for item in value)
    items = value if isinstance(value, list) and not is_frames else [value]
    return [
        Path(item) if isinstance(item, str) and not item.startswith(("data:", "http:", "https:")) else item
        for item in items
    ]


def _is_frame(item: Any) -> bool:
    return hasattr(item, "getbands") or getattr(item, "ndim", 0) == 3


async def _read_media(
    data: Mapping[str, Any], attachments: Attachments
) -> tuple[Audio | Picture | Video, ...]:
    readers = {"image": attachments.picture, "video": attachments.video, "audio": attachments.audio}
    if unknown := sorted(data.keys() - readers.keys()):
        raise InvalidRequest(
            f"`multi_modal_data` takes image, video and audio, not {unknown[0]}.", "multi_modal_data"
        )
    items = [
        (kind, item) for kind in readers if data.get(kind) is not None for item in _each(kind, data[kind])
    ]
    attachments.expect(len(items))
    return tuple([await readers[kind](item) for kind, item in items])  # type: ignore[operator]


async def read_prompt(
    service: Service, prompt: Prompt, sampling: SamplingParams, modalities: Sequence[str] | None
) -> tuple[ChatRequest | CompletionRequest, Sequence[str]]:
    """The request, and the kinds of output wanted from it: by default, all that the model makes."""
    given: dict[str, Any] = (
        {"prompt": prompt}
        if isinstance(prompt, str)
        else {key: value for key, value in prompt.items() if value is not None}
    )
    if unknown := sorted(given.keys() - _KEYS):
        raise InvalidRequest(f"A prompt's `{unknown[0]}` is not supported.", unknown[0])
    if len(given.keys() & _FORMS) != 1:
        raise InvalidRequest(
            "A prompt needs exactly one of `prompt`, `prompt_token_ids` and `messages`.", "prompt"
        )
    modalities = (
        modalities or given.get("modalities") or ["text", *(["audio"] if service.info.voices else [])]
    )
    if set(modalities) - {"text", "audio"}:
        raise InvalidRequest("`modalities` may hold text and audio.", "modalities")
    voice = service.voice(given.get("voice"), "voice") if "audio" in modalities else None
    attachments = Attachments(service, read_video_sound(given.get("mm_processor_kwargs", {})))
    if "messages" in given:
        *earlier, last = await read_messages(service, given["messages"], attachments)
        media = await _read_media(given.get("multi_modal_data", {}), attachments)
        messages = (*earlier, replace(last, parts=(*media, *filter(None, last.parts))))
        return ChatRequest(messages=messages, sampling=sampling, voice=voice), modalities
    text, tokens = given.get("prompt", ""), tuple(map(int, given.get("prompt_token_ids", ())))
    service.check_prompt_size("prompt", len(text), len(tokens))
    media = await _read_media(given.get("multi_modal_data", {}), attachments)
    return CompletionRequest(prompt=tokens or text, media=media, sampling=sampling, voice=voice), modalities
