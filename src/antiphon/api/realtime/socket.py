"""The WebSocket at `/v1/realtime`."""

from fastapi import APIRouter

router = APIRouter()
