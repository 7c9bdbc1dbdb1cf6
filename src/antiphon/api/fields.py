"""Validates request bodies. A field that we know is honoured or refused, never dropped."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, ClassVar, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError

from antiphon.types.errors import InvalidRequest, LimitExceeded
from antiphon.types.limits import MAX_JSON_VALUES
from antiphon.types.sampling import SamplingParams

Json = dict[str, Any]
Unsupported = Mapping[str, tuple[Any, ...]]  # A field, and the values that ask for nothing

_UNSUPPORTED_SAMPLING: Unsupported = {
    "response_format": ({"type": "text"},),
    "best_of": (1,),
    "length_penalty": (1,),
    "priority": (0,),
    "detokenize": (True, False),  # Text is always returned.
    **dict.fromkeys(
        """structured_outputs guided_json guided_regex guided_choice guided_grammar use_beam_search bad_words
        allowed_token_ids logits_processors truncate_prompt_tokens thinking_token_budget vllm_xargs
        kv_transfer_params return_stage_metrics prompt_embeds media_io_kwargs""".split(),  # noqa: SIM905
        (False,),
    ),
    "prompt_logprobs": (),
}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name the field behind a refusal that came from code which does not know it."""
    try:
        yield
    except InvalidRequest as error:
        error.param = error.param or param
        raise


def read_json_body(body: bytes) -> Any:
    if body.count(b",") > MAX_JSON_VALUES:  # Parsed, each tiny value would take many times its size.
        raise LimitExceeded(f"The body is over the limit of {MAX_JSON_VALUES:,} comma-separated values.")
    try:
        return pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON in UTF-8: {error}.") from error


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}

    @classmethod
    def read(cls, given: Any, where: str = "") -> Self:
        """Null means absent. `where` is the path to these fields, for messages."""
        if not isinstance(given, Mapping):
            raise InvalidRequest(f"`{where or 'The body'}` must be a JSON object.", where or None)
        prefix = f"{where}." if where else ""
        nested = given.get("extra_body")  # Some clients send the SDK's argument as a field.
        given = {**(nested if isinstance(nested, Mapping) else {}), **given}
        given = {name: value for name, value in given.items() if value is not None}
        for name in sorted(given.keys() & cls.unsupported.keys()):
            if given[name] not in ("", [], {}, *cls.unsupported[name]):
                raise InvalidRequest(
                    f"`{prefix}{name}` is not supported.", prefix + name, "unsupported_parameter"
                )
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            steps = [
                str(step) for step in problem["loc"] if "[" not in str(step) and step not in ("str", "int")
            ]
            param = prefix + ".".join(steps)
            raise InvalidRequest(f"`{param}`: {problem['msg']}.", param) from error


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
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    def given_sampling(self) -> dict[str, Any]:
        names = {field.name for field in fields(SamplingParams)} & SamplingFields.model_fields.keys()
        return {name: getattr(self, name) for name in names & self.model_fields_set}


class GenerationFields(SamplingFields):
    """What chat and plain completions share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    sampling_params_list: list[dict[str, Any]] = []  # pydantic copies defaults.
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str = ""

    def sampling(self, **route_values: Any) -> SamplingParams:
        """A stage's own values win over the top level's."""
        first, *later = self.sampling_params_list or [{}]
        if any(stage.keys() - {"detokenize"} for stage in later):
            raise InvalidRequest("Only the first stage of this model samples.", "sampling_params_list")
        if first.get("logprobs") is not None:
            raise InvalidRequest("Give `logprobs` at the top level.", "sampling_params_list")
        own = SamplingFields.read(first, "sampling_params_list.0").given_sampling()
        return SamplingParams(**(self.given_sampling() | route_values | own))
