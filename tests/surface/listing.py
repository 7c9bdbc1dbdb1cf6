"""The public surface as it is now. `python -m tests.surface.listing` adds what is new to public.txt."""

import argparse
import inspect
import re
import textwrap
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import reduce
from pathlib import Path

import antiphon
from antiphon import compat, plugin
from antiphon.cli.flags import build_parser
from antiphon.compat.deploy import files, keys
from antiphon.compat.flags import _foreign_parser
from antiphon.compat.offline.outputs import CompletionOutput
from antiphon.models.bagel.flow import OPTIONS
from antiphon.server.app import build_app
from antiphon.server.metrics.names import METRICS
from antiphon.server.service import Service

RECORD = Path(__file__).with_name("public.txt")
HEAD = "# What users may rely on. Take a name out only to break with them on purpose."
# A plug-in is handed these, and may use only a part of each.
MEMBERS = {
    "Checkpoint": "tensor projection",
    "Engine": "add_network",
    "Kv": "feed fork close",
    "LanguageModel": "__init__ content spans",
    "Scope": "plays stream",
    "Sink": "send",
    "Source": "read",
}
UNDOCUMENTED = {"stops", "pages", "drop_first_space", "spoken_turn", "turn", "make", "second_set"}


def _arguments(function):
    """With their places, if they can be given by place."""
    return [
        f"{place}:{each.name}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.name
        for place, each in enumerate(inspect.signature(function).parameters.values())
        if each.name != "self"
    ]


def _described(path, thing, members):
    if inspect.isroutine(thing):
        yield f"{path}()", _arguments(thing)
    elif inspect.isclass(thing) and issubclass(thing, Enum):
        yield path, thing.__members__
    elif is_dataclass(thing):
        properties = [name for name, each in vars(thing).items() if isinstance(each, property)]
        names = *(each.name for each in fields(thing)), *properties
        yield path, [name for name in names if name[0] != "_" and name not in UNDOCUMENTED]
    else:
        for name in members:
            yield f"{path}.{name}()", _arguments(getattr(thing, name))


def _python():
    seen = [plugin.EngineConfig]  # Its fields are listed as flags and keys.
    for module in antiphon, compat, plugin:
        yield f"from {module.__name__} import", module.__all__
        for name in module.__all__:
            thing, members = getattr(module, name), MEMBERS.get(name, "").split()
            if name in ("Omni", "AsyncOmni"):
                members = ["__init__", *(each for each in dir(thing) if each[0] != "_")]
            if not any(thing is each for each in seen):
                yield from _described(f"{module.__name__}.{name}", thing, members)
            seen.append(thing)
    yield from _described("an output's choice", CompletionOutput, ())


def _flags(command, parser):
    names = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)
        spelled = action.option_strings or [action.dest]
        names += [*spelled, *(f"{spelled[0]}={choice}" for choice in action.choices or ())]
    if command == "antiphon serve":  # A flag may move between those that work and those that get a note.
        noted = (each for each in _foreign_parser()._actions if each.dest not in keys.REFUSED)
        names += [name for each in noted for name in each.option_strings]
    yield command, names


def _routes(router):
    for route in router.routes:
        if inner := getattr(route, "original_router", None):
            yield from _routes(inner)
        elif not route.path.startswith("/page/"):  # The page's own
            path = re.sub(r"{.+?}", "*", route.path)
            yield from (f"{method}:{path}" for method in getattr(route, "methods", ["SOCKET"]))


def _bodies():
    document = build_app(Service(None)).state.document(OPTIONS)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            for content in operation.get("requestBody", {}).get("content", {}).values():
                schema = content["schema"]
                if "$ref" in schema:
                    schema = reduce(dict.get, schema["$ref"].split("/")[1:], document)
                yield f"{method.upper()} {path}", schema.get("properties", ())


def current():
    metrics = [name for *_, names in METRICS for name in names]
    metrics += [f"{name}{{{label}}}" for _, labels, names in METRICS for name in names for label in labels]
    sections = {}
    for title, names in (
        *_python(),
        *_flags("antiphon", build_parser()),
        ("deploy keys", {*keys.KNOWN, *files._GROUPS, *files._SECTIONS} - {*keys.REFUSED}),
        ("deploy keys that take effect", keys.HONOURED),
        ("routes", _routes(build_app(Service(None)))),
        *_bodies(),
        ("metrics", metrics),
    ):
        sections.setdefault(title, set()).update(names)
    return sections


def recorded():
    lines = RECORD.read_text().replace("\n    ", " ").splitlines()[1:]
    return {title: set(names.split()) for title, _, names in (line.partition(" ->") for line in lines)}


if __name__ == "__main__":
    now, before, lines = current(), recorded(), [HEAD]
    for title in now | before:
        line = " ".join([title, "->", *sorted(now.get(title, set()) | before.get(title, set()))])
        lines += textwrap.wrap(line, 110, subsequent_indent="    ", break_on_hyphens=False)
    RECORD.write_text("\n".join(lines) + "\n")
