"""Validates request bodies. A field that we know is honoured or refused, unless it is only a hint."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from antiphon.protocol.config import MAX_STAGES
from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.info import ModelInfo, Option
from antiphon.protocol.limits import MAX_NAME_CHARS
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.schemas.json_size import check_json_size
from antiphon.server.service import Service

Json = dict[str, Any]
Unsupported = Mapping[str, tuple[Any, ...]]  # A field, and the values that ask for nothing
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or a million bad items make a million errors.
Name = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
_ANY_LANGUAGE = {"auto", ""}
Language = Annotated[
    Name | None, AfterValidator(lambda name: None if name.lower() in _ANY_LANGUAGE else name)
]
Languages = Annotated[
    Items[Name],
    Field(max_length=200),
    AfterValidator(lambda names: [] if _ANY_LANGUAGE & {*map(str.lower, names)} else names),
]

_UNSUPPORTED_SAMPLING: Unsupported = {
    "best_of": (1,),
    "length_penalty": (1,),
    "priority": (0,),
    "detokenize": (True, False),  # Text is always returned.
    **dict.fromkeys(
        """guided_json guided_regex guided_choice guided_grammar use_beam_search bad_words
        allowed_token_ids logits_processors truncate_prompt_tokens vllm_xargs
        kv_transfer_params prompt_embeds media_io_kwargs spaces_between_special_tokens
        request_id""".split(),  # noqa: SIM905
        (False, {}),
    ),
    "prompt_logprobs": (),
}
# pydantic puts these among the names of fields.
_UNION_MEMBER = re.compile(r"\[|^_?[A-Z]|^(constrained-)?(str|int|bytes)$")


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name the field behind a refusal that came from code which does not know it."""
    try:
        yield
    except InvalidRequest as error:
        error.param = error.param or param
        raise


def read_later(kind: Any) -> BeforeValidator:
    """For OpenAPI: the type of a field that is read in a second step, to count or name its items first."""
    return BeforeValidator(lambda given: given, json_schema_input_type=kind)


def read_json_body(body: bytes) -> Any:
    check_json_size(body)
    try:
        return pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.") from error


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}
    # Objects whose fields count as the top level's. Some clients send the SDK's argument as a field.
    nests: ClassVar[tuple[str, ...]] = ("extra_body",)
    option_groups: ClassVar[tuple[str, ...]] = ()  # Of a model's own fields, those that belong here
    options: ClassVar[tuple[Option, ...]] = ()

    @classmethod
    def taking(cls, options: Iterable[Option], *groups: str) -> type[Self]:
        """With a model's own fields: those of `groups`, or else of `option_groups`."""
        return _extended(cls, tuple(each for each in options if each.group in (groups or cls.option_groups)))

    @classmethod
    def of(cls, service: Service) -> type[Self]:
        return cls.taking(service.info.options) if cls.option_groups else cls

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def read(cls, given: Any, where: str = "") -> Self:
        """`where` is the path to these fields, for messages."""
        if not isinstance(given, Mapping):
            raise InvalidRequest(f"`{where or 'The body'}` must be a JSON object.", where or None)
        prefix = f"{where}." if where else ""
        for name in cls.nests:
            if not isinstance(nested := given.get(name) or {}, Mapping):
                raise InvalidRequest(f"`{prefix}{name}` must be a JSON object.", prefix + name)
            if nested:
                given = {**nested, **{key: value for key, value in given.items() if value is not None}}
        for name in sorted(given.keys() & cls.unsupported.keys()):
            if given[name] not in (None, "", [], *cls.unsupported[name]):
                raise InvalidRequest(
                    f"`{prefix}{name}` is not supported.", prefix + name, "unsupported_parameter"
                )
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # Of a union's members, the one that got furthest is the one that was meant.
            problems = error.errors(include_url=False, include_input=False)
            problem = max(problems, key=lambda each: len(each["loc"]))
            steps = [str(step)[:100] for step in problem["loc"] if not _UNION_MEMBER.search(str(step))]
            param = prefix + ".".join(steps)
            raise InvalidRequest(f"`{param}`: {problem['msg']}.", param) from error

    def either(self, *names: str) -> Any:
        """Of fields that mean the same, the value of the first that is given."""
        names = *(option.name for option in self.options if option.means == names[0]), *names
        return next((value for name in names if (value := getattr(self, name)) is not None), None)

    def given_options(self) -> dict[str, Any]:
        values = {option.name: getattr(self, option.name) for option in self.options if not option.means}
        return {name: value for name, value in values.items() if value is not None}


@cache
def _extended(base: type[Fields], options: tuple[Option, ...]) -> Any:
    if not options:
        return base
    added: Json = {
        each.name: (each.type | None, Field(None, ge=each.least, le=each.most)) for each in options
    }
    extended = create_model(base.__name__, __base__=base, **added)
    extended.options = options
    return extended


AudioFormat = Literal["wav", "mp3", "flac", "opus", "aac", "pcm", "pcm16"]


class VoiceId(Fields):
    id: Name


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(Fields):
    unsupported = _UNSUPPORTED_SAMPLING

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    def given_sampling(self) -> dict[str, Any]:
        names = {field.name for field in fields(SamplingParams)} & SamplingFields.model_fields.keys()
        return {name: getattr(self, name) for name in names & self.model_fields_set}


class _StageFields(SamplingFields):
    unsupported = {
        **_UNSUPPORTED_SAMPLING,
        **dict.fromkeys(("response_format", "structured_outputs", "thinking_token_budget"), ()),
    }


class GenerationFields(SamplingFields):
    """What chat and plain completions share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    sampling_params_list: Annotated[Items[Json], read_later(list[_StageFields])] = []  # pydantic copies it.
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Name = ""

    def stages(self, info: ModelInfo, **route_values: Any) -> list[SamplingParams]:
        """The first stage's own values win over the top level's, which later stages do not take."""
        for name in ("return_token_ids", "return_tokens_as_token_ids") if info.is_remote else ():
            if getattr(self, name):
                message = f"`{name}` is not supported: another server writes the text."
                raise InvalidRequest(message, name, "unsupported_parameter")
        if len(self.sampling_params_list) > MAX_STAGES:
            raise LimitExceeded(f"The limit is {MAX_STAGES} stages.", "sampling_params_list")
        if any(stage.get("logprobs") is not None for stage in self.sampling_params_list):
            raise InvalidRequest("Give `logprobs` at the top level.", "sampling_params_list")
        first, *later = (
            _StageFields.read(stage, f"sampling_params_list.{index}").given_sampling()
            for index, stage in enumerate(self.sampling_params_list or [{}])
        )
        return [SamplingParams(**values) for values in (self.given_sampling() | route_values | first, *later)]
