"""A form, as the object that a JSON body would have been."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from fastapi import Request

from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.server.schemas.fields import Json, read_json_body

_TEXT_BYTES = 2**20  # For a field that must be unescaped, and for all that hold JSON: both are slow.


async def is_form(http: Request) -> bool:
    """`curl -d` calls JSON an encoded form, in which a brace would have been escaped."""
    kind = http.headers.get("content-type", "").lower()
    return kind.startswith("multipart/") or ("urlencoded" in kind and b"{" not in (await http.body())[:16])


async def read_form(http: Request, max_bytes: int, lists: Collection[str], encoded: Collection[str]) -> Json:
    """Files become bytes. `lists` are lists even without "[]", and `encoded` fields may hold JSON.

    The stock client writes a list's items as "name[]", and an object's fields as "name[field]".
    """
    given: Json = {}
    is_multipart, encoded_chars = http.headers["content-type"].lower().startswith("multipart/"), 0
    async with http.form(max_part_size=max_bytes if is_multipart else _TEXT_BYTES) as form:
        for key, part in form.multi_items():
            value: Any = part if isinstance(part, str) else await part.read()
            if value == "":
                continue
            *outer, name = key.removesuffix("[]").replace("]", "").split("[", 2)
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
            if key.endswith("[]") or name in lists or name in place:
                if not isinstance(place.setdefault(name, []), list):
                    place[name] = [place[name]]
                place[name].append(value)
            else:
                place[name] = value
    return given
