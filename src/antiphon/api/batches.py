"""The routes that take many requests at once."""

from fastapi import APIRouter

router = APIRouter()
