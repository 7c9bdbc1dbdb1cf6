"""Reads a command line that may have been written for `vllm serve`."""

import json
import logging
import re
import sys
from argparse import SUPPRESS, Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from antiphon.compat.deploy.keys import HONOURED, NEEDLESS, REFUSED, as_flag, nearest
from antiphon.protocol.errors import LoadError

_SWITCH = re.compile(
    r"(enable|disable|use|skip|vae_use)_.+|trust_remote_code|log_stats|headless|async_scheduling"
    r"|step_execution|interleave_mm_strings|allow_credentials|log_error_stack|language_model_only"
    r"|fa_deterministic|diffusion_compile_dynamic"
)
_DOTTED = re.compile(r"(--[\w-]+|-cc)\.([\w.-]+)(?:=(.*))?", re.DOTALL)
_LIKENESS = 0.75
_COUNTS = {"cudagraph_capture_sizes": "+", "lora_modules": "+", "lora_path": "+", "hf_token": "?"}
_SHORT = {
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "omni_master_address": "-oma",
    "omni_master_port": "-omp",
    "ulysses_degree": "--usp",
    "ring_degree": "--ring",
}
_STATED = "stated"  # In the namespace: the flags that were on the command line, by their field
logger = logging.getLogger(__name__)


def _note_repeat(flag: str, earlier: object, later: object) -> None:
    if earlier != later:
        logger.warning("%s is given twice: %s is used, and not %s.", flag, later, earlier)


def _store(action: Action, namespace: Namespace, value: Any) -> None:
    stated = vars(namespace).setdefault(_STATED, set())
    if action.dest in stated and action.nargs in ("+", "*"):
        value = [*getattr(namespace, action.dest), *value]
    elif action.dest in stated:
        _note_repeat(action.option_strings[0], getattr(namespace, action.dest), value)
    stated.add(action.dest)
    setattr(namespace, action.dest, value)


class _Value(Action):
    def __call__(self, parser: Any, namespace: Namespace, values: Any, option_string: Any = None) -> None:
        _store(self, namespace, values)


class _Switch(BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Namespace, values: Any, option_string: Any = None) -> None:
        _store(self, namespace, not option_string.startswith("--no-"))


class Parser(ArgumentParser):
    """Of a flag that is given twice, lists add up. Otherwise the last wins, to override a wrapper's."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register("action", None, _Value)
        self.register("action", BooleanOptionalAction, _Switch)


def _foreign_parser() -> ArgumentParser:
    """Takes the flags that only get a note or a refusal, and so are left out of --help."""
    parser = Parser("antiphon serve", add_help=False, allow_abbrev=False, argument_default=SUPPRESS)
    parser.add_argument("--model")
    for name in (*NEEDLESS, *REFUSED):
        names = as_flag(name), *_SHORT.get(name, "").split()
        if _SWITCH.fullmatch(name):
            parser.add_argument(*names, action=BooleanOptionalAction, default=SUPPRESS)
        else:
            parser.add_argument(*names, nargs=_COUNTS.get(name), const=True if name == "hf_token" else None)
    return parser


def _undotted(words: Sequence[str]) -> list[str]:
    """`--flag.a.b 1 --flag.c=2` is vLLM's other way to write `--flag '{"a": {"b": 1}, "c": 2}'`."""
    plain, rest = [], iter(words)
    objects: dict[str, dict[str, Any]] = {}
    for word in rest:
        if not (dotted := _DOTTED.fullmatch(word)):
            plain.append(word)
            continue
        flag, path, value = dotted.groups()
        if value is None and (value := next(rest, "--")).startswith("--"):
            raise LoadError(f"{word} needs a value.")
        with suppress(ValueError):  # Otherwise it is a string.
            value = json.loads(value)
        if flag not in objects:
            plain.append(flag)  # Holds its place, so that it still ends a list of values before it.
        *parents, last = path.split(".")
        level = objects.setdefault(flag, {})
        for name in parents:
            if not isinstance(level := level.setdefault(name, {}), dict):
                raise LoadError(f"{word} goes inside `{name}`, which already has a value.")
        _note_repeat(f"{flag}.{path}", level.get(last, value), value)
        level[last] = value
    for flag, value in objects.items():
        if sum(word.partition("=")[0] == flag for word in plain) > 1:
            raise LoadError(f"Give {flag} either as JSON or with dots.")
        plain.insert(plain.index(flag) + 1, json.dumps(value))
    return plain


def read_flags(parser: ArgumentParser, arguments: Sequence[str] | None = None) -> Namespace:
    """The flags, with any deploy file folded in."""
    words, foreign = list(sys.argv[1:] if arguments is None else arguments), Namespace()
    if words[:1] == ["serve"]:
        # vLLM takes underscores as well.
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        foreign, words = _foreign_parser().parse_known_args(_undotted(words))
    flags, unknown = parser.parse_known_args(words)
    for word in (word.partition("=")[0] for word in unknown if word.startswith("--")):
        names = map(as_flag, [*vars(flags), *(NEEDLESS if flags.command == "serve" else ())])
        meant = nearest(word, names, _LIKENESS)
        advice = f"the nearest is {meant}" if meant else "--help lists those that have an effect"
        raise LoadError(f"{word} is not a known flag; {advice}.")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    stated = vars(flags).pop(_STATED, ())
    vars(foreign).pop(_STATED, None)
    if "model" in foreign:
        _note_repeat("MODEL", flags.model or foreign.model, foreign.model)
    if "deploy_config" not in flags:
        return flags
    from antiphon.compat.deploy.resolve import resolve  # Not above, since --help needs no pydantic.

    # A flag's default must not outrank the file.
    given = {name: value for name, value in vars(flags).items() if name in stated and name in HONOURED}
    ours = resolve(given | vars(foreign), is_server=flags.command == "serve")
    return Namespace(**vars(flags) | dict.fromkeys(given) | ours)
