"""The last stage: frames of codes to sound, in chunks that grow."""

from collections.abc import AsyncIterator

from antiphon.models.qwen3_omni.predictor import Frame
from antiphon.models.qwen3_omni.vocoder import MAX_BATCH, MAX_CHUNK, Vocoder
from antiphon.plugin import (
    OUTPUT_RATE,
    AudioDelta,
    Discard,
    Event,
    Materials,
    Scope,
    Sink,
    given,
    on_all_cores,
    trim,
)

VOCODING = 2
REHEARSED_FRAMES = 3 * MAX_CHUNK  # On a GPU, each length of chunk has graphs of its own to record.
_FIRST_CHUNK = 4  # Frames. Each later chunk is twice the last, up to the vocoder's most.


class Voice:
    def __init__(self, materials: Materials) -> None:
        backend, config = materials.checkpoint.backend, materials.config.code2wav_config
        root, most_chunks = materials.checkpoint / "code2wav", MAX_BATCH
        if backend.quantized and not backend.runs_behind:
            most_chunks = 1  # That path repeats bit for bit, and sums of floats change with their batch.
        trim()  # Or the peak is all the weights, and the holes that rounding them left.
        self._vocoder = Vocoder(root.on(backend.unquantised()), config)
        self._decode = materials.engine.add_network(on_all_cores(self._vocoder), most_chunks, name="vocoder")
        self._pads = backend.runs_behind  # A short last chunk, so that it needs no graph of its own
        self._rehearsal = [[0] * config.num_quantizers] * (REHEARSED_FRAMES if backend.runs_behind else 2)

    async def __call__(
        self, scope: Scope, choice: int, frames: AsyncIterator[Frame], out: Sink[Event]
    ) -> None:
        state, size = self._vocoder.begin(), _FIRST_CHUNK
        chunk: list[Frame] = []

        async def flush() -> None:
            nonlocal state
            spare = size - len(chunk) if self._pads else 0  # No sample depends on a later frame.
            state, samples = await self._decode(scope, (state, chunk + chunk[-1:] * spare))
            samples = samples[: len(samples) - spare * self._vocoder.samples_a_frame]
            scope.plays(len(samples) / OUTPUT_RATE)
            await out.send(AudioDelta(choice, samples, OUTPUT_RATE))

        async for frame in frames:
            chunk.append(frame)
            if len(chunk) == size:
                await flush()
                chunk, size = [], min(2 * size, MAX_CHUNK)
        if chunk:
            await flush()

    async def warm_up(self, scope: Scope) -> None:
        await self(scope, 0, given(*self._rehearsal), Discard())
