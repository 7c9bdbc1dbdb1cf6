"""A multipart form, as the object that a JSON body would have been."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pydantic_core
from fastapi import Request

from antiphon.api.fields import Json


async def read_form(http: Request, max_bytes: int, lists: Collection[str], encoded: Collection[str]) -> Json:
    """Files become bytes. `lists` are lists even without "[]", and `encoded` fields may hold JSON.

    The stock client writes a list's items as "name[]", and an object's fields as "name[field]".
    """
    given: Json = {}
    async with http.form(max_part_size=max_bytes) as form:
        for key, part in form.multi_items():
            value: Any = part if isinstance(part, str) else await part.read()
            if value == "":
                continue
            *outer, name = key.removesuffix("[]").replace("]", "").split("[", 2)
            if name in encoded and isinstance(value, str):
                with suppress(ValueError):  # Left as text, it is refused by name.
                    value = pydantic_core.from_json(value, allow_inf_nan=False)
            place = given
            for step in outer:
                if not isinstance(place.get(step), dict):
                    place[step] = {}
                place = place[step]
            is_item = key.endswith("[]") or name in lists or name in place
            if is_item and not isinstance(place.setdefault(name, []), list):
                place[name] = [place[name]]
            place[name] = [*place[name], value] if is_item else value
    return given
