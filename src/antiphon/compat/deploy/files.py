"""Reads a deploy file, and those that it builds on, into a flat list of settings that know their lines."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from antiphon.compat.deploy.keys import KNOWN, PIPELINES
from antiphon.compat.deploy.migration import STAGE_LISTS, implied_pipeline, without_talker_window
from antiphon.compat.deploy.setting import Key, Setting
from antiphon.protocol.config import MAX_STAGES
from antiphon.protocol.errors import LoadError

_BUNDLE = ("vllm_omni", "deploy")
_PLATFORMS = ("cpu", "cuda", "musa", "npu", "rocm", "xpu")
_GROUPS = ("engine_args", "engine_extras", "runtime", "parallel_config")  # Their keys count as the stage's.
_SECTIONS = ("base_config", *STAGE_LISTS, "platforms", "duplex_session")


class _Loader(yaml.SafeLoader):
    def construct_keyed(self, node: Any) -> dict[Key, Any]:
        def key(name: Any) -> Key:
            return Key.of(name.value, f"{self.name}, line {name.start_mark.line + 1}")

        names = [key(name) for name, _ in node.value]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise name.fault("is given twice")
        self.flatten_mapping(node)
        return {key(name): self.construct_object(value, deep=True) for name, value in node.value}


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_keyed)


def _load(path: Path, named_by: Key) -> dict[Key, Any]:
    try:
        with path.open("rb") as file:  # As bytes, so that a BOM chooses the encoding.
            document = yaml.load(file, _Loader)
    except OSError as error:
        # vLLM-Omni also looks a bare name up among its own files.
        is_bare = named_by != "base_config" and len(path.parts) == 1
        is_theirs = isinstance(error, FileNotFoundError) and (is_bare or path.parent.parts[-2:] == _BUNDLE)
        if is_theirs and path.stem in PIPELINES:
            logging.getLogger(__name__).warning("There is no %s, so the model's own defaults apply.", path)
            return named_by.entries({"pipeline": path.stem})
        advice = ". If it is one of vLLM-Omni's own, copy it from there, with its base" if is_theirs else ""
        raise named_by.fault(f"names {path}, which cannot be read: {error.strerror}{advice}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise LoadError(f"{path}, line {line}: this is not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise LoadError(f"{path} is not text in UTF-8, or in UTF-16 with a BOM.") from error
    except ValueError as error:  # From what looks like a date or a number
        raise LoadError(f"{path} is not valid YAML: {error}.") from error
    if not isinstance(document, dict):
        raise LoadError(f"{path} {'is empty' if document is None else 'must hold keys and their values'}.")
    return document


def stage_number(key: Key, value: Any) -> int:
    if str(value) not in map(str, range(MAX_STAGES)):
        raise key.fault(f"must be a stage's id, from 0 to {MAX_STAGES - 1}")
    return int(value)


def stage_settings(stage: int, entries: Mapping[Key, Any]) -> Iterator[Setting]:
    for key, value in entries.items():
        key.check({*KNOWN, *_GROUPS})
        if key in _GROUPS:
            yield from stage_settings(stage, key.entries(value))
        elif key != "stage_id":
            yield Setting(stage, key, value)


def _stages(section: Key, stages: Any) -> Iterator[Setting]:
    if not isinstance(stages, list | None):
        raise section.fault("must be a list")
    seen: set[int] = set()
    for entries in map(section.entries, stages or ()):
        settings = list(stage_settings(0, entries))  # A mistyped id is a typo before it is missing.
        if not (id_key := next((key for key in entries if key == "stage_id"), None)):
            raise next(iter(entries), section).fault("is in a stage that has no `stage_id`")
        if (stage := stage_number(id_key, entries[id_key])) in seen:
            raise id_key.fault(f"{stage} is given twice")
        seen.add(stage)
        yield from (setting._replace(stage=stage) for setting in settings)


def _platform_settings(platform: Key, section: Any) -> Iterator[Setting]:
    for key, value in platform.entries(section).items():
        key.check({*KNOWN, "stages"})
        yield from _stages(key, value) if key == "stages" else [Setting(None, key, value)]


def _ranked(
    path: Path, named_by: Key, platform: str, readers: tuple[Path, ...]
) -> Iterator[tuple[int, Setting]]:
    """A platform's settings outrank a stage's, and those outrank the top level's."""
    if path.resolve() in readers:
        raise named_by.fault(f"leads back to {path}")
    document = _load(path, named_by)
    for key, value in sorted(document.items(), key=lambda entry: entry[0] != "base_config"):
        if key.startswith(("x-", "_", ".")):  # A place to keep anchors
            continue
        key.check({*KNOWN, *_SECTIONS})
        if key == "base_config" and value:
            yield from _ranked(path.parent / str(value), key, platform, (*readers, path.resolve()))
        elif key in STAGE_LISTS:
            settings = list(_stages(key, value))
            yield from ((1, setting) for setting in settings)
            yield from ((0, setting) for setting in implied_pipeline(key, settings))
        elif key == "platforms":
            for name, section in key.entries(value).items():
                name.check(_PLATFORMS)
                # Both of ours are read, so that a typo shows on any machine.
                settings = list(_platform_settings(name, section)) if name in ("cpu", "cuda") else []
                yield from ((2, setting) for setting in settings if name == platform)
        elif key == "duplex_session":
            yield from ((0, each._replace(stage=None)) for each in stage_settings(0, key.entries(value)))
        elif key != "base_config":
            yield 0, Setting(None, key, value)


def read_deploy_file(path: Path, flag: Key, platform: str) -> list[Setting]:
    """Of two settings, the later wins."""
    ranked = sorted(_ranked(path, flag, platform, ()), key=lambda pair: pair[0])
    return without_talker_window([setting for _, setting in ranked])
