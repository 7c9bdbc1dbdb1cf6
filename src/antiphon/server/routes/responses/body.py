"""The body of POST /v1/responses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.parts import Message
from antiphon.protocol.requests import ChatRequest, Grammar
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.routes.responses.items import InputItem
from antiphon.server.schemas.chat import ChatFields
from antiphon.server.schemas.fields import (
    Fields,
    Items,
    Json,
    Name,
    SamplingFields,
    StreamOptions,
    read_later,
)
from antiphon.server.schemas.tools import MAX_SCHEMA_CHARS, read_grammar
from antiphon.server.service import Service

_Label = Annotated[str, Field(max_length=512)]
_ECHOED = """instructions max_output_tokens max_tool_calls metadata parallel_tool_calls previous_response_id
prompt_cache_key safety_identifier store temperature tool_choice tools top_logprobs top_p user""".split()  # noqa: SIM905
_CHAT_NAMES = {"messages": "input", "max_tokens": "max_output_tokens"}


@contextmanager
def in_our_words() -> Iterator[None]:
    """Code that chat shares blames chat's fields."""
    try:
        yield
    except InvalidRequest as error:
        if name := _CHAT_NAMES.get(error.param or ""):
            error.param, error.message = name, error.message.replace(f"`{error.param}`", f"`{name}`")
        raise


class _ReasoningOptions(Fields):
    unsupported = {  # noqa: RUF012
        "context": ("auto",),
        "mode": ("standard",),
        "experimental": ({},),
    }

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class _TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name | None = None
    json_schema: Json | None = Field(default=None, alias="schema")
    description: str | None = Field(default=None, max_length=MAX_SCHEMA_CHARS)
    strict: bool | None = None

    def grammar(self) -> Grammar | None:
        if self.type == "json_schema" and None in (self.name, self.json_schema):
            raise InvalidRequest("`text.format` needs a `name` and a `schema`.", "text.format")
        schema = self.json_schema if self.type == "json_schema" else {"type": "object"}
        if self.type == "text":
            return None
        return replace(read_grammar("json", schema, "text.format"), is_strict=bool(self.strict))


class _TextOptions(Fields):
    format: _TextFormat = _TextFormat()
    verbosity: Literal["low", "medium", "high"] | None = None


class _ResponseTool(Fields):
    unsupported = {  # noqa: RUF012
        **dict.fromkeys(("defer_loading", "async"), (False,)),
        "allowed_callers": (["direct"],),
        "output_schema": (),
    }

    name: str


class _AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_ResponseTool]


class ResponseBody(SamplingFields, ChatFields):
    unsupported = {  # noqa: RUF012
        **SamplingFields.unsupported,
        "truncation": ("disabled",),
        "n": (1,),
        **dict.fromkeys(
            """access_programs background background_options context_management conversation image moderation
            prompt storage_routing response_format""".split(),  # noqa: SIM905
            (False, {}),
        ),
    }

    model: str | None = None
    input: Annotated[str | list[Any], read_later(str | list[InputItem])] = Field(default=[])
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool = True
    generate: bool = True  # If false, the input is only kept, for a later response to go on from.
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_output_tokens: int | None = Field(None, ge=1)
    top_logprobs: int | None = Field(None, ge=0, le=20)
    include: Items[str] = Field(default=[])
    reasoning: Json = Field(default_factory=dict)
    text: _TextOptions = _TextOptions()
    tools: Items[Json] = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    max_tool_calls: int | None = None  # It counts only built-in tools.
    metadata: dict[_Label, _Label] = Field(default_factory=dict, max_length=16)
    prompt_cache_key: _Label | None = None
    safety_identifier: _Label | None = None
    user: _Label | None = None
    cache_salt: Name = ""

    @property
    def items(self) -> list[Any]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def grammar(self) -> Grammar | None:
        ours, vllms = self.text.format.grammar(), super().grammar()
        if ours and vllms:
            raise InvalidRequest(f"`text.format` and `{vllms.param}` exclude each other.", "text.format")
        return ours or vllms

    def _as_in_chat(self) -> ChatFields:
        for index, tool in enumerate(self.tools):
            if (kind := tool.get("type")) != "function":
                message = f"Tools of type {str(kind)[:100]!r} are not supported, only functions."
                raise InvalidRequest(message, f"tools.{index}.type", "unsupported_parameter")
            _ResponseTool.read(tool, f"tools.{index}")
        tools, choice = self.tools, self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = _AllowedTools.read(choice, "tool_choice")
            names = {tool.name for tool in allowed.tools}
            tools, choice = [tool for tool in tools if tool["name"] in names], allowed.mode
            if names != {tool["name"] for tool in tools}:
                raise InvalidRequest("`tool_choice` names a function that is not in `tools`.", "tool_choice")
        effort = _ReasoningOptions.read(self.reasoning, "reasoning").effort or self.reasoning_effort
        return self.model_copy(
            update={
                "tools": tools,
                "tool_choice": choice,
                "reasoning_effort": effort,
                "verbosity": self.text.verbosity or self.verbosity,
            }
        )

    def typed(self, service: Service) -> ChatRequest:
        """Its messages are the instructions alone, which a later response does not inherit."""
        service.check_prompt_size("instructions", chars=len(self.instructions or ""))
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        sampling: Json = self.given_sampling() | {
            "max_tokens": self.max_output_tokens or self.max_tokens,
            "logprobs": (self.top_logprobs or 0) if wants_logprobs else None,
        }
        return ChatRequest(
            messages=(Message("system", (self.instructions,)),) if self.instructions else (),
            sampling=SamplingParams(**sampling),
            cache_salt=self.cache_salt,
            **self._as_in_chat().shaping(service),
        )

    def echo(self) -> Json:
        """The settings that a response repeats."""
        return {name: getattr(self, name) for name in _ECHOED} | {
            "background": False,
            "reasoning": {"effort": self.reasoning.get("effort"), "summary": None},
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "truncation": "disabled",
        }
