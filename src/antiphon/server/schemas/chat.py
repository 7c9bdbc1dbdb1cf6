"""The body of POST /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.info import Task
from antiphon.protocol.requests import ChatRequest
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.drawing import UNSUPPORTED_DRAWING, DrawingFields, SamplingSwitch, check_draws
from antiphon.server.schemas.fields import (
    AudioFormat,
    Fields,
    GenerationFields,
    Items,
    Language,
    VoiceId,
    read_later,
    voice_name,
)
from antiphon.server.schemas.messages import ChatMessage, ProcessorOptions, read_messages
from antiphon.server.schemas.reasoning import ThinkFields
from antiphon.server.schemas.structured_output import FormatFields
from antiphon.server.schemas.tools import ChatTool, read_tools
from antiphon.server.service import Service


class _AudioOptions(Fields):
    voice: str | VoiceId | None = None
    format: AudioFormat = "wav"


class ChatFields(FormatFields, ThinkFields):
    """What shapes a chat's answer, over HTTP and in Python alike."""

    tools: Annotated[list[Any] | None, read_later(list[ChatTool] | None)] = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    verbosity: Literal["low", "medium", "high"] | None = None

    def shaping(self, service: Service) -> dict[str, Any]:
        """Fields for `ChatRequest`."""
        thinking, hint = self.thinking(service), {"verbosity": self.verbosity} if self.verbosity else {}
        return thinking | {
            "template_arguments": hint | thinking["template_arguments"],
            "tools": read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            "grammar": self.grammar(),
        }


class ChatBody(GenerationFields, ChatFields, DrawingFields, SamplingSwitch):
    unsupported = {  # noqa: RUF012
        **GenerationFields.unsupported,
        **UNSUPPORTED_DRAWING,
        "function_call": ("none", "auto"),
        "web_search_options": (),  # Even an empty object asks for a search.
        **dict.fromkeys(
            """functions moderation store echo documents chat_template add_special_tokens ref_text
            instructions partial_images""".split(),  # noqa: SIM905
            (False, {}),
        ),
    }

    messages: Annotated[list[Any], read_later(list[ChatMessage])]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    modalities: Items[Literal["text", "audio", "image"]] | None = Field(None, min_length=1)
    audio: _AudioOptions = _AudioOptions()
    voice: str | None = None
    speaker: str | None = None
    ref_audio: str = ""
    language: Language = None
    include_reasoning: bool = True
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def wants_text(self) -> bool:
        return self.modalities is None or "text" in self.modalities

    @property
    def in_openai_shape(self) -> bool:
        """OpenAI requires `audio.voice`, and vLLM-Omni never reads it."""
        return self.audio.voice is not None

    def _voice(self, service: Service) -> str | None:
        choices = {"audio.voice": voice_name(self.audio.voice), "voice": self.voice, "speaker": self.speaker}
        named = next(((name, param) for param, name in choices.items() if name is not None), None)
        if self.modalities is None:
            by_default = "audio" in service.conventions.modalities and service.info.voices
            speaks = bool(named or self.ref_audio or "audio" in self.model_fields_set or by_default)
        else:
            speaks = "audio" in self.modalities
        voice = service.voice(*(named or (None, "modalities"))) if speaks or named else None
        return voice if speaks else None

    def _drawing(self, service: Service, speaks: bool) -> tuple[Drawing | None, dict[str, Any]]:
        """A model that draws takes its fields with a request for text too, as it takes a voice."""
        named = self.drawing_field
        if self.modalities is None:
            by_default = "image" in service.conventions.modalities and service.info.does(Task.DRAW)
            draws = bool(named or (by_default and not speaks))
        else:
            draws = "image" in self.modalities
        if draws or named:
            check_draws(service, named or "modalities")
        if not draws:
            return None, self.given_options()
        if speaks:
            raise InvalidRequest("An answer cannot have both speech and a picture.", "modalities")
        service.check_prompt_size("negative_prompt", chars=len(self.negative_prompt or ""))
        values, options = self.given_drawing(), self.given_options()
        for stage in self.sampling_params_list[1:2]:
            second = DrawingFields.taking(service.info.options, "drawing").read(
                stage, "sampling_params_list.1"
            )
            values, options = values | second.given_drawing(), options | second.given_options()
        return Drawing(**values), options

    async def typed(self, service: Service) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` exclude each other."
            raise InvalidRequest(message, "continue_final_message")
        voice, shaping = self._voice(service), self.shaping(service)
        drawing, options = self._drawing(service, bool(voice))
        sampling, *later_stages = self.stages(
            service.info,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            **self.switched_sampling(),
            **({"n": self.picture_count()} if drawing else {}),
        )
        if drawing and later_stages and (seed := later_stages.pop(0).seed) is not None:
            sampling = replace(sampling, seed=seed)  # The second stage is the one that draws.
        attachments = Attachments(service, self.mm_processor_kwargs.use_audio_in_video)
        sample = await attachments.voice(self.ref_audio) if self.ref_audio else service.voice_sample(voice)
        return ChatRequest(
            messages=await read_messages(service, self.messages, attachments),
            sampling=sampling,
            later_stages=tuple(later_stages),
            drawing=drawing,
            voice=voice,
            voice_sample=sample,
            is_streamed=self.stream,
            language=self.language,
            cache_salt=self.cache_salt,
            add_generation_prompt=not self.continue_final_message and self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            options=options | self.mm_processor_kwargs.for_model(service),
            **shaping,
        )
