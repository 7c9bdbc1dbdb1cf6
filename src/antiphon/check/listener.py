"""Whisper, in a worker of our own."""

import asyncio
import hashlib
from pathlib import Path

from antiphon.check.words import spoken_words
from antiphon.executor.client import WorkerClient
from antiphon.loader.hub import read_json
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.events import Segment
from antiphon.protocol.parts import Audio, Samples
from antiphon.protocol.requests import TranscriptionRequest


class Listener:
    def __init__(self, folder: Path) -> None:
        self._spellings = read_json(folder / "normalizer.json")
        self._transcripts: dict[bytes, str] = {}
        # The server under test may have taken all of the GPU's memory.
        self._worker = WorkerClient(EngineConfig(model=str(folder), device="cpu"))

    async def wait_until_ready(self) -> None:
        await asyncio.wrap_future(self._worker.ready)

    def words(self, text: str) -> list[str]:
        return spoken_words(text, self._spellings)

    async def transcribe(self, samples: Samples) -> str:
        key = hashlib.sha256(samples.tobytes()).digest()
        if len(samples) and key not in self._transcripts:
            events = self._worker.run(TranscriptionRequest(audio=Audio(samples), language="en"))
            self._transcripts[key] = "".join(
                [each.text async for each in events if isinstance(each, Segment)]
            )
        return self._transcripts.get(key, "").strip()

    def close(self) -> None:
        self._worker.close()
