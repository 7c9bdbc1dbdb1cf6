"""The routes that draw and edit pictures."""

from fastapi import APIRouter

router = APIRouter()
