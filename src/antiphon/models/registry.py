"""Finds the code that runs a checkpoint: one of our families, a plug-in's, or transformers."""

import logging
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, get_args

from antiphon.executor.stages import Stage
from antiphon.loader.dummy import Shapes
from antiphon.loader.family import Family, Role
from antiphon.loader.footprint import Footprint
from antiphon.loader.hub import Source, explaining
from antiphon.loader.materials import Materials
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import LoadError, Unsupported
from antiphon.protocol.info import Voices

logger = logging.getLogger(__name__)

PLUGIN_GROUP = "antiphon.models"
ROLES: tuple[Role, ...] = get_args(Role)
_FALLBACK = "antiphon.models.transformers_backend.model"


@dataclass(frozen=True)
class Found:
    """A checkpoint, and what its family's module says of it."""

    source: Source
    role: Role
    config: Any
    footprint: Callable[[Collection[int]], Footprint]  # Of these stages
    load: Callable[[Materials], Any]  # Gives what its role asks for
    stages: Mapping[int, Callable[[Materials], Stage[Any, Any]]]
    weights: Sequence[str] | None
    assets: Sequence[str]
    shapes: Callable[[Any], Shapes] | None
    voices: Voices | None


def _read(family: Family, source: Source, role: Role, flags: EngineConfig) -> Found:
    """The one place that knows which names are optional, and what their absence means."""
    optional = partial(getattr, family)
    configuration, stages = optional("configuration", None), optional("stages", None)
    config = (
        configuration(source) if configuration else source.plain_config or SimpleNamespace(**source.settings)
    )
    return Found(
        source,
        role,
        config,
        partial(family.footprint, config) if stages else lambda _: family.footprint(config),
        family.load,
        stages(config, flags) if stages else {},
        optional("WEIGHTS", ()),
        optional("ASSETS", ()),
        optional("shapes", None),
        optional("voices")(config) if role == "tts_model" else None,
    )


@cache
def _packages() -> dict[str, ModuleType]:
    """By kind. Their `model`s are imported only on demand, since some take seconds."""
    folders = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.ispkg)
    packages = (import_module(f"{__package__}.{name}") for name in folders)
    return {kind: package for package in packages for kind in package.KINDS}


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


def _from_plugin(
    points: Sequence[EntryPoint], source: Source, roles: Collection[Role], flags: EngineConfig
) -> Found:
    """Only the one for this kind is imported, so a broken plug-in stops no other model."""
    names = " and ".join(sorted(map(_describe, points)))
    if len(points) > 1:
        raise LoadError(f"The plug-ins {names} each claim {source.kind} models: uninstall all but one.")
    with _blaming(names):
        family = points[0].load()
        role: Role = getattr(family, "ROLE", "whole")
        for name in "footprint", "load", *["voices"] * (role == "tts_model"):
            if name not in dir(family):
                raise LoadError(f"The plug-in {names} defines no `{name}`.")
        if role not in ROLES:
            raise LoadError(f"The plug-in {names} has the ROLE {role!r}, not one of {', '.join(ROLES)}.")
        if role not in roles:
            flag = "model" if role == "whole" else role.replace("_", "-")
            raise LoadError(f"{source.name} is run by the plug-in {names}, and belongs after --{flag}.")
        logger.info("%s runs on the plug-in %s", source.name, names)
        found, blamed = _read(family, source, role, flags), _blaming(names)
    stages = {number: blamed(load) for number, load in found.stages.items()}
    return replace(found, footprint=blamed(found.footprint), load=blamed(found.load), stages=stages)


def _lack(found: Found) -> str:
    try:
        found.footprint({0})
    except Unsupported as error:
        return error.feature
    return ""


def find(name: str, roles: Collection[Role], flags: EngineConfig) -> Found:
    """Which of these roles the checkpoint fills, and what runs it. Only its configuration is fetched."""
    packages, plugins = _packages(), entry_points(group=PLUGIN_GROUP)
    source = Source(name, [kind for kind in (*packages, *plugins.names) if Path(kind).suffix])
    points = [*plugins.select(name=source.kind)]
    if points and source.kind not in packages and flags.model_impl != "transformers":
        return _from_plugin(points, source, roles, flags)
    ours = {kind: package for kind, package in packages.items() if package.ROLE in roles}
    lack = f"the {source.kind} architecture"
    if package := ours.get(source.kind):
        found = _read(import_module(f"{package.__name__}.model"), source, package.ROLE, flags)
        if found.role != "text_model" or flags.model_impl == "antiphon":
            return found
        if not (lack := _lack(found)) and flags.model_impl != "transformers":
            return found
    others = "text_model" in roles and flags.model_impl != "antiphon"
    if others and (fallback := import_module(_FALLBACK)).can_run(source.config):
        reason = f"our decoder lacks {lack}" if lack else "--model-impl asks for it"
        if source.quantization:
            raise LoadError(f"{name} is already quantised, and so cannot run on transformers ({reason}).")
        logger.info("%s runs on transformers, unquantised and unbatched: %s", name, reason)
        return _read(fallback, source, "text_model", flags)
    kinds = dict.fromkeys(
        each.__name__.rpartition(".")[2] if "." in kind else kind for kind, each in ours.items()
    )
    raise LoadError(
        f"{name} is a {source.kind} model, which is not supported here (only {', '.join(kinds)}"
        f"{', and the causal language models of transformers' if others else ''})."
    )
