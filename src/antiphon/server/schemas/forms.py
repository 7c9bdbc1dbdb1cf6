"""A form, as the object that a JSON body would have been."""

import logging
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args, get_origin

from fastapi import Request

from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.server.schemas.fields import Fields, Json, read_json_body

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # A bad form is told to its sender.

_TEXT_BYTES = 2**20  # For a field that must be unescaped, and for all that hold JSON: both are slow.


async def is_form(http: Request) -> bool:
    """`curl -d` calls JSON an encoded form, in which a brace would have been escaped."""
    kind = http.headers.get("content-type", "").lower()
    return kind.startswith("multipart/") or ("urlencoded" in kind and b"{" not in (await http.body())[:16])


def _types_in(annotation: Any) -> set[Any]:
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return set(map(type, inner))
    return {origin or annotation}.union(*map(_types_in, inner[:1] if origin is Annotated else inner))


async def read_form(http: Request, body: type[Fields], max_bytes: int) -> Json:
    """Files become bytes. The types of `body`'s fields say which are lists, and which may hold JSON.

    The stock client writes a list's items as "name[]", and an object's fields as "name[field]".
    """
    types = {name: _types_in(field.annotation) for name, field in body.model_fields.items()}
    lists = {name for name, held in types.items() if list in held and str in held}
    encoded = {name for name, held in types.items() if held & {list, tuple, dict}} - lists | {*body.nests}
    given: Json = {}
    is_multipart, encoded_chars = http.headers.get("content-type", "").lower().startswith("multipart/"), 0
    async with http.form(max_part_size=max_bytes if is_multipart else _TEXT_BYTES) as form:
        for key, part in form.multi_items():
            value: Any = part if isinstance(part, str) else await part.read()
            if value == "":
                continue
            steps = key.removesuffix("[]").replace("]", "").split("[", 2)
            *outer, name = steps[:1] if steps[0] in lists else steps
            if name in encoded and isinstance(value, str):
                if (encoded_chars := encoded_chars + len(value)) > _TEXT_BYTES:
                    raise LimitExceeded(f"The form's JSON is over the limit of {_TEXT_BYTES:,} bytes.", name)
                with suppress(InvalidRequest):  # Left as text, it is refused by name.
                    value = read_json_body(value.encode())
            place = given
            for step in outer:
                if not isinstance(place.get(step), dict):
                    place[step] = {}
                place = place[step]
            if key.endswith("[]") or name in lists or (name in place and name in encoded):
                if not isinstance(place.setdefault(name, []), list):
                    place[name] = [place[name]]
                place[name].append(value)
            else:
                place[name] = value
    for name, held in types.items():
        if held == {bytes} and not isinstance(given.get(name), bytes):
            raise InvalidRequest(f"`{name}` is required, as a file in a multipart form.", name)
    return given
