"""What a request's functions and JSON schemas say about the types of values."""

from collections.abc import Iterator
from typing import Any

from antiphon.generation.parsers.markup import Schema
from antiphon.protocol.requests import Grammar, Tools

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def parameters_of(definition: Any) -> Schema:
    return definition["function"].get("parameters") or {"type": "object", "additionalProperties": False}


def binds_calls(tools: Tools | None, grammar: Grammar | None) -> bool:
    """Whether calls are enforced, and not merely read."""
    if not tools or tools.choice == "none":
        return False
    is_strict = any(definition["function"].get("strict") for definition in tools.definitions)
    return is_strict or tools.choice == "required" or grammar is not None


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def resolve(reference: Any, root: Schema) -> Schema:
    """None if it points to nothing within `root`."""
    head, *steps = str(reference).split("/")
    schema = root if head == "#" else None
    for step in steps:
        schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _branches(schema: Schema, root: Schema) -> Iterator[dict[str, Any]]:
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(key))]
            waiting.append(resolve(schema.get("$ref"), root))


def types_of(schema: Schema, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    for branch in _branches(schema, root):
        values = _listed(branch.get("enum")) + ([branch["const"]] if "const" in branch else [])
        types.update(map(str, _listed(branch.get("type"))), map(type_name, values))
    return types


def member(schema: Schema, key: str | None, root: Schema) -> Schema:
    """The schema of an object's property or, with no key, of an array's items."""
    found = []
    for branch in _branches(schema, root):
        properties = branch.get("properties")
        if key is None:
            found += [branch.get("items"), *_listed(branch.get("prefixItems"))]
        elif isinstance(properties, dict) and key in properties:
            found.append(properties[key])
        else:
            found.append(branch.get("additionalProperties"))
    return {"anyOf": found}
