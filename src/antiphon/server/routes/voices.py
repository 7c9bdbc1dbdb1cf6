"""/v1/audio/voices: lists the voices, and saves and deletes recordings to imitate."""

import asyncio
import time
import unicodedata
from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, Field

from antiphon.protocol.caller import TENANT
from antiphon.protocol.errors import InvalidRequest
from antiphon.server.exchange import Current
from antiphon.server.openapi import FORM, gives, takes
from antiphon.server.schemas.attachments import Attachments
from antiphon.server.schemas.fields import Fields, Json
from antiphon.server.service import check_length

router = APIRouter()


def _voice_name(name: str) -> str:
    seen = name.replace("\u200c", "").replace("\u200d", "")  # Persian and emoji need these joiners.
    if not seen or seen != seen.strip() or any(unicodedata.category(each)[0] == "C" for each in seen):
        raise InvalidRequest("`name` must be printable, with no space at either end.", "name")
    return name


class _VoiceForm(Fields):
    unsupported = {"speaker_embedding": (), "prompt": (), "type": ("audio_sample",)}  # noqa: RUF012

    name: Annotated[str, Field(max_length=64), AfterValidator(_voice_name)]
    audio_sample: bytes = Field(exclude=True)
    consent: str | None = Field(None, max_length=1000)
    ref_text: str | None = Field(None, max_length=4000)
    speaker_description: str | None = Field(None, max_length=4000)


@router.get("/v1/audio/voices", summary="List the voices", responses=gives("voices uploaded_voices"))
async def voices(exchange: Current) -> Json:
    service = exchange.service
    saved = await asyncio.to_thread(service.saved_voices.described) if service.info.clones_voices else []
    return {"voices": [*service.info.voices, *(voice["name"] for voice in saved)], "uploaded_voices": saved}


@router.post("/v1/audio/voices", summary="Save a voice to imitate", responses=gives("id name voice"))
@takes(_VoiceForm, FORM)
async def save_voice(exchange: Current) -> Json:
    service, upload = exchange.service, await exchange.read_form(_VoiceForm)
    if service.is_own_voice(upload.name):
        raise InvalidRequest(f"The name {upload.name!r} belongs to a built-in voice.", "name")
    sample = await Attachments(service, video_sound=False).voice(upload.audio_sample, "audio_sample")
    facts = {"created_at": int(time.time()), "file_size": len(upload.audio_sample)}
    voice = upload.model_dump(exclude_none=True) | facts
    await asyncio.to_thread(service.saved_voices.save, voice, sample)
    # OpenAI's fields stand beside vLLM-Omni's.
    shown = {
        "object": "audio.voice",
        "id": upload.name,
        "name": upload.name,
        "created_at": voice["created_at"],
    }
    return shown | {"success": True, "voice": voice}


@router.delete("/v1/audio/voices/{name:path}", summary="Delete a saved voice", responses=gives("success"))
async def delete_voice(name: str, exchange: Current) -> Json:
    if not exchange.service.info.clones_voices:
        raise InvalidRequest("This model has no saved voices.", "name")
    check_length(name, "name")
    is_first_key = TENANT.get() == next(iter(exchange.service.tenants.values()), "")
    await asyncio.to_thread(exchange.service.saved_voices.delete, name, is_first_key)
    return {"success": True, "message": f"The voice {name!r} has been deleted."}
