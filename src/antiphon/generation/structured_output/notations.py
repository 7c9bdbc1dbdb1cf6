"""Writes the rules for one call in each notation. llguidance itself knows only JSON's."""

import json
import re

from llguidance import regex_to_lark

from antiphon.generation.parsers.markup import QUOTE, CallMarkers, Schema
from antiphon.generation.parsers.schemas import resolve, type_name
from antiphon.generation.parsers.tool_calls import XML_VALUE_ENDS, to_braces, to_json

MAX_DESCRIPTION_CHARS = 4_000_000  # For all of a request's choices, since each has its own copy
# With free white space, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_DATE}|[0-9]{{2}}(0[48]|[2468][048]|[13579][26])-02-29)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_BEYOND_US = """allOf oneOf not if prefixItems contains uniqueItems patternProperties propertyNames
minProperties maxProperties dependentRequired dependentSchemas dependencies unevaluatedProperties
unevaluatedItems""".split()  # noqa: SIM905
_LIMITS = """type properties required items pattern format minLength maxLength minItems maxItems minimum
maximum exclusiveMinimum exclusiveMaximum multipleOf enum const""".split()  # noqa: SIM905


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Schema, is_strict: bool) -> str:
    if schema is False:
        raise ValueError("no value satisfies it")
    options = {"x-guidance": _LAYOUT | {"lenient": not is_strict}}
    return f"%json {json.dumps(({} if schema is True else schema) | options)}"


class Rules:
    """Gathers Lark rules. For a strict function, what cannot be enforced raises ValueError."""

    def __init__(self, markers: CallMarkers) -> None:
        self.lines: list[str] = []
        self._notation = markers.notation
        self._padding = markers.padding
        self._chars = 0
        self._root: Schema = None
        self._is_strict = False
        self._named: dict[str, str] = {}

    def call(self, name: str, parameters: Schema, is_strict: bool) -> str:
        """What comes between a call's markers. In XML, from the function's name to its closer."""
        if not is_strict:
            parameters = json.loads(json.dumps(parameters), object_hook=_without_hard_pattern)
        self._root, self._is_strict, self._named = {"type": "object"} | parameters, is_strict, {}
        if self._notation == "json":
            head = literal(f'\n{{"name": {to_json(name)}, "arguments": ')
            return self._add(f'{head} {self._add(json_rule(self._root, is_strict))} "}}\\n"')
        if self._notation == "braces":
            return self._add(f"{literal(f'call:{name}')} {self._value(self._root)}")
        schema = resolve(self._root["$ref"], self._root) if "$ref" in self._root else self._root
        self._refuse(schema, [*_BEYOND_US, "anyOf", "enum", "const"])
        members = [
            f"({literal(f'<parameter={key}>{self._padding}')} {self._value(value)}){'?' * (not is_required)}"
            for key, value, is_required in self._members(schema)
        ]
        return self._add(f'{literal(f"{name}>")} "\\n" {" ".join(members)} "</function>"')

    def _add(self, body: str, name: str = "r{}") -> str:
        name = name.format(len(self.lines))
        self.lines.append(f"{name}: {body}")
        self._chars += len(body)
        if self._chars > MAX_DESCRIPTION_CHARS:
            raise ValueError("it is too complex")
        return name

    def _refuse(self, schema: Schema, keywords: list[str]) -> None:
        if self._is_strict and (found := [keyword for keyword in keywords if keyword in schema]):
            raise ValueError(f"`{found[0]}` is not supported there in this model's format for calls")

    def _members(self, schema: Schema) -> list[tuple[str, Schema, bool]]:
        required = set(schema.get("required", ()))
        properties = dict(schema.get("properties", {}))
        properties |= {
            key: schema.get("additionalProperties", True) for key in sorted(required - {*properties})
        }
        if self._is_strict and (bad := [key for key in properties if re.search(r"[<>:}\n]|^\s|\s$", key)]):
            raise ValueError(f"the property {bad[0]!r} cannot be written in this model's format for calls")
        return [(key, value, key in required) for key, value in properties.items() if value is not False]

    def _value(self, schema: Schema) -> str:
        """In XML, the rule takes in the parameter's closer."""
        schema = {} if schema is True else schema
        key = json.dumps(schema)
        if key not in self._named:  # Named first, since a schema may refer to itself.
            index = len(self.lines)
            self._named[key] = name = self._add("")
            self.lines[index] = f"{name}: {' | '.join(self._options(schema))}"
        return self._named[key]

    def _options(self, schema: Schema) -> list[str]:
        is_xml, closer = self._notation == "xml", f"{self._padding}</parameter>\n"
        if len(schema.get("allOf", ())) == 1 and not schema.keys() & {
            *_LIMITS,
            *_BEYOND_US[1:],
            "$ref",
            "anyOf",
        }:
            return [self._value(schema["allOf"][0])]  # How older pydantic describes a reference
        self._refuse(schema, ["allOf", "oneOf", "not", "if"])
        if "$ref" in schema or "anyOf" in schema or "oneOf" in schema:
            self._refuse(schema, _LIMITS[schema is self._root :])
            branches = schema.get("anyOf") or schema.get("oneOf") or [resolve(schema["$ref"], self._root)]
            return [self._value(branch) for branch in branches]
        types = schema.get("type", ["string"] if is_xml else _TYPES)
        types = [types] if isinstance(types, str) else types
        if "enum" in schema or "const" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            allowed = {*types, *(["integer"] if "number" in types else [])}
            values = [value for value in values if "type" not in schema or type_name(value) in allowed]
            if is_xml:
                return [
                    literal((each if isinstance(each, str) else to_json(each)) + closer) for each in values
                ]
            return [literal(to_braces(value)) for value in values]
        options = []
        for kind in types:
            if kind == "string":
                options.append(self._string(schema))
            elif is_xml or kind not in ("array", "object"):
                rule = self._add(json_rule(_detached(schema | {"type": kind}, self._root), self._is_strict))
                options.append(f"{rule} {literal(closer)}" if is_xml else rule)
            else:
                self._refuse(schema, _BEYOND_US)
                options.append(self._array(schema) if kind == "array" else self._object(schema))
        return options

    def _string(self, schema: Schema) -> str:
        is_xml = self._notation == "xml"
        ends = "|".join(map(re.escape, XML_VALUE_ENDS if is_xml else [QUOTE])).replace("\\\n", "\\n")
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        parts = [
            f"/(?s:.{{{least},{'' if most is None else int(most)}}})/",
            f"~/(?s:.*({regex_to_lark(ends)}).*)/",
        ]
        if is_xml and not self._padding:  # The reader would take them for padding.
            parts.append(r"~/(?s:\n.*|.*\n)/")
        if "pattern" in schema:
            parts.append(f"/{regex_to_lark(_anywhere(schema['pattern']), 'dw')}/")
        if schema.get("format") in _FORMATS:
            parts.append(f"/{_FORMATS[schema['format']]}/")
        else:
            self._refuse(schema, ["format"])
        text = self._add(" & ".join(parts), "T{}")
        if is_xml:
            return self._add(f"{text} {literal(self._padding + '</parameter>' + chr(10))}", "T{}")
        return self._add(f"{literal(QUOTE)} {text} {literal(QUOTE)}", "T{}")

    def _array(self, schema: Schema) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        counts = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        more = "" if most == 1 else f'("," {item}){{{counts}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        members, others = self._members(schema), schema.get("additionalProperties", True)
        if not members and others is not False:
            pair = f"/[A-Za-z0-9_][A-Za-z0-9_.-]*:/ {self._value(others)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # Built from the end: what may follow if nothing was written yet, and if something was.
        first = later = '"}"'
        for key, value, is_required in sorted(members, key=lambda each: each[0].lower(), reverse=True):
            written = self._add(f"{literal(f'{key}:')} {self._value(value)} {later}")
            first = self._add(written if is_required else f"{written} | {first}")
            later = self._add(f'"," {written}' if is_required else f'"," {written} | {later}')
        return f'"{{" {first}'


def _without_hard_pattern(schema: Schema) -> Schema:
    """llguidance passes over keywords that it lacks, but not over look-around or back references."""
    if isinstance(pattern := schema.get("pattern"), str) and re.search(r"\(\?<?[=!]|\\[1-9]", pattern):
        del schema["pattern"]
    return schema


def _detached(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a document of its own, whose references lead where they did."""

    def moved(part: Schema) -> Schema:
        if isinstance(reference := part.get("$ref"), str) and reference.partition("/")[0] == "#":
            part["$ref"] = f"#/$defs/root{reference[1:]}"
        return part

    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = {key: value for key, value in root.items() if key != "$id"}
    return json.loads(json.dumps(schema | {"$defs": {"root": whole}}), object_hook=moved)


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, and llguidance's must match all of it."""
    start, body, end = re.fullmatch(r"(\^?)((?:\\.|[^\\])*?)(\$?)", pattern, re.DOTALL).groups()  # type: ignore[union-attr]
    return f"{'' if start else '(?s:.*)'}(?:{body}){'' if end else '(?s:.*)'}"
