"""The page at `/`: the files in this folder, and what it needs to know of the model."""

from dataclasses import asdict, replace
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, JSONResponse, Response

from antiphon.server.exchange import Current
from antiphon.server.routes.voices import voices

router = APIRouter(include_in_schema=False)

# Not `mimetypes`, which asks the system: browsers refuse a module that comes as text/plain.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in Path(__file__).parent.iterdir() if path.suffix in _TYPES}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data: blob:; media-src blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Modules from before and after an upgrade must not mix.
}


@router.api_route("/", methods=["GET", "HEAD"])
async def index() -> Response:
    return await file("index.html")


@router.get("/page/model")
async def model(exchange: Current) -> Response:
    service = exchange.service
    known = {"name": service.names[0], "voices": (await voices(exchange))["voices"]}
    # A model's own fields hold Python types, and the page sends none of them.
    return JSONResponse(asdict(replace(service.info, options=())) | known, headers=_HEADERS)


@router.get("/page/{name}")
async def file(name: str) -> Response:
    if not (path := _FILES.get(name)):
        raise HTTPException(404)
    return FileResponse(path, media_type=_TYPES[path.suffix], headers=_HEADERS)
