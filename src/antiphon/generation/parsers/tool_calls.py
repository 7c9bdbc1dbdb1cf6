"""Reads one function call, in any notation, and passes its arguments on as JSON while they arrive."""

import ast
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from antiphon.generation.parsers.markup import QUOTE, CallMarkers, Schema
from antiphon.generation.parsers.schemas import member, type_name, types_of
from antiphon.text.scanner import SPACES, Reader, Scanner

# A parameter whose closer is missing ends at the next tag.
XML_VALUE_ENDS = ("</parameter>", "\n<parameter=", "\n</function>")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_MAX_DEPTH = 64


class Malformed(Exception):
    pass


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def to_braces(value: Any, depth: int = 0) -> str:
    if depth > 4 * _MAX_DEPTH:  # Python's own limit varies with its version, and a prompt must not.
        raise ValueError("The value is nested too deeply.")
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{to_braces(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(to_braces(item, depth + 1) for item in value)}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else to_json(value)


def _value(text: str) -> Any:
    """Templates show some values as Python does, and models follow them."""
    if (word := text.strip()).lower() in _WORDS:
        return _WORDS[word.lower()]
    try:
        return json.loads(word)
    except ValueError:
        if not word.startswith(("[", "{")):
            raise
        return ast.literal_eval(word)


def _typed(text: str, types: set[str]) -> str:
    """JSON for a value written without quotes. What fits none of its types stays a string."""
    if "string" in types and text == "none":  # A common option, and no language's null
        return to_json(text)
    with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError, OverflowError):
        value = json.loads(to_json(_value(text)))
        if "integer" in types and isinstance(value, float) and value.is_integer():
            value = int(value)
        kinds = {type_name(value), *(["number"] if type(value) is int else [])} - {"string"}
        if kinds and (kinds & types or "string" not in types):
            to_json(value).encode()  # Refuses half characters.
            return to_json(value)
    return to_json(text)


class ToolCallParser:
    """`send` gets the name once the call is certain, and from then on cannot be taken back."""

    def __init__(
        self,
        scanner: Scanner,
        markers: CallMarkers,
        functions: Mapping[str, Schema],
        send: Callable[[str | None, str], None],
    ) -> None:
        self.has_begun = self.is_complete = False
        self._scanner = scanner
        self._markers = markers
        self._functions = functions
        self._send = send
        self._root: Schema = None

    def read(self) -> Reader[None]:
        yield from self._scanner.skip()
        yield from {"json": self._json, "xml": self._xml, "braces": self._braces}[self._markers.notation]()

    def _begin(self, name: Any) -> None:
        if not isinstance(name, str) or name not in self._functions:
            raise Malformed
        self.has_begun, self._root = True, self._functions[name]
        self._send(name, "")

    def _write(self, arguments: str) -> None:
        self._send(None, arguments)

    def _expect(self, *markers: str) -> Reader[str]:
        yield from self._scanner.skip()
        if not (marker := (yield from self._scanner.accept(*markers))):
            raise Malformed
        return marker

    def _word(self, *ends: str) -> Reader[str]:
        """Text on one line, up to one of `ends`, which is left untaken."""
        parts: list[str] = []
        if (yield from self._scanner.until((*ends, "\n", "<"), parts.append)) not in ends:
            raise Malformed
        return "".join(parts).strip()

    def _string(self, ends: tuple[str, ...]) -> Reader[None]:
        self._write('"')
        if not (yield from self._scanner.until(ends, lambda text: self._write(to_json(text)[1:-1]))):
            raise Malformed
        self._write('"')

    def _json(self) -> Reader[None]:
        scanner, fields = self._scanner, dict[str, Any]()
        yield from self._expect("{")
        while True:
            key = yield from self._json_value()
            yield from self._expect(":")
            yield from scanner.skip()
            key = "arguments" if key == "parameters" else str(key)
            if (
                key == "arguments"
                and "name" in fields
                and not self.has_begun
                and (yield from scanner.peek("{"))
            ):
                self._begin(fields["name"])
                yield from self._json_text(self._write)
                self.is_complete = True
            else:
                fields[key] = yield from self._json_value()
            yield from scanner.skip()
            if not (yield from scanner.accept(",")):
                break
        if self.has_begun:
            yield from scanner.accept("}")
            return
        yield from self._expect("}")
        arguments = fields.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            text = to_json(arguments).encode().decode()
        except (ValueError, RecursionError) as error:
            raise Malformed from error
        self._begin(fields.get("name") if isinstance(arguments, dict) else None)
        self._write(text)
        self.is_complete = True

    def _json_value(self) -> Reader[Any]:
        parts: list[str] = []
        yield from self._scanner.skip()
        if (yield from self._scanner.peek('"', "{", "[")):
            yield from self._json_text(parts.append)
        else:
            parts.append((yield from self._word(",", "}", *SPACES)))
        try:
            return json.loads("".join(parts))
        except (ValueError, RecursionError) as error:
            raise Malformed from error

    def _json_text(self, receive: Callable[[str], object]) -> Reader[None]:
        """One string, array or object, as it was written."""
        scanner, closer, depth, is_quoted = self._scanner, self._markers.closer, 0, False

        def escape(text: str) -> None:
            receive(text.translate(_ESCAPES))  # Models forget to escape line breaks and tabs.

        while True:
            # JSON has no line breaks in its strings, so a closer on a new line shows a quote is missing.
            marks = ('"', "\\", f"\n{closer}") if is_quoted else (*'"{}[]', closer)
            if len(mark := (yield from scanner.until(marks, escape if is_quoted else receive))) != 1:
                raise Malformed
            receive(scanner.take(1))
            if mark == "\\":
                receive((yield from scanner.accept('"', "\\")))
            is_quoted ^= mark == '"'
            depth += (mark in "{[") - (mark in "}]")
            if not (depth or is_quoted):
                return

    def _xml(self) -> Reader[None]:
        scanner, separator = self._scanner, ""
        yield from self._expect("<function=")
        self._begin((yield from self._word(">")))
        scanner.take(1)
        self._write("{")
        ends = ("\n</parameter>", *XML_VALUE_ENDS)
        while (yield from self._expect("<parameter=", "</function>", self._markers.closer)) == "<parameter=":
            key = yield from self._word(">")
            scanner.take(1)
            yield from scanner.accept("\n")
            self._write(f"{separator}{to_json(key)}: ")
            types, separator = types_of(member(self._root, key, self._root), self._root), ", "
            if types <= {"string"}:
                yield from self._string(ends)
            else:
                parts: list[str] = []
                if not (yield from scanner.until(ends, parts.append)):
                    raise Malformed
                self._write(_typed("".join(parts), types))
            yield from scanner.accept(*ends[:2])
        self._write("}")
        self.is_complete = True

    def _braces(self) -> Reader[None]:
        yield from self._expect("call:")
        self._begin((yield from self._word("{")))
        yield from self._braced_value(self._root, 0)
        self.is_complete = True

    def _braced_value(self, schema: Schema, depth: int) -> Reader[None]:
        scanner, root = self._scanner, self._root
        yield from scanner.skip()
        opener, types = (yield from scanner.accept(QUOTE, "{", "[")), types_of(schema, root)
        if not opener:
            self._write(_typed((yield from self._word(*",}]")), types))
        elif opener == QUOTE and (not types or "string" in types):
            yield from self._string((QUOTE,))
            yield from scanner.accept(QUOTE)
        elif opener == QUOTE:
            self._write(_typed((yield from self._quoted()), types))
        elif depth == _MAX_DEPTH:
            raise Malformed
        else:
            closer, separator = "}" if opener == "{" else "]", ""
            self._write(opener)
            yield from scanner.skip()
            while not (yield from scanner.accept(closer)):
                key = (yield from self._braced_key()) if opener == "{" else None
                self._write(separator if key is None else f"{separator}{to_json(key)}: ")
                yield from self._braced_value(member(schema, key, root), depth + 1)
                yield from scanner.skip()
                if not (yield from scanner.peek(closer)):
                    yield from self._expect(",")
                    yield from scanner.skip()
                separator = ", "
            self._write(closer)

    def _braced_key(self) -> Reader[str]:
        is_quoted = yield from self._scanner.accept(QUOTE)
        key = yield from (self._quoted() if is_quoted else self._word(":"))
        yield from self._expect(":")
        return key

    def _quoted(self) -> Reader[str]:
        parts: list[str] = []
        yield from self._scanner.until((QUOTE,), parts.append)
        yield from self._expect(QUOTE)
        return "".join(parts)
