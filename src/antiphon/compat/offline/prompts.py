"""vLLM-Omni's offline prompts, as typed requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, Field

from antiphon.compat.offline.media import MediaData, each
from antiphon.compat.offline.stages import OmniDiffusionSamplingParams, Stage
from antiphon.models.bagel.plans import asking_for_a_plan
from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.info import Task
from antiphon.protocol.requests import ChatRequest, CompletionRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.chat import ChatFields
from antiphon.server.schemas.drawing import DrawingFields, SamplingSwitch, check_draws
from antiphon.server.schemas.fields import Fields, Items, Language
from antiphon.server.schemas.messages import ProcessorOptions, read_messages
from antiphon.server.schemas.structured_output import FormatFields
from antiphon.server.service import Service

Prompt = str | Mapping[str, Any]
_ONLY_FOR_CHATS = ChatFields.model_fields.keys() - FormatFields.model_fields.keys()
_TARGETS = {"target_h": "height", "target_w": "width", "modalities": "modalities"}


class _Additional(Fields):
    model_config = ConfigDict(extra="forbid")

    speaker: str | tuple[str] | None = None
    language: Language = None


class _Prompt(ChatFields, DrawingFields):
    model_config = ConfigDict(extra="forbid")
    nests = ()

    prompt: str = ""
    prompt_token_ids: Items[int] = Field(default_factory=list)
    messages: list[Any] = Field(default_factory=list)
    multi_modal_data: MediaData = MediaData()
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    additional_information: _Additional = _Additional()
    modalities: Items[Literal["text", "audio", "image", "img2img"]] | None = None
    voice: str | None = None
    ref_audio: Any = None

    @property
    def speaker(self) -> str | None:
        name = self.voice or self.additional_information.speaker
        return name[0] if isinstance(name, tuple) else name

    def wanted(self, service: Service) -> list[str]:
        """By default, a picture from a model that draws, and otherwise all that the model makes."""
        if self.modalities:
            return [kind.replace("img2img", "image") for kind in self.modalities]
        if service.info.does(Task.DRAW):
            return ["image"]
        return ["text", "audio"] if service.info.voices or self.speaker else ["text"]


class _Diffusion(DrawingFields, SamplingSwitch):
    """The stage that draws. When it is the only one, it also says how to write."""

    model_config = ConfigDict(extra="forbid")

    seed: int | None = None
    n: int | None = None
    temperature: float | None = None
    think: bool | None = None
    max_think_tokens: int | None = Field(None, ge=1)

    def sampling(self, first: SamplingParams, draws: bool) -> SamplingParams:
        values: dict[str, Any] = self.switched_sampling() | {"max_tokens": self.max_think_tokens}
        if draws:
            values |= {"seed": self.seed, "n": self.num_outputs_per_prompt and self.picture_count()}
        values = {name: value for name, value in values.items() if value is not None}
        return replace(first, **values) if values else first


def _settings(
    service: Service, given: _Prompt, stages: Sequence[Stage], draws: bool
) -> tuple[dict[str, Any], bool]:
    """A request's fields for sampling and drawing, and whether the stage that draws asks for a plan."""
    first, *later = [stage for stage in stages if isinstance(stage, SamplingParams)] or [SamplingParams()]
    names = DrawingFields.taking(service.info.options, "drawing").model_fields.keys()
    values = given.model_dump(include=given.model_fields_set & names)
    for stage in stages:
        if isinstance(stage, OmniDiffusionSamplingParams):
            check_draws(service, "sampling_params_list")
            values = stage.given() | values
    if draws or given.drawing_field or given.multi_modal_data.img2img is not None:
        check_draws(service, "modalities" if draws else given.drawing_field or "multi_modal_data.img2img")
    if draws and later:  # A plain `SamplingParams` in the place of the stage that draws
        values.setdefault("seed", later.pop(0).seed)
    diffusion = _Diffusion.taking(service.info.options, "drawing", "sampling").read(values)
    return {
        "sampling": diffusion.sampling(first, draws),
        "later_stages": tuple(later),
        "drawing": Drawing(**diffusion.given_drawing()) if draws else None,
        "options": diffusion.given_options() | given.mm_processor_kwargs.for_model(service),
    }, bool(diffusion.think)


def _with_targets_lifted(prompt: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM-Omni's scripts repeat what to draw in `mm_processor_kwargs`."""
    if not isinstance(options := prompt.get("mm_processor_kwargs"), Mapping):
        return dict(prompt)
    lifted = {ours: options[theirs] for theirs, ours in _TARGETS.items() if options.get(theirs) is not None}
    rest = {name: value for name, value in options.items() if name not in _TARGETS}
    return {**lifted, **prompt, "mm_processor_kwargs": rest}


async def read_prompt(
    service: Service, prompt: Prompt, stages: Sequence[Stage], modalities: Sequence[str] | None
) -> tuple[ChatRequest | CompletionRequest, Sequence[str]]:
    """The request, and the kinds of output wanted from it."""
    if not isinstance(prompt, str | Mapping):
        raise InvalidRequest(f"A prompt must be a string or a dict, not {type(prompt).__name__}.", "prompt")
    values = {"prompt": prompt} if isinstance(prompt, str) else _with_targets_lifted(prompt)
    given = _Prompt.taking(service.info.options, "drawing").read(
        values | ({"modalities": modalities} if modalities else {})
    )
    if len(given.model_fields_set & {"prompt", "prompt_token_ids", "messages"}) != 1:
        raise InvalidRequest(
            "A prompt needs exactly one of `prompt`, `prompt_token_ids` and `messages`.", "prompt"
        )
    modalities, options = given.wanted(service), given.mm_processor_kwargs
    shared, thinks = _settings(service, given, stages, "image" in modalities)
    shared["voice"] = voice = service.voice(given.speaker, "voice") if "audio" in modalities else None
    attachments = Attachments(service, options.use_audio_in_video)
    samples = [await attachments.voice(source) for source in each("audio", given.ref_audio)]
    if len(samples) > 1:
        raise InvalidRequest("`ref_audio` is one recording.", "ref_audio")
    shared["voice_sample"] = samples[0] if samples else service.voice_sample(voice)
    shared["language"] = given.additional_information.language
    if "messages" in given.model_fields_set:
        given.think = thinks if thinks and given.think is None else given.think
        shared |= given.shaping(service)
        *earlier, last = await read_messages(service, given.messages, attachments)
        media = await given.multi_modal_data.parts(attachments)
        messages = (*earlier, replace(last, parts=(*media, *filter(None, last.parts))))
        return ChatRequest(messages=messages, **shared), modalities
    for name in sorted(given.model_fields_set & _ONLY_FOR_CHATS):
        raise InvalidRequest(f"`{name}` needs `messages`, not a raw prompt.", name)
    shared["grammar"] = given.grammar()
    text, tokens = given.prompt, tuple(given.prompt_token_ids)
    service.check_prompt_size("prompt", len(text), len(tokens))
    if thinks and shared["drawing"]:
        text = asking_for_a_plan(text)
    media = await given.multi_modal_data.parts(attachments, bool(options.use_audio_in_video))
    return CompletionRequest(prompt=tokens or text, media=media, **shared), modalities
