"""The bodies of POST /v1/images/generations and /v1/images/edits."""

from pathlib import Path
from typing import Literal

from antiphon.protocol.drawing import Drawing
from antiphon.protocol.errors import InvalidRequest
from antiphon.protocol.info import Task
from antiphon.protocol.requests import DrawRequest
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.drawing import UNSUPPORTED_DRAWING, DrawingFields, SamplingSwitch
from antiphon.server.schemas.fields import Fields, Items, Name, SamplingFields, blaming
from antiphon.server.schemas.reasoning import ThinkFields
from antiphon.server.service import Service

Source = str | bytes | Path  # A URL or an upload; a path comes only from the command line.
_SOURCE_FIELDS = ("image", "images", "url")


class _ImageReference(Fields):
    unsupported = {"file_id": ()}  # noqa: RUF012

    image_url: str


class ImageBody(DrawingFields, ThinkFields, SamplingFields, SamplingSwitch):
    unsupported = {  # noqa: RUF012
        **SamplingFields.unsupported,
        **UNSUPPORTED_DRAWING,
        **dict.fromkeys(
            """complexity encrypted_edit_state frame_count frame_duration_ms input_fidelity markup
            previous_request_id reference_image store style svg""".split(),  # noqa: SIM905
            (False, "false", {}),
        ),
    }

    model: str | None = None
    prompt: str
    response_format: Literal["b64_json", "url", "file"] = "b64_json"
    stream: bool = False
    partial_images: int | None = None
    stream_progress: bool = False
    cache_salt: Name = ""
    image: Items[str | bytes] | str = []  # noqa: RUF012
    url: Items[str] | str = []  # noqa: RUF012
    images: Items[dict[str, object]] = []  # noqa: RUF012

    def sources(self, is_edit: bool) -> list[tuple[str, Source]]:
        """The pictures to edit, each with the field that it came in."""
        found: list[tuple[str, Source]] = []
        for name in _SOURCE_FIELDS:
            given = getattr(self, name)
            for index, each in enumerate([given] if isinstance(given, str) else given):
                link = _ImageReference.read(each, f"images.{index}").image_url if name == "images" else each
                found.append((name, link))
        if is_edit and not found:
            raise InvalidRequest("`image` is required: a file in a multipart form, or a URL.", "image")
        if found and not is_edit:
            raise InvalidRequest(f"`{found[0][0]}` belongs to /v1/images/edits.", found[0][0])
        return found

    async def typed(self, service: Service, sources: list[tuple[str, Source]]) -> DrawRequest:
        service.info.require(Task.DRAW)
        if not self.prompt.strip():
            raise InvalidRequest("`prompt` is empty: say what to draw.", "prompt")
        for name in ("partial_images", "stream_progress"):
            if getattr(self, name) and not self.stream:
                raise InvalidRequest(f"`{name}` needs `stream` to be true.", name)
        if self.stream and self.response_format != "b64_json":
            raise InvalidRequest("A stream's `response_format` can only be b64_json.", "response_format")
        for name in ("prompt", "negative_prompt"):
            service.check_prompt_size(name, chars=len(getattr(self, name) or ""))
        values = self.given_sampling() | self.switched_sampling()
        values["n"] = self.picture_count()
        sampling, drawing = SamplingParams(**values), Drawing(**self.given_drawing())
        thinking, attachments = self.thinking(service), Attachments(service, video_sound=False)
        with blaming("image"):
            attachments.expect(len(sources))
        pictures = []
        for name, source in sources:
            with blaming(name):
                pictures.append(await attachments.picture(source))
        effort = thinking["reasoning_effort"]
        return DrawRequest(
            prompt=self.prompt,
            pictures=tuple(pictures),
            drawing=drawing,
            sampling=sampling,
            thinks=thinking["template_arguments"].get("enable_thinking", effort and effort != "none"),
            thinking_budget=thinking["thinking_budget"],
            options=self.given_options(),
            cache_salt=self.cache_salt,
        )
