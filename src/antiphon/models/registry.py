"""Finds the code that runs a checkpoint: one of our families, a plug-in's, or transformers."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType, SimpleNamespace
from typing import Any

from antiphon.loader.hub import UNKNOWN_KIND, Source, explaining
from antiphon.models.bagel.source import SplitSource
from antiphon.nn import llama
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError

logger = logging.getLogger(__name__)

PLUGIN_GROUP = "antiphon.models"
# Each part of a cascade is named after its flag. A whole model has senses and a voice of its own.
PARTS = ("asr_model", "text_model", "vision_model")
ROLES = (*PARTS, "whole")
_FAMILIES = {  # A checkpoint's kind, its role, and its family's package
    "whisper": ("asr_model", "whisper"),
    **dict.fromkeys(("llama", "qwen2", "qwen3", "qwen3_moe"), ("text_model", "llm")),
    **dict.fromkeys(("idefics3", "smolvlm"), ("vision_model", "smolvlm")),
    "qwen3_omni_moe": ("whole", "qwen3_omni"),
    "minicpmo": ("whole", "minicpm_o"),
    "bagel": ("whole", "bagel"),
}
_REQUIRED = ("footprint", "load")
_OTHER_LAYOUTS = {"bagel": SplitSource}  # The kinds that a config.json does not describe


@dataclass(frozen=True)
class Found:
    source: Source
    role: str
    family: Any  # A module, whose names docs/adding-a-model.md lists
    config: Any


def open_source(name: str) -> Source:
    failure = None
    try:
        source = Source(name)
    except LoadError as error:
        failure = error
    if failure or source.kind == UNKNOWN_KIND:
        for layout in _OTHER_LAYOUTS.values():
            with suppress(LoadError):
                return layout(name)
    if failure:
        raise failure
    return _OTHER_LAYOUTS[source.kind](name) if source.kind in _OTHER_LAYOUTS else source


def _import(package: str) -> ModuleType:
    """Only on demand, since some families take seconds."""
    return import_module(f"antiphon.models.{package}.model")


def _found(source: Source, role: str, family: Any) -> Found:
    if hasattr(family, "configuration"):
        return Found(source, role, family, family.configuration(source))
    return Found(source, role, family, source.plain_config or SimpleNamespace(**source.settings))


def _describe(point: EntryPoint) -> str:
    return f"{point.value} of the package {point.dist.name}" if point.dist else point.value


@contextmanager
def _blaming(plugin: str) -> Iterator[None]:
    """Its user gets a sentence that names it, and its author the traceback."""
    with explaining(f"The plug-in {plugin} could not be loaded"):
        try:
            yield
        except LoadError:
            raise
        except Exception:
            logger.exception("The plug-in %s failed", plugin)
            raise


def _blamed_stages(plugin: str, stages: Callable[..., dict[int, Any]], *given: object) -> dict[int, Any]:
    with _blaming(plugin):
        return {number: _blaming(plugin)(load) for number, load in stages(*given).items()}


def _from_plugin(source: Source, roles: Collection[str]) -> Found | None:
    """Only the one for this kind is imported, so a broken plug-in stops no other model."""
    points = entry_points(group=PLUGIN_GROUP, name=source.kind)
    if not points:
        return None
    names = " and ".join(sorted(map(_describe, points)))
    if len(points) > 1:
        raise LoadError(f"The plug-ins {names} each claim {source.kind} models: uninstall all but one.")
    with _blaming(names):
        family = points[source.kind].load()
        role = getattr(family, "ROLE", "whole")
        if missing := [name for name in _REQUIRED if not hasattr(family, name)]:
            raise LoadError(f"The plug-in {names} defines no `{missing[0]}`.")
        if role not in ROLES:
            raise LoadError(f"The plug-in {names} has the ROLE {role!r}, not one of {', '.join(ROLES)}.")
        if role not in roles:
            flag = "model" if role == "whole" else role.replace("_", "-")
            raise LoadError(f"{source.name} is run by the plug-in {names}, and belongs after --{flag}.")
        logger.info("%s runs on the plug-in %s", source.name, names)
        blamed = {name: _blaming(names)(getattr(family, name)) for name in _REQUIRED}
        if hasattr(family, "stages"):
            blamed["stages"] = partial(_blamed_stages, names, family.stages)
        return _found(source, role, SimpleNamespace(**vars(family) | blamed))


def find(name: str, roles: Collection[str], flags: EngineConfig) -> Found:
    """Which of these roles the checkpoint fills, and what runs it. Only its configuration is fetched."""
    source = open_source(name)
    may_plug_in = source.kind not in _FAMILIES and flags.model_impl != "transformers"
    if may_plug_in and (found := _from_plugin(source, roles)):
        return found
    kinds = {kind: (role, package) for kind, (role, package) in _FAMILIES.items() if role in roles}
    role, package = kinds.get(source.kind, ("", ""))
    if role not in ("", "text_model"):
        return _found(source, role, _import(package))
    lack = llama.unsupported_feature(source.plain_config) if role else f"the {source.kind} architecture"
    if role and flags.model_impl != "transformers" and (not lack or flags.model_impl == "antiphon"):
        return _found(source, role, _import(package))
    others = "text_model" in roles and flags.model_impl != "antiphon"
    if others and _import("transformers_backend").can_run(source.config):
        reason = f"our decoder lacks {lack}" if lack else "--model-impl asks for it"
        if source.quantization:
            raise LoadError(f"{name} is already quantised, and so cannot run on transformers ({reason}).")
        logger.info("%s runs on transformers, unquantised and unbatched: %s", name, reason)
        return _found(source, "text_model", _import("transformers_backend"))
    raise LoadError(
        f"{name} is a {source.kind} model, which is not supported here (only {', '.join(kinds)}"
        f"{', and the causal language models of transformers' if others else ''})."
    )
