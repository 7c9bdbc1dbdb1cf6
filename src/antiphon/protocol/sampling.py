"""How tokens are chosen, and when choosing stops."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from enum import IntEnum
from typing import Any, Self

from antiphon.protocol.errors import InvalidRequest

MAX_CHOICES = 128
_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, MAX_CHOICES),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "max_tokens": (0, 2**31),
    "min_tokens": (0, 2**31),
    "logprobs": (0, 20),
}
_MAX_STOPS, _MAX_STOP_CHARS = 64, 4096


class RequestOutputKind(IntEnum):
    """What each of `AsyncOmni`'s outputs holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class SamplingParams:
    """A field left at None takes the model's default. `top_k` 0 or -1 means no limit."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # How many alternatives to report beside each chosen token
    detokenize: bool = field(default=True, compare=False)  # For vLLM-Omni's scripts; text is always returned.
    output_kind: RequestOutputKind = field(default=RequestOutputKind.CUMULATIVE, compare=False)
    # The fields that were given, so that a penalty of 0 can overrule a server's default. `replace` gives
    # every field again, and this with them.
    _named: InitVar[frozenset[str] | None] = None

    def __new__(cls, *_: Any, _named: frozenset[str] | None = None, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_named"] = frozenset(given) if _named is None else _named
        return self

    def __post_init__(self, _: object) -> None:
        self.stop = self.stop if isinstance(self.stop, str) else tuple(self.stop or ())
        self.stop_token_ids, self.logit_bias = tuple(self.stop_token_ids or ()), dict(self.logit_bias or {})
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidRequest(f"`{name}` must be between {low} and {high}, not {value}.", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest("`min_tokens` must not exceed `max_tokens`.", "min_tokens")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise InvalidRequest("`logit_bias` values must be between -100 and 100.", "logit_bias")
        if len(self.stop_token_ids) > _MAX_STOPS:
            raise InvalidRequest(f"The limit for `stop_token_ids` is {_MAX_STOPS} ids.", "stop_token_ids")
        if len(self.stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARS for stop in self.stops):
            message = f"The limit for `stop` is {_MAX_STOPS} strings of {_MAX_STOP_CHARS} characters."
            raise InvalidRequest(message, "stop")

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingParams":
        plain, named = SamplingParams(), vars(self)["_named"]

        def is_open(name: str) -> bool:
            value = getattr(self, name)
            return value is None or (value == getattr(plain, name) and name not in named)

        values = {name: value for name, value in defaults.items() if is_open(name)}
        if values.get("max_tokens") is not None:  # A default yields to what was asked.
            values["max_tokens"] = max(values["max_tokens"], self.min_tokens)
        if "min_tokens" in values and (most := values.get("max_tokens", self.max_tokens)) is not None:
            values["min_tokens"] = min(values["min_tokens"], most)
        return replace(self, **values, _named=named.union(values))
