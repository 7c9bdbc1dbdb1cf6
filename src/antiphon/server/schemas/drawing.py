"""The fields that say how to draw, which chat and the image routes share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from antiphon.media.image import ImageFormat, encode_image
from antiphon.protocol.drawing import MAX_PICTURES, Drawing
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.info import Task
from antiphon.protocol.parts import Pixels
from antiphon.server.schemas.fields import Fields, Name, Unsupported
from antiphon.server.service import Service

UNSUPPORTED_DRAWING: Unsupported = {
    "quality": ("auto", "standard"),
    "background": ("auto", "opaque"),
    "generator_device": ("cpu",),  # Where the noise is drawn
    **dict.fromkeys(
        """mask mask_image strength lora layers resolution num_frames guidance_scale_2 bot_task sys_type
        system_prompt use_system_prompt vae_use_slicing vae_use_tiling""".split(),  # noqa: SIM905
        (False, {}),
    ),
}
_SYNONYMS = {"guidance_scale": ("true_cfg_scale", "cfg_scale")}


class DrawingFields(Fields):
    unsupported = UNSUPPORTED_DRAWING
    nests: ClassVar[tuple[str, ...]] = ("extra_body", "extra_args", "extra_params")
    option_groups = ("drawing", "sampling")

    size: Name | None = None
    width: int | None = None
    height: int | None = None
    num_outputs_per_prompt: int | None = None
    num_inference_steps: int | None = None
    negative_prompt: str | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    cfg_scale: float | None = None
    flow_shift: float | None = None
    step_cache: float | None = None
    output_format: Annotated[
        ImageFormat, BeforeValidator(lambda name: str(name)[:10].lower().replace("jpg", "jpeg"))
    ] = "png"
    output_compression: int = Field(100, ge=0, le=100)

    @property
    def drawing_field(self) -> str | None:
        """One of these fields that asks for something, if any does."""
        own = (option.name for option in self.options if option.group == "drawing")
        given = self.model_fields_set & {*DrawingFields.model_fields, *own}
        return min((name for name in given if getattr(self, name)), default=None)

    def given_drawing(self) -> dict[str, Any]:
        names = {field.name for field in fields(Drawing)} & type(self).model_fields.keys()
        values = {name: self.either(name, *_SYNONYMS.get(name, ())) for name in names}
        if self.size not in (None, "", "auto"):
            if not (sides := re.fullmatch(r"\s*(\d{1,9})\s*[xX\xd7*]\s*(\d{1,9})\s*", self.size or "")):
                raise InvalidRequest("`size` must be WIDTHxHEIGHT, such as 1024x768, or auto.", "size")
            for name, side in zip(("width", "height"), map(int, sides.groups()), strict=True):
                if values[name] not in (None, side):
                    raise InvalidRequest(f"`size` and `{name}` disagree.", "size")
                values[name] = side
        return {name: value for name, value in values.items() if value is not None}

    def picture_count(self) -> int:
        """For a body that also has `n`."""
        count = self.either("num_outputs_per_prompt", "n")
        if count is not None and not 1 <= count <= MAX_PICTURES:
            raise InvalidRequest(f"`n` must be between 1 and {MAX_PICTURES} pictures, not {count}.", "n")
        return count or 1

    @contextmanager
    def naming_size(self) -> Iterator[None]:
        """The model knows only of a width and a height."""
        try:
            yield
        except InvalidRequest as error:
            if error.param in ("width", "height") and self.size not in (None, "", "auto"):
                error.param, error.message = "size", f"`size`: {error.message}"
            raise

    def encode(self, pixels: Pixels) -> bytes:
        """Too slow for the event loop."""
        return encode_image(pixels, self.output_format, self.output_compression)


class SamplingSwitch(Fields):
    do_sample: bool | None = None  # As transformers spells it

    def switched_sampling(self) -> dict[str, Any]:
        """For a body that also has `temperature`."""
        temperature = 0.0 if self.do_sample is False else self.either("temperature")
        return {} if temperature is None else {"temperature": temperature}


def check_draws(service: Service, param: str) -> None:
    if not service.info.does(Task.DRAW):
        cause = "" if param == "model" else f", which `{param}` asks for"
        raise InvalidRequest(f"This model cannot draw pictures{cause}.", param, "unsupported_parameter")
