"""vLLM-Omni's offline prompts, as typed requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field

from antiphon.api.attachments import Attachments
from antiphon.api.chat_request import ChatFields
from antiphon.api.fields import Fields, Items
from antiphon.api.formats import FormatFields
from antiphon.api.messages import ProcessorOptions, read_messages
from antiphon.api.service import Service
from antiphon.types.errors import InvalidRequest
from antiphon.types.parts import Audio, Picture, Video
from antiphon.types.requests import ChatRequest, CompletionRequest
from antiphon.types.sampling import SamplingParams

Prompt = str | Mapping[str, Any]
_SCHEMES = ("data:", "file:", "http:", "https:")


class _Media(Fields):
    model_config = ConfigDict(extra="forbid")

    image: Any = None
    video: Any = None
    audio: Any = None


class _Prompt(ChatFields):
    model_config = ConfigDict(extra="forbid")

    prompt: str = ""
    prompt_token_ids: Items[int] = Field(default_factory=list)
    messages: list[Any] = Field(default_factory=list)
    multi_modal_data: _Media = _Media()
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    modalities: Items[Literal["text", "audio"]] | None = None
    voice: str | None = None
    ref_audio: Any = None


def _each(kind: str, value: Any) -> list[Any]:
    """A list holds several items, unless it is one video's frames, or samples and their rate."""
    if not isinstance(value, list | tuple):
        value = [] if value is None else [value]
    elif kind == "video" and any(
        hasattr(item, "getbands") or getattr(item, "ndim", 0) == 3 for item in value
    ):
        value = [value]
    elif kind == "audio" and value and isinstance(value[-1], Real):
        value = [tuple(value)]
    return [Path(item) if isinstance(item, str) and not item.startswith(_SCHEMES) else item for item in value]


async def _read_media(data: _Media, attachments: Attachments) -> tuple[Audio | Picture | Video, ...]:
    readers = {"image": attachments.picture, "video": attachments.video, "audio": attachments.audio}
    items = [(kind, item) for kind in readers for item in _each(kind, getattr(data, kind))]
    attachments.expect(len(items))
    return tuple([await readers[kind](item) for kind, item in items])  # type: ignore[operator]


async def read_prompt(
    service: Service, prompt: Prompt, stages: Sequence[SamplingParams], modalities: Sequence[str] | None
) -> tuple[ChatRequest | CompletionRequest, Sequence[str]]:
    """The request, and the kinds of output wanted from it: by default, all that the model makes."""
    if not isinstance(prompt, str | Mapping):
        raise InvalidRequest(f"A prompt must be a string or a dict, not {type(prompt).__name__}.", "prompt")
    values = {"prompt": prompt} if isinstance(prompt, str) else dict(prompt)
    given = _Prompt.read(values | ({"modalities": modalities} if modalities else {}))
    if len(given.model_fields_set & {"prompt", "prompt_token_ids", "messages"}) != 1:
        raise InvalidRequest(
            "A prompt needs exactly one of `prompt`, `prompt_token_ids` and `messages`.", "prompt"
        )
    modalities = given.modalities or ["text", *(["audio"] if service.info.voices or given.voice else [])]
    voice = service.voice(given.voice, "voice") if "audio" in modalities else None
    shared: dict[str, Any] = {"sampling": stages[0], "later_stages": tuple(stages[1:]), "voice": voice}
    attachments = Attachments(service, given.mm_processor_kwargs.use_audio_in_video)
    samples = [await attachments.voice(each) for each in _each("audio", given.ref_audio)]
    if len(samples) > 1:
        raise InvalidRequest("`ref_audio` is one recording.", "ref_audio")
    shared["voice_sample"] = samples[0] if samples else service.voice_sample(voice)
    shared |= given.mm_processor_kwargs.slicing(service)
    if "messages" in given.model_fields_set:
        shared |= given.shaping(service)
        *earlier, last = await read_messages(service, given.messages, attachments)
        media = await _read_media(given.multi_modal_data, attachments)
        messages = (*earlier, replace(last, parts=(*media, *filter(None, last.parts))))
        return ChatRequest(messages=messages, **shared), modalities
    for name in sorted(
        given.model_fields_set & (ChatFields.model_fields.keys() - FormatFields.model_fields.keys())
    ):
        raise InvalidRequest(f"`{name}` needs `messages`, not a raw prompt.", name)
    shared["grammar"] = given.grammar()
    text, tokens = given.prompt, tuple(given.prompt_token_ids)
    service.check_prompt_size("prompt", len(text), len(tokens))
    media = await _read_media(given.multi_modal_data, attachments)
    return CompletionRequest(prompt=tokens or text, media=media, **shared), modalities
