"""Speech over a socket, for text that arrives a little at a time."""

from fastapi import APIRouter

router = APIRouter()
