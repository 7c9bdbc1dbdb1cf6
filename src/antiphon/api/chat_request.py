"""The body of POST /v1/chat/completions."""

from typing import Any, Literal

from pydantic import Field

from antiphon.api.attachments import Attachments
from antiphon.api.fields import Fields, GenerationFields, Items, Language
from antiphon.api.messages import ProcessorOptions, read_messages
from antiphon.api.service import Service
from antiphon.types.errors import InvalidRequest
from antiphon.types.requests import ChatRequest

AudioFormat = Literal["wav", "mp3", "flac", "opus", "aac", "pcm", "pcm16"]


class VoiceId(Fields):
    id: str


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice


class _AudioOptions(Fields):
    voice: str | VoiceId | None = None
    format: AudioFormat = "wav"


class ChatBody(GenerationFields):
    unsupported = {  # noqa: RUF012
        **GenerationFields.unsupported,
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
        "include_reasoning": (True,),
        "service_tier": ("auto", "default"),
        "prompt_cache_retention": ("in_memory",),
        "web_search_options": (),  # Even an empty object asks for a search.
        **dict.fromkeys(
            """tools functions prediction prompt_cache_options moderation store echo documents chat_template
            add_special_tokens ref_audio ref_text instructions height width size num_inference_steps
            negative_prompt guidance_scale think max_think_tokens cfg_text_scale cfg_img_scale cfg_interval
            timestep_shift""".split(),  # noqa: SIM905
            (False, {}),
        ),
    }

    messages: list[Any]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    modalities: Items[Literal["text", "audio"]] | None = Field(None, min_length=1)
    audio: _AudioOptions = _AudioOptions()
    voice: str | None = None
    speaker: str | None = None
    language: Language = None
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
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
            speaks = bool(named or "audio" in self.model_fields_set or (service.omni and service.info.voices))
        else:
            speaks = "audio" in self.modalities
        voice = service.voice(*(named or (None, "modalities"))) if speaks or named else None
        return voice if speaks else None

    async def typed(self, service: Service) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` exclude each other."
            raise InvalidRequest(message, "continue_final_message")
        sampling, *later_stages = self.stages(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        voice = self._voice(service)
        service.check_prompt_size("chat_template_kwargs", chars=len(str(self.chat_template_kwargs)))
        attachments = Attachments(service, self.mm_processor_kwargs.use_audio_in_video)
        return ChatRequest(
            messages=await read_messages(service, self.messages, attachments),
            sampling=sampling,
            later_stages=tuple(later_stages),
            voice=voice,
            language=self.language,
            cache_salt=self.cache_salt,
            template_arguments=({"enable_thinking": False} if self.reasoning_effort else {})
            | self.chat_template_kwargs,
            add_generation_prompt=not self.continue_final_message and self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
        )
